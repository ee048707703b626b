"""What an assistant reads of a long text: its start and its recent end, as if nothing stood between them."""

from collections.abc import Iterable
from typing import NamedTuple

from gaudi_spec.drafters.bridge import SameIds
from gaudi_spec.runners.base import MAX_DRAFTS, Runner

_CACHE_SHARE = 0.02  # of the bytes of the target's step, that the assistant's cache may add to its own
_LEAST_LIMIT = 1536  # tokens
_LEAST_CONTEXT = 256  # an assistant with less would do little but read its excerpt again


class Gap(NamedTuple):
    """The tokens that are left out."""

    start: int = 0
    end: int = 0

    @property
    def size(self) -> int:
        return self.end - self.start


def excerpt_limit(assistant: Runner, target: Runner) -> int | None:
    """The most tokens that are worth attending to. None if the assistant must have the whole text."""
    context = min(assistant.max_context, assistant.traits.rope_switch or assistant.max_context)
    if context < _LEAST_CONTEXT:
        return None
    growth = assistant.cache_bytes(1, 2 * _LEAST_LIMIT) - assistant.cache_bytes(1, _LEAST_LIMIT)
    token_bytes = max(growth / _LEAST_LIMIT, 1)
    return min(max(int(_CACHE_SHARE * target.step_bytes / token_bytes), _LEAST_LIMIT), context - MAX_DRAFTS - 1)


class Excerpt:
    """One row's. The start gets twice the tokens of the end, since a task and an article's lead stand there."""

    def __init__(self, whole: SameIds, limit: int | None) -> None:
        self.whole, self._limit = whole, limit
        self.gap = Gap()
        self.brief = False  # it leaves out more than its limit demands, since reading that would take too long
        self.ids = whole.ids
        self.settled = 0  # how many of them will not change, unless the gap does

    @property
    def too_long(self) -> bool:
        return self._limit is not None and len(self.ids) > self._limit

    def update(self) -> bool:
        """Bring `ids` up to date. False if the assistant cannot go on from here."""
        usable, size = self.whole.update(), self.gap.size
        if size:
            self.ids[self.settled :] = self.whole.ids[self.settled + size :]
        self.settled = self.whole.settled - size
        return usable

    def cut(self, gap: Gap, brief: bool) -> None:
        whole = self.whole.ids
        self.gap, self.brief = gap, brief
        self.ids = whole[: gap.start] + whole[gap.end :] if gap.size else whole
        self.settled = self.whole.settled - gap.size

    def full_gap(self) -> Gap:
        """None, or one that leaves half of the limit free: the end has to be read again each time that it moves."""
        if self._limit is None or len(self.whole.ids) <= self._limit:
            return Gap()
        return self._gap(self._limit // 3, self._limit // 6)

    def brief_gap(self, cached: int, tokens: int) -> Gap:
        """One that leaves about `tokens` to read, beyond the text's first `cached`."""
        full = self.full_gap()
        if self._limit is None:
            return full
        gap = self._gap(cached + tokens - tokens // 3, tokens // 3)
        return Gap(min(gap.start, full.start), max(gap.end, full.end)) if full.size and gap.size else max(gap, full)

    def places(self, lengths: Iterable[int]) -> list[int]:
        """Where prefixes of the whole text end in the excerpt. Its own start is one that later excerpts will share."""
        start, end = self.gap
        return [length if length <= start else max(length - end, 0) + start for length in (*lengths, start)]

    def _gap(self, first: int, last: int) -> Gap:
        end = min(len(self.whole.ids) - last, self.whole.settled)
        return Gap(first, end) if first < end else Gap()
