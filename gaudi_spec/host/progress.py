"""Progress bars."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_LOG_SECONDS = 10.0


class HiddenBar(tqdm):  # type: ignore[type-arg]
    """For a library that must be given a bar."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


class _Log:
    """A file whose lines go to the log."""

    def write(self, text: str) -> None:
        if text.strip():
            logging.getLogger(__name__).info("%s", text.strip())


def progress_bar(
    iterable: Iterable[Any] | None = None, *, description: str, logged: bool = False, **options: Any
) -> tqdm[Any]:
    """A bar on standard error. It shows only on a terminal, and only for work that takes a while.

    Without a terminal, work that is `logged` gives its time left in the log, or it would look like a hang.
    """
    options = {"disable": None, "delay": 0.5, "leave": False, "dynamic_ncols": True, **options}
    if logged and not (sys.stderr and sys.stderr.isatty()):
        line = "{desc}: {n} of {total}, about {remaining} left."
        options.update(file=_Log(), disable=False, bar_format=line, dynamic_ncols=False, position=0)
        options.update(delay=_LOG_SECONDS, mininterval=_LOG_SECONDS, miniters=1)
    return tqdm(iterable, desc=description, **options)
