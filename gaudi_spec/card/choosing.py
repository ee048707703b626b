"""The target's choices after one pass on a device, as the host drives them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gaudi_spec.card import graphs
from gaudi_spec.card.drafting import CardTrees
from gaudi_spec.card.graphs import Mode
from gaudi_spec.card.positions import (
    Position,
    leaves_few_tokens,
    mode_for,
    set_keys,
    settings_fields,
    upload_penalties,
)
from gaudi_spec.decoding.draft import ROOT, Draft
from gaudi_spec.decoding.request import NO_TOKEN, Choice
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.settings import MAX_LOGPROBS
from gaudi_spec.runners.base import MAX_DRAFTS
from gaudi_spec.runners.queue import Queue
from gaudi_spec.runners.tape import record_length

_LEAST_GUESS = 0.003  # one with less confidence is hardly ever right
_unscored = cache(Choice)  # one for each token that has been chosen, since a tuple with names is slow to make


class Verified(NamedTuple):
    """A row of a pass."""

    row: Row
    draft: Draft
    run: range  # its positions among the logits


class Choosing:
    """First its `inputs` go on a tape, then `launch`, then `read`."""

    def __init__(self, queue: Queue, count: int, verified: Sequence[Verified], try_best: bool = False) -> None:
        """With `try_best` it looks among the best tokens first, and no other may launch before its `read`."""
        self._queue, self._count, self._verified = queue, count, verified
        rows = [row for row, _, _ in verified]
        self._mode = mode_for(rows, exact=True)
        self._penalized = any(row.penalties.active for row in rows)
        self._logprobs = any(row.settings.logprobs is not None for row in rows)
        self._guessed: np.ndarray | None = None
        self._guesses = not self._logprobs and any(draft.recycle for _, draft, _ in verified)
        samplings = {row.sampling for row in rows}
        self._drawn_from = next((draft.drawn_from[0].table for _, draft, _ in verified if draft.drawn_from), None)
        plain = self._mode is not Mode.GREEDY and self._drawn_from is None and not self._logprobs
        self._among_best = try_best and plain and all(map(leaves_few_tokens, samplings))
        self._only_top_p = all(one.temperature and not one.top_k for one in samplings)
        self.overflowed: list[Row] = []  # the rows for which the best tokens were too few
        self.inputs = [] if self._mode is Mode.GREEDY else [self._fields(rows)]

    def launch(self, logits: Tensor, tape: Tensor) -> Tensor:
        """Returns the rest of the tape."""
        queue, scores, self._best = self._queue, logits, min(MAX_LOGPROBS, logits.shape[1])
        if self._penalized:
            positions = [
                Position(at, row, () if draft.unread else draft.path(place))
                for row, draft, run in self._verified
                for place, at in enumerate(run, ROOT)
            ]
            scores = queue.run(graphs.penalize, logits, *upload_penalties(queue, logits, positions))
        if self._among_best:
            result, tape, self._scaled = queue.run(graphs.choose_among_best, scores, tape, self._only_top_p)
        else:
            result, tape = queue.run(graphs.choose, scores, tape, self._mode, self._drawn_from)
        if self._logprobs:
            result = queue.run(graphs.add_logprobs, logits, result)
        elif self._guesses:
            result = queue.run(graphs.add_guesses, logits, result)
        self._arrival: Callable[[], np.ndarray] = queue.fetch(result)
        return tape

    def read(self, unread: CardTrees | None) -> dict[Row, Iterator[Choice]]:
        """Wait for the device. The trees that it took drafts from come back too."""
        values, count = self._arrival(), self._count
        end = count + record_length(self._queue.rows)
        if self._guesses:
            cut = -2 * graphs.GUESSES * count
            values, self._guessed = values[:cut], values[cut:].reshape(count, 2, -1)
        if unread and unread.cells is None:
            unread.cells = values[count:end]
        if self._among_best and self._scaled.shape[1] > graphs.BEST and np.count_nonzero(overflow := values[end:] > 0):
            self.overflowed = [row for row, _, run in self._verified if overflow[run.start : run.stop].any()]
            values = self._choose_again(values[count:end]) if self.overflowed else values
        tokens = values[:count].astype(int).tolist()
        choices: dict[Row, Iterator[Choice]] = {}
        for row, draft, run in self._verified:
            draft.settle()
            places = _walk(draft, tokens, run.start) if draft.tokens else [run.start]
            if row.settings.logprobs is None:
                choices[row] = iter([_unscored(tokens[at]) for at in places])
            else:
                lines = values[end + count :].reshape(count, -1)
                choices[row] = iter([self._scored(row, tokens[at], lines[at].tolist()) for at in places])
        return choices

    def recycle(self) -> None:
        """At any time after `read`: hand over the target's guesses, if any were asked for."""
        if (guesses := self._guessed) is None:
            return
        ids, confidences = guesses[:, 0].astype(int).tolist(), guesses[:, 1].tolist()
        counts = np.count_nonzero(guesses[:, 1] >= _LEAST_GUESS, axis=1).tolist()
        for _, draft, run in self._verified:
            if draft.recycle:
                draft.recycle([list(zip(ids[at][: counts[at]], confidences[at], strict=False)) for at in run])

    def _choose_again(self, record: np.ndarray) -> np.ndarray:
        """Over all tokens. A step that ran ahead may have overwritten the logits by now."""
        queue, fields = self._queue, self.inputs[0].copy()
        fields[:, 0], depths = fields[:, 0] > 0, fields[:, 9]
        depths[depths < 0] = record[(-1 - depths[depths < 0]).astype(int)]
        return queue.fetch(queue.run(graphs.choose, self._scaled, queue.upload([fields]), self._mode, None)[0])()

    def _fields(self, rows: Sequence[Row]) -> np.ndarray:
        runs = [run for _, _, run in self._verified]
        fields = settings_fields(self._count, rows, runs, self._drawn_from is not None)
        keys = [
            key for row, _, run in self._verified for key in row.noise.keys(len(row.ids), len(run[: MAX_DRAFTS + 1]))
        ]
        set_keys(fields, [at for run in runs for at in run[: MAX_DRAFTS + 1]], keys)
        if drafts := [at for run in runs for at in run[1:]]:
            fields[drafts, 8] = [run.start for run in runs for _ in run[1:]]
            fields[drafts, 9] = [depth for _, draft, run in self._verified for depth in draft.depths[: len(run) - 1]]
        for row, draft, run in self._verified if self._drawn_from is not None else ():
            for depth, line in enumerate(draft.drawn_from):
                fields[run[depth], graphs.FIELDS :] = (
                    line.index,
                    draft.tokens[depth],
                    row.noise.coin(len(row.ids) + depth),
                )
        return fields

    def _scored(self, row: Row, token: int, line: list[float]) -> Choice:
        ids, logprobs = line[1 : 1 + min(row.settings.logprobs or 0, self._best)], line[1 + self._best :]
        return Choice(token, line[0], tuple(zip(map(int, ids), logprobs, strict=False)))


def _walk(draft: Draft, tokens: Sequence[int], root: int) -> list[int]:
    """The positions of the longest path that the target's tokens agree with, from the root's on.

    The card's drafts and the host's may be twins. The one that leads less far is struck out.
    """
    paths = {ROOT: [root]}
    for at, parent in enumerate(draft.parents):
        if parent in paths and draft.tokens[at] == tokens[root + 1 + parent]:
            paths[at] = [*paths[parent], root + 1 + at]
    longest = max(paths.values(), key=len)
    for at in paths if len(paths) > len(longest) else ():
        if root + 1 + at not in longest:
            draft.tokens[at] = NO_TOKEN
    return longest
