"""One line of the log for each request: its id, status, counts and times, and nothing that the client wrote."""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gaudi_spec.apis.answer import Answer
from gaudi_spec.web.server.metrics import Metrics

logger = logging.getLogger(__name__)

ID_HEADERS = ("x-request-id", "request-id")  # where OpenAI's clients look, and where Anthropic's do
_POLLED = ("/health", "/metrics")


@dataclass
class LogEntry:
    """Those who serve the request fill it in."""

    id: str = field(default_factory=lambda: f"req_{uuid.uuid4().hex[:24]}")
    began: float = field(default_factory=time.perf_counter)
    status: int = 500
    ended_by: int | None = None  # the status of an error in a stream that had begun
    key: int | None = None  # its place among the server's, from 1
    answer: Answer | None = None
    first_token: float | None = None  # when it came

    def fields(self) -> dict[str, object]:
        fields: dict[str, object] = {"status": self.ended_by or self.status, "key": self.key}
        if self.answer:
            usage, finishes = self.answer.usage(), {choice.finish or "none" for choice in self.answer.choices}
            fields |= {"prompt": usage.prompt, "cached": usage.cached, "new": usage.new, "accepted": usage.accepted}
            fields["finish"] = ",".join(sorted(finishes))
        for name, moment in (("first_token", self.first_token), ("total", time.perf_counter())):
            fields[name] = moment and f"{moment - self.began:.3f}s"
        return {name: value for name, value in fields.items() if value is not None}


def entry_of(scope: Scope) -> LogEntry:
    return scope["log_entry"]


class RequestLog:
    """Gives each request an id, and counts its response."""

    def __init__(self, app: ASGIApp, paths: Collection[str], metrics: Metrics) -> None:
        """Only these `paths` are named: any other is the client's own text."""
        self._app, self._paths, self._metrics = app, paths, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        entry = scope["log_entry"] = LogEntry()
        path = scope["path"]

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                ids = [(name.encode(), entry.id.encode()) for name in ID_HEADERS]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
                if path.startswith("/v1/"):
                    self._metrics.responses.labels(entry.status).inc()
            await send(message)

        try:
            return await self._app(scope, receive, noting)
        finally:
            if not (path in _POLLED and entry.status == 200):
                fields = " ".join(f"{name}={value}" for name, value in entry.fields().items())
                logger.info("%s %s %s", entry.id, path if path in self._paths else "(another path)", fields)
