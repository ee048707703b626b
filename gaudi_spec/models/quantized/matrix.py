"""A stored matrix, whatever its format, as floats or as four-bit codes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 32  # inputs that share a step
_CHUNK = 1 << 20  # weights decoded at once
FP4 = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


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


@dataclass(eq=False)
class Scaled(Matrix):
    """A weight is `scale * (level - zero)`, or with a table `scale * table[level]`."""

    shape: tuple[int, int]
    levels: Callable[[Tensor], Tensor]  # of some rows
    scales: Callable[[Tensor], Tensor]  # of some rows: [rows, groups]
    groups: Tensor  # of each input
    bits: int = 8
    zeros: Tensor | int = 0  # [outputs, groups]
    table: Sequence[float] | None = None

    @cached_property
    def storage(self) -> Grid:  # type: ignore[override]
        if self.bits != 4 or not in_whole_groups(self.groups):
            return Grid.OTHER
        if self.table:
            return Grid.TABLE
        return Grid.SYMMETRIC if torch.as_tensor(self.zeros == 8).all() else Grid.SHIFTED

    def _floats(self, rows: Tensor) -> Tensor:
        levels = self.levels(rows)
        values = torch.tensor(self.table)[levels.int()] if self.table else levels.float()
        return (values - self._zeros(rows, self.groups)) * self.scales(rows).float().index_select(1, self.groups)

    def _codes(self, rows: Tensor) -> Codes:
        groups = self.groups[::GROUP]
        steps = self.scales(rows).float()[:, groups]
        shifts = steps * (8 - self._zeros(rows, groups)) if self.storage == Grid.SHIFTED else None
        return Codes(self.levels(rows), steps, shifts)

    def _zeros(self, rows: Tensor, groups: Tensor) -> Tensor | int:
        return self.zeros if isinstance(self.zeros, int) else self.zeros[rows].float().index_select(1, groups)


def spread(count: int, size: int, stated: Collection[int] = ()) -> Tensor:
    """Which of `count` groups each of `size` places is in. Where the config states sizes, the last may be short."""
    sizes = [one for one in (*stated, 1, size) if one > 0] if stated else [max(size // max(count, 1), 1)]
    fitting = [one for one in sizes if -(-size // one) == count and (stated or one * count == size)]
    if not fitting:
        raise ValueError(f"{count} scales do not fit {size} channels")
    return torch.arange(size) // fitting[0]


def powers_of_two(exponents: Tensor) -> Tensor:
    """The scales of the microscaling formats."""
    return torch.exp2(exponents.float() - 127)
