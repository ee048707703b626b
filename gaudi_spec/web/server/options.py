"""How the server is set up. This module imports nothing heavy."""

from dataclasses import dataclass, field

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
    drafting: Settings = field(default_factory=lambda: Settings(past_answers=False))  # requests set the other fields
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()  # of web pages that may call the server
