"""A call that the loop does not serve, handed to the parent with its assistant wherever the parent can draft."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from gaudi_spec.mixin import habana
from gaudi_spec.parallel.backend import is_sharded

log = logging.getLogger(__name__)


def can_draft(model: Any, assistant: Any) -> bool:
    """optimum-habana's assisted decoding crashes, and ranks that drafted differently would fall out of step."""
    return assistant is not None and assistant is not model and not habana.is_patched() and not is_sharded(model)


def with_assistant(
    generate: Callable[..., Any], model: Any, arguments: dict[str, Any], assistant: Any, assistant_tokenizer: Any
) -> Any:
    """The parent's assisted result, or None if it refuses, as for a batch, before anything has reached the caller.

    What it refuses differs from one release to the next, so it is asked. `arguments` is left fit for a second call.
    """
    drafting = {"assistant_model": assistant}
    sizes = {one.config.get_text_config().vocab_size for one in (model, assistant)}
    if assistant_tokenizer is not None and len(sizes) > 1:  # which is how the parent tells two tokenizers apart
        drafting["assistant_tokenizer"] = assistant_tokenizer
    stream = None
    if arguments.get("streamer") is not None:
        stream = arguments["streamer"] = _Resumable(arguments["streamer"])
    cached = _cached_length(arguments)
    try:
        return generate(**arguments, **drafting)
    except Exception:
        if (stream and stream.puts > 1) or _cached_length(arguments) != cached:
            raise
        log.debug("The parent's assisted decoding raised:", exc_info=True)
    if stream:
        stream.repeats = stream.puts
    return None


class _Resumable:
    """A streamer that gets the prompt once, though both calls put it."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self.puts = self.repeats = 0

    def put(self, value: Any) -> None:
        if self.repeats:
            self.repeats -= 1
        else:
            self.puts += 1
            self._streamer.put(value)

    def end(self) -> None:
        self._streamer.end()


def _cached_length(arguments: dict[str, Any]) -> int:
    cache = arguments.get("cache", arguments.get("past_key_values"))
    return cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0  # type: ignore[union-attr]
