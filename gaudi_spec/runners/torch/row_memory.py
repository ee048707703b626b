"""The rows of the torch runner's cache as blocks and states. Places are tensors, so a card compiles each copy once."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from gaudi_spec.runners.checkpoints import LIVE, Place
from gaudi_spec.runners.row_memory import BLOCK
from gaudi_spec.runners.torch.cache import SlotCache
from gaudi_spec.runners.torch.history import History, RecurrentHistory

_Part = tuple[Tensor, Tensor]  # a tensor of the cache, and the lines of it that are meant


class TorchRowMemory:
    def __init__(self, model: Any, cache: SlotCache, history: History, flush: Callable[[], None]) -> None:
        self._model, self._cache, self._flush = model, cache, flush
        self._history = history if isinstance(history, RecurrentHistory) else None
        self._states = cache.recurrence.states if cache.recurrence else []
        self.block_bytes = BLOCK * cache.slot_bytes
        self.state_bytes = sum(state.live.shape[1:].numel() * state.live.element_size() for state in self._states)

    def identity(self) -> object:
        tensors = self._model.state_dict().items()
        weights = [(name, one.dtype, zlib.crc32(_bytes(one).data)) for name, one in tensors if torch.is_tensor(one)]
        software = torch.__version__, transformers.__version__, torch.backends.cpu.get_cpu_capability()
        layout = self._model.device.type, self.block_bytes, self.state_bytes
        return weights, self._model.config.to_json_string(), type(self._model), software, layout

    def read_block(self, row: int, start: int) -> np.ndarray:
        return self._gather(self._block(row, start))

    def write_block(self, row: int, start: int, block: np.ndarray) -> None:
        self._scatter(block, self._block(row, start))

    def read_state(self, row: int, length: int) -> np.ndarray:
        return self._gather(self._state(self._history.holder(row, length)) if self._history else [])

    def resume(self, row: int, length: int, state: np.ndarray) -> None:
        if self._history:
            self._scatter(state, self._state(Place(LIVE, row)))
            self._history.resume(row, length, earliest=length)

    def _block(self, row: int, start: int) -> list[_Part]:
        cache, slots, lines = self._cache, self._cache.cursor.slot_count, {}
        buffers = [buffer for buffer in chain(*cache.buffers.values(), cache.features) if buffer.heads]
        for heads in sorted({buffer.heads for buffer in buffers}):
            lanes = row * heads + torch.arange(heads)[:, None]
            lines[heads] = (lanes * slots + start + torch.arange(BLOCK)).reshape(-1).to(self._model.device)
        return [(buffer.lines, lines[buffer.heads]) for buffer in buffers]

    def _state(self, place: Place) -> list[_Part]:
        assert self._history
        line = self._history.index(place)
        return [(state.live if place.copy == LIVE else state.saved, line) for state in self._states]

    @torch.no_grad()
    def _gather(self, parts: Sequence[_Part]) -> np.ndarray:
        """One read-back for each precision."""
        self._flush()
        groups = [
            _bytes(torch.cat([tensor.index_select(0, lines).reshape(-1) for tensor, lines in group]))
            for group in _by_precision(parts)
        ]
        return groups[0] if len(groups) == 1 else np.concatenate([np.empty(0, np.uint8), *groups])

    @torch.no_grad()
    def _scatter(self, data: np.ndarray, parts: Sequence[_Part]) -> None:
        self._flush()
        for group in _by_precision(parts):
            like, sizes = group[0][0], [len(lines) * tensor.shape[1:].numel() for tensor, lines in group]
            own, data = np.split(data, [sum(sizes) * like.element_size()])
            values = torch.frombuffer(own.data, dtype=like.dtype).to(like.device)
            for (tensor, lines), some in zip(group, values.split(sizes), strict=True):
                tensor.index_copy_(0, lines, some.reshape(len(lines), *tensor.shape[1:]))
        self._flush()


def _by_precision(parts: Sequence[_Part]) -> list[list[_Part]]:
    """The widest first, so that each is aligned."""
    kinds = sorted({tensor.dtype for tensor, _ in parts}, key=lambda kind: (-kind.itemsize, str(kind)))
    return [[part for part in parts if part[0].dtype == kind] for kind in kinds]


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()
