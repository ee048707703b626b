"""Requests that come and go, each in a call of `generate` of its own."""

from __future__ import annotations

from collections.abc import Callable, Generator

from gaudi_spec.decoding.request import NO_TOKEN, Completion, Request, Token
from gaudi_spec.errors import InputError

Steps = Generator[list[Token], None, None]


class StockSession:
    """Requests are decoded one after another."""

    def __init__(self, start: Callable[[Request], Steps]) -> None:
        self._start = start
        self._requests: dict[Request, Steps | None] = {}  # in order of arrival; None while one waits

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def submit(self, request: Request) -> None:
        self._requests[request] = None

    def cancel(self, request: Request | None = None) -> None:
        for dropped in [other for other in self._requests if request in (None, other)]:
            if steps := self._requests.pop(dropped):
                steps.close()

    def advance(self) -> list[Token]:
        tokens = []
        for request in list(self._requests)[:1]:
            step = self._step(request)
            tokens += step
            if any(token.finish_reason for token in step):
                self.cancel(request)
        return tokens

    def _step(self, request: Request) -> list[Token]:
        try:
            steps = self._requests[request] = self._requests[request] or self._start(request)
            return next(steps)
        except InputError as refusal:  # of this request's settings, which must not end the others
            completion = Completion(request, finish_reason="error", error=str(refusal))
            return [Token(completion, NO_TOKEN, "", "target", "error")]
