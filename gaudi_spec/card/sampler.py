"""The target's step and its choices on a card: one upload and one read-back for each pass.

A model's drafts have grown there (`drafting`), so a window names their tokens and parents by placeholders. The step
masks the tree, the choices take each node's noise from its depth (`choosing`), and the read-back brings both.

In a plain round it can launch the next step from the device's own token, before the host has seen that token. The
choice after that step waits for the next round, so penalties and masks always follow the committed text.
In a drafted round the assistant goes on instead (`read_ahead`).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from gaudi_spec.card.choosing import Choosing, Verified
from gaudi_spec.card.drafting import CardTrees, Lane, Line
from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.request import Choice
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling.host_sampler import HostSampler
from gaudi_spec.decoding.sampling.sampler import Sampler
from gaudi_spec.runners.base import Pass, Runner, Window
from gaudi_spec.runners.queue import Queue
from gaudi_spec.runners.tape import placeholder

_FLAT_FOR = 32  # tokens


class _Ahead(NamedTuple):
    """A step that was launched before its round."""

    step: Pass
    logits: Tensor
    places: dict[tuple[Row, int], int]  # by row and slot, the position among the logits


class DeviceSampler:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._host = HostSampler(runner)
        self._ahead: _Ahead | None = None
        self._last: Sequence[Choosing | None] = ()  # their guesses wait until the card has its next step
        # Rows for which the best tokens were too few, and the length of the answer at which they try those again.
        self._flat: WeakKeyDictionary[Row, int] = WeakKeyDictionary()

    @property
    def under_way(self) -> bool:
        return self._ahead is not None

    def verify(
        self, windows: Sequence[Window], rows: Sequence[Row], drafts: Sequence[Draft], run_ahead: bool
    ) -> list[Iterator[Choice]]:
        ahead, self._ahead = self._ahead, None
        queue = sound_queue(self._runner, rows)
        on_host = any(row.request.processor or row.preference for row in rows)
        if not queue or on_host or not all(map(_drawn_on_device, drafts)):
            return self._host.verify(windows, rows, drafts, run_ahead=False)
        unread = _card_trees(drafts)
        try_best = not (self._flat and any(len(row.completion.token_ids) < self._flat.get(row, 0) for row in rows))

        if ahead and (verified := _verified_ahead(ahead, windows, rows, drafts)):
            choosings = [self._queue_round(queue, ahead.step, verified, run_ahead, try_best, logits=ahead.logits)]
        else:
            asked = {row.index: (row, draft) for row, draft in zip(rows, drafts, strict=True)}
            passes = self._runner.plan(windows)
            run_ahead, try_best = run_ahead and len(passes) == 1, try_best and len(passes) == 1
            choosings = [
                self._queue_round(queue, step, _verified(step, asked), run_ahead, try_best, unread, len(passes) == 1)
                for step in passes
            ]
        last, self._last = self._last, choosings
        for one in filter(None, last):
            one.recycle()
        choices = {row: own for one in choosings if one for row, own in one.read(unread).items()}
        for row in choosings[0].overflowed if choosings[0] else ():
            self._flat[row] = 2 * len(row.completion.token_ids) + _FLAT_FOR
            self._ahead = None  # it may have read another token
            if unread and unread.ahead:
                unread.ahead.sound = False
        return [choices[row] for row in rows]

    def _queue_round(
        self,
        queue: Queue,
        step: Pass,
        verified: list[Verified],
        run_ahead: bool,
        try_best: bool,
        trees: CardTrees | None = None,
        alone: bool = False,
        logits: Tensor | None = None,
    ) -> Choosing | None:
        """Queue a step, unless its logits are given; then its choices; then perhaps a step of the next round."""
        runner = self._runner
        choosing = Choosing(queue, step.positions, verified, try_best) if verified else None
        going_on = [one for one in verified if one.row.remaining > 1] if run_ahead else []
        following = runner.plan([_next_window(row, run) for row, _, run in going_on]) if going_on else []
        reading = None
        if trees and alone and not following:
            reading = trees.read_ahead({row: (draft, run) for row, draft, run in verified}, step.positions)

        parts = ([step.inputs] if logits is None else []) + (choosing.inputs if choosing else [])
        tape = queue.upload([*parts, *(reading.inputs if reading else (one.inputs for one in following))])
        if logits is None:
            logits, tape = runner.launch(step, tape, trees.tape if trees else None)
        if choosing:
            tape = choosing.launch(logits, tape)
        if reading:
            reading.launch(tape)
        for one in following:
            places = {(row, len(row.ids)): at for at, (row, _, _) in enumerate(going_on)}
            self._ahead = _Ahead(one, runner.launch(one, tape, None)[0], places)
        return choosing


def sampler_for(runner: Runner) -> Sampler:
    return DeviceSampler(runner) if runner.queue else HostSampler(runner)


def sound_queue(runner: Runner, rows: Sequence[Row]) -> Queue | None:
    """None too if the device has been found to choose wrongly for such rows."""
    queue = runner.queue
    return queue if queue and queue.chooses and (queue.samples or all(row.greedy for row in rows)) else None


def _card_trees(drafts: Sequence[Draft]) -> CardTrees | None:
    """Those that the step takes drafts from."""
    found = {draft.unread.trees for draft in drafts if isinstance(draft.unread, Lane)}
    if len(found) > 1:
        raise ValueError("only one drafter in a round may leave its drafts on the device")
    return found.pop() if found else None


def _verified(step: Pass, asked: dict[int, tuple[Row, Draft]]) -> list[Verified]:
    verified, first = [], 0
    for window in step.windows:
        if window.wanted:
            verified.append(Verified(*asked[window.row], range(first, first := first + window.wanted)))
    return verified


def _verified_ahead(
    ahead: _Ahead, windows: Sequence[Window], rows: Sequence[Row], drafts: Sequence[Draft]
) -> list[Verified] | None:
    """None unless the step that ran ahead has read all of these windows. It may have read more, for rows that ended."""
    if len(rows) < len(windows) or any(len(window.tokens) > 1 for window in windows):
        return None
    places = [ahead.places.get((row, window.start), -1) for row, window in zip(rows, windows, strict=True)]
    if -1 in places:
        return None
    return [Verified(row, draft, range(at, at + 1)) for row, draft, at in zip(rows, drafts, places, strict=True)]


def _next_window(row: Row, run: range) -> Window:
    """Its token counts as a draft, since the answer may end before it."""
    return Window(row.index, len(row.ids), [placeholder(run.start)], 1, row.long, drafts=1)


def _drawn_on_device(draft: Draft) -> bool:
    return not draft.drawn_from or isinstance(draft.drawn_from[0], Line)
