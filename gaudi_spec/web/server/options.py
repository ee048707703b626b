"""How the server is set up. This module imports nothing heavy."""

from dataclasses import dataclass, field, replace

from gaudi_spec.decoding.settings import Settings

KEY_VARIABLE = "GAUDI_SPEC_API_KEY"


@dataclass(frozen=True)
class ServerOptions:
    model_name: str  # what clients call the model
    rows: int = 4  # sequences decoded at once
    max_context: int = 4096  # tokens a row; the model's own limit also applies
    max_queue: int = 64  # sequences that may wait for a row
    max_body_bytes: int = 1 << 20
    drain_seconds: float = 30
    drafting: Settings = field(default_factory=Settings)  # requests set the other fields
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()  # of web pages that may call the server

    def __post_init__(self) -> None:
        """Past answers draft only if asked for, since an answer's speed could tell one client what another was told."""
        object.__setattr__(self, "drafting", replace(self.drafting, past_answers=bool(self.drafting.past_answers)))
