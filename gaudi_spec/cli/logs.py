"""The log: plain lines on standard error, without secrets."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from gaudi_spec.host.terminal import harmless
from gaudi_spec.web.server.options import keys_in_environment

_SHORTEST_SECRET = 6  # hiding every "x" would garble the log and give the secret away


class _Handler(logging.Handler):
    def __init__(self, secrets: Iterable[str | None]) -> None:
        super().__init__()
        self._secrets = [secret.strip() for secret in secrets if secret and len(secret.strip()) >= _SHORTEST_SECRET]

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + harmless(text), file=sys.stderr)  # above any progress bar


@contextmanager
def logging_to_stderr(level: str, secrets: Iterable[str | None] = ()) -> Iterator[None]:
    """Show the package's log for the length of a command."""
    logger = logging.getLogger("gaudi_spec")
    keys = [key for some in keys_in_environment().values() for key in some]
    handler = _Handler([*secrets, os.environ.get("HF_TOKEN"), *keys])
    old_level, old_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level.upper())
    logger.propagate = False  # some libraries give the root logger a handler, which would repeat each line
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(old_level)
        logger.propagate = old_propagate
