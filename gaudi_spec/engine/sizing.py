"""How large a cache a server or a chat gets, from the model and the memory at hand."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.engine.engine import Engine
from gaudi_spec.host.memory import available_memory

LEAST_CONTEXT = 4096  # tried even if it takes more than its share
AGENT_CONTEXT = 32768  # an agent's first prompt has up to 20,000 tokens
_STEP = 1024
_ROWS = (4, 3, 2)
_SHARE = 0.6  # of the free memory, were every row full


class CacheSize(NamedTuple):
    rows: int
    context: int
    spare_bytes: int  # of the host's memory, beside a full cache


def size_cache(engine: BaseEngine, rows: int | None, context: int | None) -> CacheSize:
    """Settle what the user has left open. Rows give way to an agent's context, as a wait is better than a refusal."""
    limit, free = engine.prompts.max_context, available_memory()
    if not isinstance(engine, Engine):  # its cache cannot be priced, and on a card it is as long as the context
        return CacheSize(rows or _ROWS[0], min(context or LEAST_CONTEXT, limit), free)
    target = engine.target
    for runner in filter(None, (target, engine.assistant)):
        runner.sparse = True
    if context:
        limit = min(limit, context)
    elif target.traits.reads_capacity:
        limit = min(limit, LEAST_CONTEXT)
    elif target.traits.accelerator or not target.row_memory():
        limit = min(limit, AGENT_CONTEXT)  # all of such a cache is taken at once, and a card compiles for its lengths
    on_card = target.free_device_memory()
    room = _SHARE * (free if on_card is None else on_card)

    def fitting(count: int) -> int:
        lengths = range(_STEP, limit + _STEP, _STEP)
        steps = bisect_right(lengths, room, key=lambda length: engine.cache_bytes(count, min(length, limit)))
        return min(max(steps * _STEP, LEAST_CONTEXT), limit)

    if rows is None:
        enough = min(AGENT_CONTEXT, limit)
        rows = next((count for count in _ROWS if context or fitting(count) >= enough), _ROWS[-1])
    context = limit if context else fitting(rows)
    return CacheSize(rows, context, max(free - (engine.cache_bytes(rows, context) if on_card is None else 0), 0))
