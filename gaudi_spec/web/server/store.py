"""The server's store of prefixes, sized from the memory at hand."""

from __future__ import annotations

import logging

from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.engine.engine import Engine
from gaudi_spec.engine.sizing import CacheSize
from gaudi_spec.errors import require
from gaudi_spec.prefixes.store import PrefixStore
from gaudi_spec.web.server.options import NO_STORE, ServerOptions

logger = logging.getLogger(__name__)

_SHARE = 0.5  # of the memory that full rows leave
_MOST_GB = 32  # unless more is asked for


def open_store(engine: BaseEngine, options: ServerOptions, size: CacheSize) -> PrefixStore | None:
    """The engine keeps its prefixes there from now on, if its runner can."""
    gb, folder = options.prefix_cache_gb, options.prefix_cache_dir
    if not (isinstance(engine, Engine) and engine.target.row_memory()):
        require(not (gb or folder), NO_STORE)
        return None
    spare = size.spare_bytes / 1e9
    gb = min(_SHARE * spare, _MOST_GB) if gb is None else gb
    require(gb <= spare, f"Only {spare:.1f} GB of memory are left beside full rows. Lower --prefix_cache_gb.")
    if not (gb or folder):
        return None
    store = PrefixStore(int(gb * 1e9), folder, int(options.prefix_cache_dir_gb * 1e9))
    engine.keep_prefixes(store)
    on_disk = f", and {options.prefix_cache_dir_gb:g} GB in {folder}" if folder else ""
    logger.info("Keeping up to %.3g GB of prefixes in memory%s.", gb, on_disk)
    return store
