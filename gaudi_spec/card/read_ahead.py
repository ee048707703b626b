"""The assistant's first step of the next round, which keeps the card busy while the host commits and plans.

The card finds the accepted path by itself, and the assistant reads it with logits at every depth. Once the host knows
the path's length, it names the line that the next tree grows from. What stands after that counts as rejected drafts.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from gaudi_spec.card import tree_graphs
from gaudi_spec.card.tree_graphs import POSITIONS, Form
from gaudi_spec.decoding.draft import ROOT, Draft
from gaudi_spec.decoding.row import Row
from gaudi_spec.runners.base import Runner, Window, ahead_for
from gaudi_spec.runners.tape import placeholder


def path_inputs(lanes: Sequence[tuple[Draft, range]], positions: int, width: int) -> np.ndarray:
    """Those of `follow`, from each lane's draft and its run among the logits. A lane's path has `width` cells."""
    places, tokens, parents, depths, roots, firsts = ([] for _ in range(6))  # type: ignore[var-annotated]
    for lane, (draft, run) in enumerate(lanes):
        places += run
        tokens += 0, *draft.tokens
        parents += ROOT, *draft.parents
        depths += 0, *draft.depths
        roots += [run.start] * len(run)
        firsts += [lane * width] * len(run)
    inputs = np.zeros((6, POSITIONS), np.float32)
    inputs[1], inputs[2] = ROOT, width
    inputs[:, places] = tokens, parents, depths, [0] * len(places), roots, firsts
    inputs[1] += 1
    inputs[5, inputs[2] >= width] = POSITIONS  # padding, and the host's nodes that are too deep, have no cell
    inputs[:3] -= positions * (inputs[:3] < 0)  # the choices have gone to the front of the record
    return inputs


class ReadAhead:
    """First its `inputs` go on the target's tape, then `launch` follows the choices, then each row's `commit`."""

    def __init__(
        self,
        runner: Runner,
        form: Form,
        starts: Mapping[Row, int],
        drafts: Mapping[Row, tuple[Draft, range]],
        count: int,
    ) -> None:
        """`starts` are the slots after the roots. The target's pass has `count` positions."""
        self._runner, self.form, self._width = runner, form, ahead_for(form.lanes)
        self._firsts = {row: (lane * self._width, start) for lane, (row, start) in enumerate(starts.items())}
        self._lines: dict[tuple[Row, int], int] = {}  # by the row and the end of its new root
        windows = []
        for lane, (row, start) in enumerate(starts.items()):
            tokens = list(range(placeholder(lane * self._width), placeholder((lane + 1) * self._width), -1))
            windows.append(Window(row.index, start, tokens, self._width, drafts=self._width))
        (self._step,) = runner.plan(windows)
        self.inputs = [path_inputs([drafts[row] for row in starts], count, self._width), self._step.inputs]
        self.sound = True  # unless the host has chosen other tokens than the card

    def launch(self, tape: Tensor) -> None:
        assert self._runner.queue
        tape = self._runner.queue.run(tree_graphs.follow, tape, self._runner.vocab_size)
        self.logits = self._runner.launch(self._step, tape, None)[0]

    def commit(self, row: Row, tokens: Sequence[int]) -> Sequence[int]:
        """Those of a row's new tokens that the assistant's cache holds, but for the last, which is the next root."""
        if not self.sound:
            return ()
        if len(tokens) <= self._width:
            line, start = self._firsts[row]
            self._lines[row, start + len(tokens)] = line + len(tokens) - 1
        return tokens[:-1][: self._width]

    def lines(self, rows: Sequence[Row], roots: Sequence[Window]) -> list[int] | None:
        """Where the `logits` of these windows are, if it has read them all."""
        lines = [self._lines.get((row, root.end), -1) for row, root in zip(rows, roots, strict=True)]
        return None if -1 in lines or any(len(root.tokens) > 1 for root in roots) else lines
