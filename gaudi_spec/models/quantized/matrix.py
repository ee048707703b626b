"""A stored matrix, whatever its format, as floats or as four-bit codes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 32  # inputs that share a step
_CHUNK = 1 << 20  # weights decoded at once


class Grid(Enum):
    """What a matrix's weights can be written as, with one step for each group."""

    SYMMETRIC = auto()  # step * (code - 8)
    SHIFTED = auto()  # step * (code - 8) + shift
    TABLE = auto()  # step * table[code]
    OTHER = auto()  # none of these: it has another number of bits, or other groups


class Codes(NamedTuple):
    codes: Tensor  # uint8 [rows, inputs], from 0 to 15
    steps: Tensor  # float32 [rows, groups]
    shifts: Tensor | None = None


class Matrix(ABC):
    """Outputs first. `rows` are indices."""

    shape: tuple[int, int]
    storage: Grid | torch.dtype  # a dtype if it is not quantized
    table: Sequence[float] | None = None

    @abstractmethod
    def _floats(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def _codes(self, rows: Tensor) -> Codes: ...

    def floats(self, rows: Tensor | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        rows = torch.arange(self.shape[0]) if rows is None else rows
        weights = torch.empty(len(rows), self.shape[1], dtype=dtype)
        for some, place in zip(rows.split(self._chunk), weights.split(self._chunk), strict=True):
            place.copy_(self._floats(some))
        return weights

    def codes(self, rows: Tensor) -> Codes:
        """Only for a matrix of four bits."""
        return join([self._codes(some) for some in rows.split(self._chunk)])

    @property
    def _chunk(self) -> int:
        return _CHUNK // self.shape[1] + 1


@dataclass(frozen=True)
class Stack:
    """A matrix for each expert."""

    count: int
    matrix: Callable[[int], Matrix]
    inputs_first: bool = False  # in the model, which is gpt-oss

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count, *self.matrix(0).shape[:: -1 if self.inputs_first else 1])

    def floats(self, dtype: torch.dtype = torch.float32) -> Tensor:
        matrices = (self.matrix(index).floats(dtype=dtype) for index in range(self.count))
        return torch.stack([matrix.T if self.inputs_first else matrix for matrix in matrices])


Stored = Tensor | Matrix | Stack


def join(pieces: Sequence[Codes]) -> Codes:
    """The rows of all, in order."""
    if len(pieces) == 1:
        return pieces[0]
    return Codes(*(torch.cat(same) for same in zip(*pieces, strict=True) if same[0] is not None))


def in_whole_groups(labels: Tensor) -> bool:
    """Whether all the inputs of each group have the same label."""
    return torch.equal(labels[::GROUP].repeat_interleave(GROUP)[: len(labels)], labels)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The numbers that fill each row of integers, from the lowest bits up, as uint8."""
    data = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if 8 % bits:
        digits = unpack(data, 1).unflatten(-1, (-1, bits))
        return (digits << torch.arange(bits, dtype=torch.uint8)).sum(-1, dtype=torch.uint8)
    return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
