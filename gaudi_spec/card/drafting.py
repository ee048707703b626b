"""An assistant's drafts that feed themselves on the device, and stay there for the target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from gaudi_spec.card import graphs
from gaudi_spec.card.graphs import Mode
from gaudi_spec.card.positions import Position, mode_for, set_keys, settings_fields, upload_penalties
from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.row import Row
from gaudi_spec.runners.base import Pass, Runner, Window, power_of_two
from gaudi_spec.runners.queue import Queue
from gaudi_spec.runners.tape import placeholder


@dataclass(frozen=True)
class Line:
    """A draft's distribution, as a line of a table that stays on the device."""

    table: Tensor  # [MAX_DRAFTS * rows, V]
    index: int

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.table.cpu().numpy()[self.index]


class UnreadRecord:
    """A chain's record. It comes to the host with the target's tokens, unless it is needed sooner."""

    def __init__(self, queue: Queue, result: Tensor, tape: Tensor, lanes: int) -> None:
        self.tape = tape
        self.cells: list[float] | None = None
        self._queue, self._result, self._lanes = queue, result, lanes

    def read(self, tokens: Sequence[int]) -> tuple[list[int], list[float]]:
        if self.cells is None:
            self.cells = self._queue.fetch(self._result)().tolist()
        cells, lanes = self.cells, self._lanes
        confidences = [cells[lanes - 1 - token] for token in tokens if token < 0]
        return [int(cells[-1 - token]) if token < 0 else token for token in tokens], confidences


class DeviceChain:
    """Steps are only noted until the drafts are asked for. Then all their inputs go up together."""

    def __init__(
        self, runner: Runner, queue: Queue, rows: Sequence[Row], vocab_size: int | None, drawn_from: Tensor | None
    ) -> None:
        self._runner, self._queue, self._rows, self._drawn_from = runner, queue, rows, drawn_from
        self._size = min(vocab_size or runner.vocab_size, runner.vocab_size)
        self._same_ids = vocab_size is not None
        self._mode = mode_for(rows, exact=False) if self._same_ids else Mode.GREEDY
        self._penalized = self._same_ids and any(row.penalties.active for row in rows)
        self._constrained = self._penalized and any(row.penalties.constraint for row in rows)
        self._penalties: tuple[Tensor, Tensor] | None = None
        self._noted: list[Pass] = []
        padded = next((size for size in queue.sizes if size >= len(rows)), len(rows))  # as the runner pads its logits
        self._lanes = power_of_two(min(padded, queue.rows))
        self._depth = 0  # the steps that have been launched
        self._record: UnreadRecord | None = None

    def extend(self, windows: Sequence[Window]) -> None:
        if self._constrained and self._noted:  # the next mask cannot do without the drafts so far
            self._launch()
        (step,) = self._runner.plan(windows)
        self._noted.append(step)

    def latest(self) -> list[int]:
        return list(range(placeholder(0), placeholder(len(self._rows)), -1))

    def drafts(self) -> list[Draft]:
        if self._noted:
            self._launch()
        return self._settled(self._launched())

    def blocks(self, step: Pass, stride: int, lengths: Sequence[int]) -> list[Draft]:
        """In place of all other calls: drafts up to these lengths, from one pass with `stride` positions a row."""
        queue, rows, table, count = self._queue, self._rows, self._drawn_from, step.positions
        runs = [range(lane * stride, lane * stride + min(length, stride)) for lane, length in enumerate(lengths)]
        parts = [step.inputs]
        if self._mode is not Mode.GREEDY:
            parts.append(fields := settings_fields(count, rows, runs, table is not None))
            keys = [key for row, run in zip(rows, runs, strict=True) for key in row.draft_keys(len(run))]
            set_keys(fields, [at for run in runs for at in run], keys)
            if table is not None:
                fields[:, graphs.FIELDS] = range(count)
        scores, tape = self._runner.launch(step, queue.upload(parts), None)
        if self._penalized:  # a grammar's mask is known only for the first draft
            pairs = zip(rows, runs, strict=True)
            positions = [
                Position(at, row, ()) for row, run in pairs for at in run[: 1 if row.penalties.constraint else None]
            ]
            scores = queue.run(graphs.penalize, scores, *upload_penalties(queue, scores, positions))
        record = UnreadRecord(
            queue, *queue.run(graphs.draft, scores, tape, self._mode, table, count, self._size), count
        )
        drafts = [Draft(list(map(placeholder, run)), [0.0] * len(run), unread=record) for run in runs]
        for row, run, draft in zip(rows, runs, drafts, strict=True):
            if table is not None and row.uses_rejection:
                draft.drawn_from = [Line(table, at) for at in run]
        return self._settled(drafts)

    def _settled(self, drafts: list[Draft]) -> list[Draft]:
        for row, draft in zip(self._rows, drafts, strict=True):
            if not self._same_ids or row.penalties.constraint:  # the host must translate it, or hold it to the grammar
                draft.settle()
        return drafts

    def _launch(self) -> None:
        queue, noted, self._noted = self._queue, self._noted, []
        drafted = self._record.tape if self._record else None
        before = self._launched() if self._constrained else [Draft()] * len(self._rows)
        for draft in before if self._constrained else ():
            draft.settle()
        tape = queue.upload(self._inputs(noted))
        for step in noted:
            scores, tape = self._runner.launch(step, tape, drafted)
            if self._penalized:  # for all but a grammar, the committed text is enough to guess by
                if self._constrained or not self._penalties:
                    positions = [Position(at, row, before[at].tokens) for at, row in enumerate(self._rows)]
                    self._penalties = upload_penalties(queue, scores, positions)
                scores = queue.run(graphs.penalize, scores, *self._penalties)
            result, tape = queue.run(graphs.draft, scores, tape, self._mode, self._drawn_from, self._lanes, self._size)
            drafted = None
        self._depth += len(noted)
        self._record = UnreadRecord(queue, result, tape, self._lanes)

    def _inputs(self, steps: Sequence[Pass]) -> list[np.ndarray]:
        """Those of each step, and of the choice after it."""
        if self._mode is Mode.GREEDY:
            return [step.inputs for step in steps]
        rows, count, rejection = self._rows, self._lanes, self._drawn_from is not None
        first, end = self._depth, self._depth + len(steps)
        runs = [range(lane, len(steps) * count, count) for lane in range(len(rows))]
        fields = settings_fields(len(steps) * count, rows, runs, rejection)
        keys = [key for row in rows for key in row.draft_keys(end)[first:]]
        set_keys(fields, [at for run in runs for at in run], keys)
        if rejection:
            fields[:, graphs.FIELDS] = range(first * count, end * count)
        return [part for at, step in enumerate(steps) for part in (step.inputs, fields[at * count : (at + 1) * count])]

    def _launched(self) -> list[Draft]:
        """Each step has put its tokens and its confidences before those of the earlier ones."""
        depth, count, table = self._depth, self._lanes, self._drawn_from
        tokens = [placeholder(2 * count * age) for age in reversed(range(depth))]
        drafts = [
            Draft([token - lane for token in tokens], [0.0] * depth, unread=self._record)
            for lane in range(len(self._rows))
        ]
        for lane, row in enumerate(self._rows):
            if table is not None and row.uses_rejection:
                drafts[lane].drawn_from = [Line(table, step * count + lane) for step in range(depth)]
        return drafts
