"""How the server is set up. This module imports nothing heavy."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from gaudi_spec.decoding.settings import Settings

KEY_VARIABLE = "GAUDI_SPEC_API_KEY"
KEYS_VARIABLE = "GAUDI_SPEC_API_KEYS"  # several, between commas or spaces
NO_STORE = (
    "Only the native and the torch runner, on one rank, keep prefixes beyond their rows. "
    "Drop --prefix_cache_gb and --prefix_cache_dir."
)


def keys_in_environment() -> dict[str, list[str]]:
    """Under each variable that is set. A secret that was read from a file ends in a newline."""
    one, several = os.environ.get(KEY_VARIABLE), os.environ.get(KEYS_VARIABLE)
    keys = {} if one is None else {KEY_VARIABLE: [one.strip()]}
    return keys if several is None else keys | {KEYS_VARIABLE: several.replace(",", " ").split() or [""]}


@dataclass(frozen=True)
class ServerOptions:
    model_name: str  # what clients call the model
    aliases: tuple[str, ...] = ()  # its other names
    rows: int | None = None  # sequences decoded at once. Where a size is None, it follows from the memory at hand
    max_context: int | None = None  # tokens a row; the model's own limit also applies
    max_queue: int = 64  # sequences that may wait for a row
    max_body_bytes: int = 8 << 20
    prefix_cache_gb: float | None = None
    prefix_cache_dir: Path | None = None
    prefix_cache_dir_gb: float = 20
    drain_seconds: float = 30
    drafting: Settings = field(default_factory=Settings)  # requests set the other fields
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # each with prefixes of its own
    allowed_origins: tuple[str, ...] = ()  # of web pages that may call the server

    def __post_init__(self) -> None:
        """Past answers draft only if asked for, since an answer's speed could tell one client what another was told."""
        object.__setattr__(self, "drafting", replace(self.drafting, past_answers=bool(self.drafting.past_answers)))
