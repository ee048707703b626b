"""How often a drafter is right at each depth, judged by the text that followed, verified or not."""

from collections import Counter, defaultdict

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.row import Row


class Tally:
    def __init__(self) -> None:
        self.tries: Counter[int] = Counter()  # by depth, from 0: the drafts that were right up to there
        self.hits: Counter[int] = Counter()
        # Each with the length of the text that it follows.
        self._open: defaultdict[Row, list[tuple[int, Draft]]] = defaultdict(list)

    @property
    def acceptance(self) -> list[float]:
        return [self.hits[depth] / self.tries[depth] for depth in range(len(self.tries))]

    def add(self, row: Row, draft: Draft) -> None:
        waiting, length = self._open[row], len(row.ids)
        while waiting and waiting[0][0] + len(waiting[0][1].tokens) <= length:
            self._judge(row, *waiting.pop(0))
        waiting.append((length, draft))

    def end(self, row: Row) -> None:
        for start, draft in self._open.pop(row, []):
            self._judge(row, start, draft)

    def _judge(self, row: Row, start: int, draft: Draft) -> None:
        for depth, token in enumerate(() if draft.unread else row.ids[start : start + len(draft.tokens)]):
            self.tries[depth] += 1
            if draft.tokens[depth] != token:
                return
            self.hits[depth] += 1
