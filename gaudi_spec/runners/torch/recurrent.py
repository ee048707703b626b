"""Caches for layers that carry a state from token to token, and cannot take a token out of it again.

The state trails a row's furthest slot by `LAG` tokens. What those tokens would add to it is kept beside it, in order:
the pending records. Drafts are always among them, so a rollback only ignores the last few. The slots say all of this,
so a step takes no further input, and its shapes stay fixed.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gaudi_spec.runners.base import MAX_DRAFTS
from gaudi_spec.runners.checkpoints import CHECKPOINTS
from gaudi_spec.runners.torch.delta_rule import Records, fold, read_window

LAG = MAX_DRAFTS + 1  # a whole verified window, so that such a step can be repeated


class RowState:
    """One tensor for each row, and one for each of its checkpoints."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.live = self.saved = torch.zeros((0, *shape), dtype=dtype, device=device)
        self.row_bytes = (1 + CHECKPOINTS) * torch.Size(shape).numel() * dtype.itemsize

    def allocate(self, rows: int) -> None:
        shape = self.live.shape[1:]
        self.live, self.saved = self.live.new_zeros((rows, *shape)), self.live.new_zeros((rows * CHECKPOINTS, *shape))

    def read(self, rows: Tensor) -> Tensor:
        return self.live if len(rows) == len(self.live) else self.live.index_select(0, rows)

    def write(self, rows: Tensor, values: Tensor) -> None:
        if len(rows) == len(self.live):
            self.live.copy_(values)
        else:
            self.live.index_copy_(0, rows, values)


class Recurrence:
    """The states of all such layers in a model, and what the current step does to them.

    A lane's sequence is its pending records, up to where its window starts, and then the window.
    """

    rows: Tensor  # [batch]
    carried: Tensor  # [batch], false where a window starts at slot 0
    pending: Tensor  # [batch, 1], how many records lie before the window
    advance: Tensor  # [batch, 1], how many of the sequence's first tokens the state takes in
    visible: Tensor  # [batch, LAG], which records lie before the window
    folding: Tensor  # [batch, LAG + width], which of the records and the window's tokens the state takes in

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.states: list[RowState] = []
        self._folded = self.add((1,), torch.int32)  # the slot of the first pending record
        self._sources: dict[tuple[int, bool], Tensor] = {}

    @property
    def row_bytes(self) -> int:
        return sum(state.row_bytes for state in self.states)

    def add(self, shape: tuple[int, ...], dtype: torch.dtype) -> RowState:
        self.states.append(RowState(shape, dtype, self.device))
        return self.states[-1]

    def allocate(self, rows: int) -> None:
        for state in self.states:
            state.allocate(rows)

    def move(self, rows: Tensor, slots: Tensor, capacity: int) -> None:
        """Plan a step. A lane of padding alone keeps all its records, and adds none."""
        start, real = slots[:, :1], slots < capacity
        folded = self._folded.read(rows) * (start > 0)
        self.rows, self.carried, self._sources = rows, start[:, 0] > 0, {}
        self.pending = torch.where(real[:, :1], start - folded, LAG).clamp(0, LAG)
        self.advance = (self.pending + real.int().sum(1, keepdim=True) - LAG).clamp(min=0)
        records, tokens = self._count(LAG), self.pending + self._count(slots.shape[1])
        self.visible = records < self.pending
        self.folding = torch.cat([self.visible & (records < self.advance), tokens < self.advance], dim=1)
        self._folded.write(rows, (folded + self.advance).int())

    def still_pending(self, joined: Tensor, lead: int = 0) -> Tensor:
        """From [batch, lead + LAG + width, ...], the next step's records and the `lead` entries before them."""
        if (lead, False) not in self._sources:
            place = self.advance + self._count(lead + LAG)
            source = torch.where(place < lead + self.pending, place, place + LAG - self.pending)
            self._sources[lead, False] = self._flat(source.clamp(max=joined.shape[1] - 1), joined)
        return _take(joined, self._sources[lead, False])

    def before_window(self, stored: Tensor, lead: int) -> Tensor:
        """From [batch, lead + LAG, ...], the `lead` entries just before the window."""
        if (lead, True) not in self._sources:
            self._sources[lead, True] = self._flat(self.pending + self._count(lead), stored)
        return _take(stored, self._sources[lead, True])

    def _count(self, count: int) -> Tensor:
        return torch.arange(count, device=self.rows.device)

    def _flat(self, places: Tensor, within: Tensor) -> Tensor:
        return (self._count(len(within))[:, None] * within.shape[1] + places).reshape(-1)


def _take(entries: Tensor, places: Tensor) -> Tensor:
    return entries.flatten(0, 1).index_select(0, places).unflatten(0, (len(entries), -1))


class ConvolutionCache:
    """A causal depthwise convolution. Its records are its inputs, and its state is the few before them."""

    def __init__(self, recurrence: Recurrence, convolution: nn.Conv1d) -> None:
        self.recurrence, self.convolution = recurrence, convolution
        self.lead = convolution.kernel_size[0] - 1
        self.inputs = recurrence.add((self.lead + LAG, convolution.in_channels), convolution.weight.dtype)

    def convolve(self, window: Tensor) -> Tensor:
        """[batch, width, channels], in and out."""
        step, weight, bias = self.recurrence, self.convolution.weight.float(), self.convolution.bias
        stored = torch.where(step.carried[:, None, None], self.inputs.read(step.rows), 0)
        self.inputs.write(step.rows, step.still_pending(torch.cat([stored, window], dim=1), self.lead))
        inputs = torch.cat([step.before_window(stored, self.lead), window], dim=1).float()
        taps = [inputs[:, tap : tap + window.shape[1]] * weight[:, 0, tap] for tap in range(self.lead + 1)]
        return sum(taps[1:], taps[0] if bias is None else taps[0] + bias).to(window.dtype)


class DeltaCache:
    """The gated delta rule. Its state is a float32 matrix for each head."""

    def __init__(self, recurrence: Recurrence, heads: int, key_size: int, value_size: int) -> None:
        self.recurrence, self.key_size = recurrence, key_size
        self.matrices = recurrence.add((heads, key_size, value_size), torch.float32)
        self.records = recurrence.add((LAG, heads, key_size + value_size + 1), torch.float32)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor) -> Tensor:
        """All are float32 [batch, width, heads, size], and the last two have a size of 1."""
        step = self.recurrence
        state, carried = self.matrices.read(step.rows), step.carried.float()[:, None, None, None]
        pending = self._only(self.records.read(step.rows), step.visible)
        window = (part.transpose(1, 2) for part in (queries, keys, values, log_decays, betas))
        outputs, records = read_window(state, carried, pending, *window)
        joined = torch.cat(records, dim=-1).transpose(1, 2)
        self.matrices.write(step.rows, fold(state, carried, self._only(joined, step.folding)))
        self.records.write(step.rows, step.still_pending(joined))
        return outputs.transpose(1, 2)

    def _only(self, records: Tensor, chosen: Tensor) -> Records:
        """A record of zeros neither decays the state nor adds to it."""
        records = torch.where(chosen[:, :, None, None], records, 0).transpose(1, 2)
        return Records(records[..., : self.key_size], records[..., self.key_size : -1], records[..., -1:])
