"""The small set of shapes that steps are padded to."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gaudi_spec.runners.base import MAX_DRAFTS

SPARE = 64  # slots after each row's capacity that take the padding; also the gap between prompt widths
CHUNK = 256
NARROW = MAX_DRAFTS + 1  # wider windows are read one row at a time


class Shape(NamedTuple):
    batch: int
    width: int
    picks: int  # positions that get logits
    span: int  # slots that attention reads


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def slots_for(capacity: int) -> int:
    return round_up(capacity, SPARE) + SPARE


@dataclass(frozen=True)
class Shapes:
    """For a device that pays for padding and not for a new shape: pad little."""

    rows: int
    capacity: int
    drafting: bool = False  # an assistant wants one position's logits a row

    def fit(self, count: int, width: int, wanted: int, end: int) -> Shape:
        """For `count` windows up to `width` wide, which want `wanted` logits in all and stop before slot `end`."""
        return Shape(count, width if width <= NARROW else round_up(width, 8), max(wanted, 1), round_up(end, 32))

    def to_warm_up(self) -> list[Shape]:
        return []


class FixedShapes(Shapes):
    """For a device that compiles or captures each shape: five widths for all rows, up to four for one prompt."""

    def fit(self, count: int, width: int, wanted: int, end: int) -> Shape:
        for shape in self._cheapest_first:
            if shape.batch >= count and shape.width >= width and shape.picks >= wanted:
                return shape
        return Shape(self.rows, NARROW, self.rows * NARROW, slots_for(self.capacity))  # an assistant asked to verify

    @cached_property
    def _cheapest_first(self) -> list[Shape]:
        return sorted(self.to_warm_up(), key=lambda shape: shape.batch * shape.width)

    def to_warm_up(self) -> list[Shape]:
        rows, span = self.rows, slots_for(self.capacity)
        prompts = range(SPARE, min(round_up(self.capacity, SPARE), CHUNK) + 1, SPARE)
        # Prompts give `rows` logits, as single tokens do, so that the sampler meets no further shape.
        return [Shape(rows, width, rows if self.drafting else rows * width, span) for width in (1, 2, 4, 8, NARROW)] + [
            Shape(1, width, rows, span) for width in prompts
        ]
