"""Where a model's `generate` gets its engine."""

import logging
import threading
from typing import Any

from gaudi_spec.engine.engine import Engine
from gaudi_spec.errors import InputError, UnsupportedError
from gaudi_spec.mixin.call import GenerateCall

log = logging.getLogger(__name__)


class Source:
    """Lends an engine that is loaded already, to one call at a time."""

    assistant: Any = None
    assistant_tokenizer: Any = None

    def __init__(self, engine: Engine | None, tokenizer: Any) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._said: set[str] = set()

    def acquire(
        self, model: Any, call: GenerateCall, assistant: Any, tokenizer: Any, assistant_tokenizer: Any
    ) -> Engine:
        """Wait for other threads' calls, and return the engine for this one."""
        if self._holder == threading.get_ident():
            raise UnsupportedError("a call made inside another on the same model")
        self._lock.acquire()
        self._holder = threading.get_ident()
        try:
            self.engine = self._engine_for(model, call, assistant, tokenizer, assistant_tokenizer)
            if unneeded := self._unneeded(model, call):
                names = ", ".join(unneeded)
                self._say(logging.INFO, f"Not needed, since the loop has its own cache, shapes and pacing: {names}.")
        except BaseException:
            self.release()
            raise
        return self.engine

    def release(self) -> None:
        self._holder = None
        self._lock.release()

    def prepare_parent(self, model: Any, reason: str, own_arguments: list[str], loses_drafts: bool) -> None:
        """Called before a call goes to the parent. Raises if the parent cannot take it either."""
        raise InputError(f"The assisted loop does not serve this ({reason}). Load the model with transformers for it.")

    def _engine_for(
        self, model: Any, call: GenerateCall, assistant: Any, tokenizer: Any, assistant_tokenizer: Any
    ) -> Engine:
        if assistant is not None or assistant_tokenizer is not None:
            raise InputError("This model drafts with its engine's assistant. Name the assistant in gaudi_spec.load.")
        assert self.engine is not None
        return self.engine

    def _unneeded(self, model: Any, call: GenerateCall) -> list[str]:
        return list(call.tuning)

    def _say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message)
