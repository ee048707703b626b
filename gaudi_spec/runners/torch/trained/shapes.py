"""The shapes of a block drafter's steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gaudi_spec.runners.base import Window
from gaudi_spec.runners.torch.shapes import NARROW, CardShapes, FixedShapes, Shape, Shapes

# Past so many positions a card is bound by arithmetic, and the target could not afford to verify whole blocks either.
_CHEAP_POSITIONS = 128
_SHORTEST_BLOCK = 4


class BlockShapes(Shapes):
    """Those of an assistant, where one pick means no block. Storing context is cheap, so fixed shapes pad it freely."""

    def __init__(self, shapes: Shapes, most_drafts: int) -> None:
        super().__init__(shapes.rows, shapes.capacity, drafting=True)
        self._shapes, self._most = shapes, max(most_drafts, 2)
        self._fixed = isinstance(shapes, FixedShapes)

    def passes(self, windows: Sequence[Window]) -> Iterator[Sequence[Window]]:
        return self._shapes.passes(windows)

    def fit(self, count: int, width: int, wanted: int, end: int) -> Shape:
        return self._shapes.fit(count, max(width, NARROW) if self._fixed else width, 0, end)._replace(picks=1)

    def with_block(self, shape: Shape, drafts: int) -> Shape:
        depth = self._most if self._fixed else max(drafts, 2)
        if isinstance(self._shapes, CardShapes):
            depth = min(depth, max(_CHEAP_POSITIONS // shape.batch, _SHORTEST_BLOCK) - 1)
        return shape._replace(picks=shape.batch * depth)

    def span(self, end: int) -> int:
        return self._shapes.span(end)

    def to_warm_up(self) -> list[Shape]:
        shapes = [shape._replace(picks=1) for shape in self._shapes.to_warm_up() if shape.width >= NARROW]
        return shapes + [self.with_block(shape, self._most) for shape in shapes if shape.width == NARROW]
