"""Progress bars."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class HiddenBar(tqdm):  # type: ignore[type-arg]
    """For a library that must be given a bar."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


def progress_bar(iterable: Iterable[Any] | None = None, *, description: str, **options: Any) -> tqdm[Any]:
    """A bar on standard error. It shows only on a terminal, and only for work that takes a while."""
    options = {"disable": None, "delay": 0.5, "leave": False, "dynamic_ncols": True, **options}
    return tqdm(iterable, desc=description, **options)
