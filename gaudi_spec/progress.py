"""Progress bars."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class QuietBar(tqdm):  # type: ignore[type-arg]
    """A bar on standard error. It shows only on a terminal, and only for work that takes a while."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options = {"disable": None, "delay": 0.5, "leave": False, "dynamic_ncols": True, **options}
        super().__init__(*arguments, **options)


def progress_bar(iterable: Iterable[Any] | None = None, *, description: str, **options: Any) -> tqdm[Any]:
    return QuietBar(iterable, desc=description, **options)
