"""A step whose inputs are on a tape: how the host packs them, and the module that unpacks them on the device."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from gaudi_spec.runners import tape as tapes
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.torch.masks import Trees
from gaudi_spec.runners.torch.shapes import Shape
from gaudi_spec.runners.torch.step import SlotStep


def pack(windows: Sequence[Window], shape: Shape, notes: Sequence[int] = (), idle: int = 0) -> np.ndarray:
    """Each window takes a lane, in the order of the rows. The other lanes are padding, in rows that have no window.

    A lane has one number for the step's own use: its window's note, or `idle`. By default that is `Window.long`.
    """
    batch, width = shape.batch, shape.width
    rows = [window.row for window in windows]
    if len(rows) < batch:
        rows += sorted(set(range(batch)).difference(rows))[: batch - len(rows)]
    rows.sort()
    lanes = dict(zip(rows, range(batch), strict=True))
    starts, lengths, noted, tokens = [0] * batch, [0] * batch, [idle] * batch, [0] * (batch * width)
    picks: list[int] = []
    for at, (row, start, ids, wanted, long, _, _, _) in enumerate(windows):
        lane, length = lanes[row], len(ids)
        starts[lane], lengths[lane], noted[lane] = start, length, notes[at] if notes else long
        end = lane * width + length
        tokens[end - length : end] = ids
        picks += (end - 1,) if wanted == 1 else range(end - wanted, end)
    picks += (picks[-1:] or [0]) * (shape.picks - len(picks))  # padding repeats the last
    numbers = [*rows, *starts, *lengths, *noted, *picks, *tokens]
    if shape.tree:
        kept, parents = [0] * batch, [0] * (batch * shape.tree)
        for window in windows:
            first = (lane := lanes[window.row]) * shape.tree
            kept[lane] = window.end - len(window.parents)
            parents[first : first + len(window.parents)] = [parent + 1 for parent in window.parents]
        numbers += parents + kept
    return np.frombuffer(struct.pack(f"{len(numbers)}i", *numbers), np.int32)


class TapedStep(nn.Module):
    """What a device captures or compiles."""

    def __init__(self, step: SlotStep) -> None:
        super().__init__()
        self.step = step
        # DeepSpeed leaves its process group on the layers that it has split.
        self._ranks = next(filter(None, (getattr(module, "mp_group", None) for module in step.modules())), None)
        self._leads = self._ranks is None or torch.distributed.get_rank() == 0

    def forward(self, shape: Shape, tape: Tensor, drafted: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """The logits. On a card they go to `out`, which all shapes share, and the rest of the tape is returned.

        There, placeholders stand for cells of this tape's record, or of `drafted`'s if that is blank.
        """
        batch, width, picks, span, paged, tree = shape
        sizes = [batch] * 4 + [picks, batch * (width + tree), batch * bool(tree)]
        inputs = tapes.read(tape, count := sum(sizes))
        if drafted is not None:
            record, first = tapes.merged_record(tape, drafted), sum(sizes[:5])
            inputs = torch.cat([inputs[:first], self._leaders(tapes.resolve(inputs[first:], record))])
        rows, starts, lengths, notes, wanted, nodes, kept = inputs.long().split(sizes)
        tokens, step = nodes[: batch * width], partial(self.step, paged=True) if paged else self.step
        if tree:
            step = partial(step, trees=Trees(kept, nodes[batch * width :].view(batch, tree)))
        columns = torch.arange(width, device=tape.device)
        padding = self.step.cache.cursor.slot_count - width  # the row's last slots, which are spare
        slots = torch.where(columns < lengths[:, None], starts[:, None], padding) + columns
        logits = step(tokens, slots, rows, wanted, notes, span)
        if out is None:
            return logits
        out.copy_(logits)
        return tapes.advance(tape, count, record)

    def copy_slots(self, length: int, rows: Tensor) -> Tensor:
        """From the first of the two rows to the second."""
        self.step.cache.copy_row(rows[:1], rows[1:], length)
        return rows + 0  # a graph needs a result

    def move_slots(self, moves: Tensor) -> Tensor:
        """moves: [3, count], the rows, the sources and their new slots."""
        self.step.cache.move(*moves)
        return moves + 0

    def _leaders(self, tokens: Tensor) -> Tensor:
        """Only rank 0 drafts and chooses. A sum is the one collective that sharded models already need in a graph."""
        if self._ranks is not None:
            tokens = tokens * float(self._leads)
            torch.distributed.all_reduce(tokens, group=self._ranks)
        return tokens
