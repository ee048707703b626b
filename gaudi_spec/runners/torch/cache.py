"""A KV cache that is written at given slots.

transformers' `StaticCache` will not do: it keeps one length for all rows, and in 5.27 it ignores `cache_position`,
so it is silently wrong after a rollback.
"""

from __future__ import annotations

import mmap
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from gaudi_spec.host.memory import avoid_huge_pages
from gaudi_spec.runners.torch.pages import Pages
from gaudi_spec.runners.torch.recurrent import Recurrence

_LEAST_MAPPED = 1 << 20  # bytes


class Cursor:
    """Where the current step writes and what it reads. All layers share one."""

    rows: Tensor  # [batch]
    slots: Tensor  # [batch, width]
    span: int
    pages: Pages | None = None  # what it reads, if not each of its rows up to `span`

    def __init__(self, row_count: int, slot_count: int) -> None:
        self.row_count, self.slot_count = row_count, slot_count
        self._indices: dict[int, Tensor] = {}

    def move(self, rows: Tensor, slots: Tensor, span: int, pages: Pages | None = None) -> None:
        self.rows, self.slots, self.span, self.pages, self._indices = rows, slots, span, pages, {}

    def indices(self, heads: int) -> Tensor:
        """The lines of a flat buffer that the step writes: [batch * heads * width]."""
        if heads not in self._indices:
            lanes = self.rows[:, None] * heads + torch.arange(heads, device=self.rows.device)  # [batch, heads]
            self._indices[heads] = (lanes[:, :, None] * self.slot_count + self.slots[:, None, :]).reshape(-1)
        return self._indices[heads]


class SlotBuffer:
    """One layer's keys or values.

    It learns its heads and precision from the first states written, so it is right for a shard of a model and for
    FP8. It is stored flat, so that rows at different slots take one `index_copy_`, which an HPU has for FP8 too.
    """

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.lines = torch.empty(0)  # [rows * heads * slots, head size]
        self.heads = 0

    @property
    def slot_bytes(self) -> int:
        return self.heads * self.lines.shape[-1] * self.lines.element_size()

    def allocate(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self._zero(self.lines)

    def write(self, states: Tensor) -> Tensor:
        """Store [batch, heads, width, head size], and return the step's rows: [batch, heads, span, head size]."""
        self.store(states)
        if self.cursor.pages:
            return self.cursor.pages.gather(self.read(None, self.cursor.slot_count))
        return self.read(None if len(states) == self.cursor.row_count else self.cursor.rows, self.cursor.span)

    def store(self, states: Tensor) -> None:
        if not self.heads:
            self.learn(states.shape[1], states)
        self.lines.index_copy_(0, self.cursor.indices(self.heads), states.reshape(-1, states.shape[-1]))

    def read(self, rows: Tensor | None, span: int) -> Tensor:
        """None stands for all rows, which need no copy."""
        stored = self.lines.view(self.cursor.row_count, self.heads, self.cursor.slot_count, self.lines.shape[-1])
        if span < self.cursor.slot_count:
            stored = stored[:, :, :span]
        return stored if rows is None else stored.index_select(0, rows)

    def learn(self, heads: int, like: Tensor) -> None:
        self.heads = heads
        self._zero(like)

    def copy_row(self, source: Tensor, row: Tensor, length: int) -> None:
        lanes = torch.arange(self.heads, device=row.device)[:, None] * self.cursor.slot_count
        first = (lanes + torch.arange(length, device=row.device)).reshape(-1)  # the lines of row 0
        stride = self.heads * self.cursor.slot_count
        self.lines.index_copy_(0, first + row * stride, self.lines.index_select(0, first + source * stride))

    def _zero(self, like: Tensor) -> None:
        # Zeros, since a masked slot still takes part in a product, and 0 * NaN is NaN.
        count = self.cursor.row_count * self.heads * self.cursor.slot_count
        nbytes = count * like.shape[-1] * like.element_size()
        if like.device.type == "cpu" and nbytes >= _LEAST_MAPPED:  # it then takes no memory until it is written
            avoid_huge_pages(memory := mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE))
            self.lines = torch.frombuffer(memory, dtype=like.dtype).view(count, like.shape[-1])
        else:
            self.lines = torch.zeros((count, like.shape[-1]), dtype=like.dtype, device=like.device)


class SlotCache(Cache):
    """What a transformers model sees. Masks and positions come from outside, so it reports no length."""

    is_compileable = True

    def __init__(self, recurrence: Recurrence | None) -> None:  # the parent's arguments differ between releases
        self.recurrence = recurrence
        self.layers: list[Any] = []
        self.cursor = Cursor(1, 1)
        self.buffers: dict[int, tuple[SlotBuffer, SlotBuffer]] = {}
        self.features: list[SlotBuffer] = []  # one for each trained drafter

    @property
    def slot_bytes(self) -> int:
        return sum(buffer.slot_bytes for buffer in self._all_buffers())

    def nbytes(self, rows: int, slots: int) -> int:
        return rows * (slots * self.slot_bytes + (self.recurrence.row_bytes if self.recurrence else 0))

    def allocate(self, rows: int, slots: int) -> None:
        for size in ((0, 0), (rows, slots)):  # let go of all the old memory before taking new
            self.cursor = Cursor(*size)
            for buffer in self._all_buffers():
                buffer.allocate(self.cursor)
            if self.recurrence:
                self.recurrence.allocate(size[0])

    def copy_row(self, source: Tensor, row: Tensor, length: int) -> None:
        """The rows are tensors, [1], so that one graph serves any two."""
        for buffer in self._all_buffers():
            buffer.copy_row(source, row, length)

    def move(self, rows: Tensor, sources: Tensor, slots: Tensor) -> None:
        """All are [moves]. Each source is read before any slot is written."""
        lines: dict[int, tuple[Tensor, Tensor]] = {}
        for buffer in self._all_buffers():
            if (heads := buffer.heads) not in lines:
                lanes = (rows * heads + torch.arange(heads, device=rows.device)[:, None]) * self.cursor.slot_count
                lines[heads] = (lanes + sources).reshape(-1), (lanes + slots).reshape(-1)
            buffer.lines.index_copy_(0, lines[heads][1], buffer.lines.index_select(0, lines[heads][0]))

    def layer(self, index: int) -> tuple[SlotBuffer, SlotBuffer]:
        if index not in self.buffers:
            self.buffers[index] = (SlotBuffer(self.cursor), SlotBuffer(self.cursor))
        return self.buffers[index]

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        keys, values = self.layer(layer_idx)
        return keys.write(key_states), values.write(value_states)

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 0

    def get_max_cache_shape(self, *_: Any) -> int:
        return self.cursor.span

    def __len__(self) -> int:
        return max(len(self.buffers), 1)  # models test a cache's truth to see whether there is one

    def _all_buffers(self) -> list[SlotBuffer]:
        return [buffer for pair in self.buffers.values() for buffer in pair] + self.features
