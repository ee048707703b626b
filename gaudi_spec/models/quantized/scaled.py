"""The matrix of every scheme that keeps its scales in tensors of their own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gaudi_spec.models.quantized.matrix import GROUP, Codes, Grid, Matrix, in_whole_groups

FP4 = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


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
