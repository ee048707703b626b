"""The bounded set of shapes that steps are padded to, and how a step's windows are shared out among passes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gaudi_spec.runners.base import MAX_DRAFTS, Window, ahead_for, beam_for, power_of_two

SPARE = 64  # slots after each row's capacity that take the padding; also the gap between prompt widths
CHUNK = 256
NARROW = MAX_DRAFTS + 1  # the widest window that decodes beside others
TREE_WIDTHS = (32, SPARE)  # on a card, of a row that decodes alone
BEAM_WIDTH = 8  # of an assistant's steps that open a beam; it is enough for most rounds' accepted tokens too
LEAST_SPAN = 256
PAGE = SPARE  # slots; a row of the cache is a whole number of pages
_WIDTHS = (1, 2, 4, 8, NARROW)
_PREFILL_LANES = (4, 16)
_FEW_PROMPTS = 2  # so few are prefilled one by one
# A card computes this many positions in the time of one, so narrower shapes would only add graphs. The target's
# limit is lower, since each of its positions has logits.
_FREE_POSITIONS = {"target": 32, "assistant": 128}
_LEAST_BATCH = 8  # for the same reason, any two rows or more are padded to this many


class Shape(NamedTuple):
    batch: int
    width: int
    picks: int  # positions that get logits
    span: int  # slots that attention reads for each lane
    paged: bool = False  # the lanes share those slots out by their lengths
    tree: int = 0  # the most drafts that each lane can give parents to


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
    paging: bool = False  # the model can attend to pages
    tree_size: int = 0  # as in `Traits`

    def passes(self, windows: Sequence[Window]) -> Iterator[Sequence[Window]]:
        """Wide windows go first, so that the others are not padded to them."""
        narrow = [window for window in windows if len(window.tokens) <= NARROW]
        if len(narrow) < len(windows):
            wide = [window for window in windows if len(window.tokens) > NARROW]
            for window in [window for window in wide if window.wanted > 1]:
                wide.remove(window)
                if window.wanted > NARROW:  # a large tree
                    yield [window]
                else:
                    head, tail = _split(window, len(window.tokens) - window.wanted)
                    narrow.append(tail)
                    yield [head]
            yield from self._prefill(wide, narrow)
        if narrow:
            yield narrow

    def fit(self, count: int, width: int, wanted: int, end: int) -> Shape:
        """For `count` windows up to `width` wide, which want `wanted` logits in all and stop before slot `end`."""
        return Shape(count, width if width <= NARROW else round_up(width, 8), max(wanted, 1), self.span(end))

    def span(self, end: int) -> int:
        return round_up(end, 32)

    def tighten(self, shape: Shape, ends: Sequence[int]) -> Shape:
        """In the place of a shape that `fit`s windows with these ends, one that reads less of the cache."""
        return shape

    def to_warm_up(self) -> list[Shape]:
        return []

    def _prefill(self, wide: list[Window], narrow: list[Window]) -> Iterator[Sequence[Window]]:
        """The passes of the wide windows. Their narrow remainders may be added to `narrow`."""
        return ([window] for window in wide)


class FixedShapes(Shapes):
    """For a CPU that compiles each shape: five widths for all rows, up to four for one prompt."""

    def fit(self, count: int, width: int, wanted: int, end: int) -> Shape:
        for batch, columns, picks in self._forms_with_room.get(count, ()):
            if columns >= width and picks >= wanted:
                return self._shape((batch, columns, picks), self.span(end))
        batch, width = (self.rows, NARROW) if width <= NARROW else (1, round_up(width, SPARE))
        return Shape(batch, width, batch * width, self.span(end))  # an assistant asked to verify

    def span(self, end: int) -> int:
        return self.spans[bisect_left(self.spans, end)]

    def to_warm_up(self) -> list[Shape]:
        return [self._shape(form, span) for span in self.spans for form in self._forms]

    def _shape(self, form: tuple[int, int, int], span: int) -> Shape:
        return Shape(*form, span)

    @cached_property
    def spans(self) -> list[int]:
        return [slots_for(self.capacity)]

    @cached_property
    def _forms_with_room(self) -> dict[int, list[tuple[int, int, int]]]:
        """By the number of windows. The planner asks for many sizes in each round."""
        return {count: [form for form in self._forms if form[0] >= count] for count in range(self.rows + 1)}

    @cached_property
    def _forms(self) -> list[tuple[int, int, int]]:
        """(batch, width, picks), the cheapest first."""
        prompts = [(1, width, 1) for width in range(SPARE, min(round_up(self.capacity, SPARE), CHUNK) + 1, SPARE)]
        return self._batched_forms() + prompts

    def _batched_forms(self) -> list[tuple[int, int, int]]:
        return [(self.rows, width, self.rows * (1 if self.drafting else width)) for width in _WIDTHS]


class CardShapes(FixedShapes):
    """For a card. A target's step reads at most twice the slots that its rows hold, outside the smallest bucket.

    Rows and span are rounded up to powers of two. That is enough for one row, and often for the whole batch. Any other
    step would have to gather its rows anyway, and gathers only their pages.
    """

    def tighten(self, shape: Shape, ends: Sequence[int]) -> Shape:
        if not self._may_page(shape) or (shape.batch == self.rows and shape.batch * shape.span <= 2 * sum(ends)):
            return shape
        pages = sum([(end - 1) // PAGE for end in ends]) + shape.batch
        span = self._paged_spans[bisect_left(self._paged_spans, pages * PAGE / shape.batch)]
        return shape._replace(span=span, paged=True)

    def to_warm_up(self) -> list[Shape]:
        shapes = super().to_warm_up()
        forms = dict.fromkeys(shape[:3] for shape in shapes if self._may_page(shape))
        whole = [shape for shape in shapes if not self._may_page(shape) or shape.batch == self.rows]
        return whole + [self._shape(form, span)._replace(paged=True) for span in self._paged_spans for form in forms]

    def _shape(self, form: tuple[int, int, int], span: int) -> Shape:
        """A shape that could hold a tree always takes one, since a graph for each case would double the warm-up."""
        batch, width, picks = form
        if self.drafting:
            return Shape(*form, span, tree=self.tree_size * (width <= NARROW and beam_for(batch) > 1))
        return Shape(*form, span, tree=min(width - 1, self.tree_size) * (2 < width <= picks // batch))

    def _may_page(self, shape: Shape) -> bool:
        return self.paging and shape.batch > 1 and shape.span > LEAST_SPAN

    @cached_property
    def _paged_spans(self) -> list[int]:
        """256, 384, 640, 1152 and so on. Lanes that overflow one hold at least a page less each: half of the next."""
        spans = [LEAST_SPAN]
        while spans[-1] < self.spans[-1]:
            spans.append(min(2 * (spans[-1] - PAGE), self.spans[-1]))
        return self._thinned(spans)

    @cached_property
    def spans(self) -> list[int]:
        most = round_up(self.capacity, SPARE)
        return self._thinned(sorted({min(LEAST_SPAN << doublings, most) for doublings in range(most.bit_length())}))

    def _thinned(self, spans: list[int]) -> list[int]:
        """An assistant's cache is small beside its weights, and its graphs are the slowest to compile."""
        return spans[(len(spans) - 1) % 2 :: 2] if self.drafting else spans

    @cached_property
    def _forms(self) -> list[tuple[int, int, int]]:
        return sorted(super()._forms, key=lambda form: (form[1] > NARROW, form))

    def _batched_forms(self) -> list[tuple[int, int, int]]:
        """Picks are a power of two, so that the sampler meets few shapes."""
        free, forms = _FREE_POSITIONS["assistant" if self.drafting else "target"], []
        usual = 2 if self.drafting else 1  # an assistant reads its last draft with the target's own token
        for batch in {1, *(min(_LEAST_BATCH << doublings, self.rows) for doublings in range(self.rows.bit_length()))}:
            widths = [width for width in _WIDTHS if width in (usual, NARROW) or 2 * batch * width > free]
            if not self.drafting:
                widths += TREE_WIDTHS if self.tree_size and batch == 1 else ()
                forms += [(batch, width, power_of_two(batch * width)) for width in widths]
            else:
                beam, ahead = (beam_for(batch), ahead_for(batch)) if self.tree_size else (1, 0)
                lines = dict.fromkeys([BEAM_WIDTH, NARROW] if beam > 1 else widths, beam)
                lines |= {ahead: ahead} if ahead > beam else {}
                forms += [(batch, width, power_of_two(batch) * each) for width, each in lines.items()]
        least = min(_LEAST_BATCH, self.rows)
        return forms + [(lanes, SPARE, power_of_two(max(lanes, least))) for lanes in self._prefill_lanes]

    @cached_property
    def _prefill_lanes(self) -> list[int]:
        return [lanes for lanes in _PREFILL_LANES if lanes <= self.rows] or [self.rows] * (self.rows > _FEW_PROMPTS)

    def _prefill(self, wide: list[Window], narrow: list[Window]) -> Iterator[Sequence[Window]]:
        """Several prompts are read side by side, in slices so narrow that an idle lane fits into the spare slots."""
        while len(wide) > _FEW_PROMPTS:
            wide.sort(key=lambda window: -len(window.tokens))
            lanes = max(
                lanes for lanes in self._prefill_lanes if lanes == self._prefill_lanes[0] or 0.8 * lanes <= len(wide)
            )
            heads, wide = wide[:lanes], wide[lanes:]
            for at, window in enumerate(heads):
                if len(window.tokens) > SPARE:
                    heads[at], tail = _split(window, SPARE)
                    (wide if len(tail.tokens) > NARROW else narrow).append(tail)
            yield heads
        yield from super()._prefill(wide, narrow)


def _split(window: Window, count: int) -> tuple[Window, Window]:
    """The first part wants no logits."""
    head, tail = window.tokens[:count], window.tokens[count:]
    first = Window(window.row, window.start, head, 0, window.long, drafts=max(window.drafts - len(tail), 0))
    return first, window._replace(start=first.end, tokens=tail)
