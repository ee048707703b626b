"""Progress bars."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(iterable: Iterable[Any] | None = None, *, description: str, **options: Any) -> tqdm[Any]:
    """A tqdm bar on standard error. It shows only on a terminal, and only for work that takes a while."""
    options = {"disable": None, "delay": 0.5, "leave": False, "dynamic_ncols": True, **options}
    return tqdm(iterable, desc=description, **options)  # type: ignore[arg-type]
