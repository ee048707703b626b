"""How often a drafter is right at each depth, judged by the text that followed, verified or not."""

from collections import Counter

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.row import Row


class Tally:
    def __init__(self) -> None:
        self.tries: Counter[int] = Counter()  # by depth, from 0: the drafts that were right up to there
        self.hits: Counter[int] = Counter()
        self._open: dict[Row, list[tuple[int, Draft]]] = {}  # each with the length of the text that it follows

    @property
    def acceptance(self) -> list[float]:
        return [self.hits[depth] / self.tries[depth] for depth in range(len(self.tries))]

    def add(self, row: Row, draft: Draft) -> None:
        waiting = self._open.get(row, [])
        while waiting and waiting[0][0] + len(waiting[0][1].tokens) <= len(row.ids):
            self._judge(row, *waiting.pop(0))
        self._open[row] = [*waiting, (len(row.ids), draft)]

    def end(self, row: Row) -> None:
        for start, draft in self._open.pop(row, []):
            self._judge(row, start, draft)

    def _judge(self, row: Row, start: int, draft: Draft) -> None:
        following = () if draft.unread else row.ids[start : start + len(draft.tokens)]
        for depth, (guess, token) in enumerate(zip(draft.tokens, following, strict=False)):
            self.tries[depth] += 1
            if guess != token:
                return
            self.hits[depth] += 1
