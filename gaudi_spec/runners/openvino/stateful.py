"""The export as it is, for models and devices without paged attention.

Its cache only grows, so each row has a request of its own, and rolling back copies the slots that stay.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
import torch

from gaudi_spec.runners.base import MAX_DRAFTS, Runner, Traits, Window
from gaudi_spec.runners.openvino.devices import OpenVinoDevice
from gaudi_spec.runners.openvino.graph import Graph


class StatefulRunner(Runner):
    name = "openvino"
    traits = Traits(128)

    def __init__(self, graph: Graph, placement: OpenVinoDevice, max_context: int) -> None:
        self.description = f"{graph.precision}, {placement}, a cache for each row"
        self.vocab_size, self.weight_bytes, self.max_context = graph.vocab_size, graph.weight_bytes, max_context
        self._inputs, self._slot_elements = graph.inputs, graph.slot_elements
        self._compiled = self._compile(graph, placement)
        self._requests: list[Any] = []
        self._lengths: list[int] = []

    def cache_bytes(self, rows: int, capacity: int) -> int:
        return 4 * self._slot_elements * rows * capacity

    def close(self) -> None:
        self._compiled, self._requests = None, []

    def _compile(self, graph: Graph, placement: OpenVinoDevice) -> Any:
        return placement.compile(graph.model)

    def _allocate(self, rows: int, capacity: int) -> None:
        self._requests = [self._compiled.create_infer_request() for _ in range(rows)]
        self._lengths = [0] * rows

    def _step(self, windows: Sequence[Window]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([self._read(window) for window in windows], dtype=np.float32))

    def _copy_prefix(self, source: int, row: int, length: int) -> None:
        if source != row:
            _copy_states(self._requests[source], self._requests[row], length)
            self._lengths[row] = length

    def _read(self, window: Window) -> np.ndarray:
        request, start, end = self._requests[window.row], window.start, window.start + len(window.tokens)
        if start > self._lengths[window.row]:
            raise ValueError(f"row {window.row} has not been read up to slot {start}")
        if start < self._lengths[window.row]:
            self._roll_back(request, start)
        inputs = {
            "input_ids": np.array([window.tokens], np.int64),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end, dtype=np.int64)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        self._lengths[window.row] = end
        logits = request.infer({name: inputs[name] for name in self._inputs}, share_outputs=True)[0][0]
        return logits[len(logits) - window.wanted :]

    def _roll_back(self, request: Any, length: int) -> None:
        if not length:
            request.reset_state()
        else:
            _copy_states(request, request, length)


class NpuRunner(StatefulRunner):
    """The NPU's plug-in compiles fixed shapes around a cache of its own, which it cuts at a call's first position."""

    traits = Traits(MAX_DRAFTS + 1, copies_prefix=False)
    _PREFILL = 64  # the width of the plug-in's graph for slot 0, which reads only our first chunk

    def _compile(self, graph: Graph, placement: OpenVinoDevice) -> Any:
        self._inputs = graph.inputs - {"beam_idx"}
        return placement.compile(
            graph.model,
            NPU_USE_NPUW="YES",
            NPUW_LLM="YES",
            NPUW_LLM_BATCH_DIM=0,
            NPUW_LLM_SEQ_LEN_DIM=2,
            NPUW_LLM_MAX_PROMPT_LEN=self._PREFILL,
            NPUW_LLM_MIN_RESPONSE_LEN=self.max_context,
            NPUW_LLM_MAX_GENERATION_TOKEN_LEN=self.traits.chunk,
        )

    def _roll_back(self, request: Any, length: int) -> None:
        pass


def _copy_states(source: Any, request: Any, length: int) -> None:
    wholes = {state.name: state for state in source.query_state()}
    for state in request.query_state():
        whole = wholes[state.name].state  # [1, heads, slots, head size]
        kept = ov.Tensor(whole.element_type, [1, whole.shape[1], length, whole.shape[3]])
        kept.data[...] = whole.data[:, :, :length]
        state.state = kept
