"""How a round's inputs reach a device in one upload, and how its graphs hand tokens to each other.

A tape is one float32 tensor, which holds ids and slots exactly. It starts with the record: what the device has chosen,
the newest first. Then come the inputs of the round's graphs, in order. Each graph reads its own from the front, and
returns the tape without them. A window names a token that the host has not seen by a placeholder for its cell.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gaudi_spec.runners.base import power_of_two

_BLANK = -1
_RECORDS = 10  # a tape is this many times as long as its record


def record_length(rows: int) -> int:
    """Room for the deepest trees that card/drafting.py makes, and for their ranking."""
    return 136 * power_of_two(rows) + 896


def placeholder(cell: int) -> int:
    return -1 - cell


def parent_placeholder(cell: int) -> int:
    """On a tape parents count from 1, so that the root is 0 and only placeholders are negative."""
    return placeholder(cell) - 1


def write(rows: int, parts: Sequence[np.ndarray]) -> np.ndarray:
    """On the host: a tape with a blank record."""
    at = record_length(rows)
    tape = np.zeros(_RECORDS * at, np.float32)
    tape[:at] = _BLANK
    for part in parts:
        tape[at : at + part.size] = part.ravel()
        at += part.size
    return tape


def record(tape: Tensor) -> Tensor:
    return tape[: len(tape) // _RECORDS]


def merged_record(tape: Tensor, other: Tensor) -> Tensor:
    """Blank cells are filled from the other tape."""
    return torch.where(record(tape) == _BLANK, record(other), record(tape))


def read(tape: Tensor, count: int) -> Tensor:
    start = len(tape) // _RECORDS
    return tape[start : start + count]


def advance(tape: Tensor, count: int, new_record: Tensor) -> Tensor:
    """The tape for the next graph, of the same length."""
    start = len(tape) // _RECORDS
    return torch.cat([new_record[:start], tape[start + count :], read(tape, count)])


def resolve(tokens: Tensor, cells: Tensor) -> Tensor:
    """Put in the place of each placeholder the token that it stands for."""
    return torch.where(tokens < 0, cells.index_select(0, (-1 - tokens).clamp(min=0).long()), tokens)
