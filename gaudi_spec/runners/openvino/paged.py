"""The export rewritten for paged attention, whose cache is an input that it writes in place.

Each call says where every row's tokens go. So rolling back is free, and rows of any lengths share one call.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.runners.base import Runner, Traits, Window
from gaudi_spec.runners.openvino.devices import OpenVinoDevice
from gaudi_spec.runners.openvino.graph import Graph

_CACHES = ("key_cache.", "value_cache.")
_FED = {"input_ids", "position_ids", "max_context_len", "past_lens", "subsequence_begins"}
_FED |= {"block_indices", "block_indices_begins", "wanted"}
_AFTER_THE_HEAD = {"Add", "Convert", "Divide", "Multiply", "Tanh"}  # a bias, a scale or a cap on the logits


class PagedRunner(Runner):
    name = "openvino"

    def __init__(self, graph: Graph, placement: OpenVinoDevice, max_context: int) -> None:
        self.description = f"{graph.precision}, {placement}, paged cache"
        self.vocab_size, self.weight_bytes, self.max_context = graph.vocab_size, graph.weight_bytes, max_context
        compiled = placement.compile(_rewrite(graph.model))
        self._request = compiled.create_infer_request()
        self._context = None if placement.device == "CPU" else compiled.get_context()
        self._caches = [port for port in compiled.inputs if port.any_name.startswith(_CACHES)]
        self._block = compiled.input("value_cache.0").partial_shape[2].get_length()  # [blocks, heads, slots, size]
        self._widths: set[int] = set()
        self.traits = Traits(256, ragged=True, copies_prefix=self._context is None)

    def cache_bytes(self, rows: int, capacity: int) -> int:
        shapes = ((port, _shape(port, rows * self._blocks(capacity))) for port in self._caches)
        return sum(port.element_type.size * int(np.prod(shape)) for port, shape in shapes)

    def close(self) -> None:
        self._request, self._context, self._caches = None, None, []

    def _allocate(self, rows: int, capacity: int) -> None:
        for port in self._caches:
            shape = ov.Shape(_shape(port, rows * self._blocks(capacity)))
            if self._context:
                tensor = self._context.create_tensor(port.element_type, shape, {})
            else:
                tensor = ov.Tensor(port.element_type, shape)
                tensor.data.fill(0)  # a whole block is multiplied, and a stray NaN would survive the mask
            self._request.set_tensor(port.any_name, tensor)

    def _step(self, windows: Sequence[Window]) -> torch.Tensor:
        slots = [range(window.start, window.start + len(window.tokens)) for window in windows]
        bounds = [0, *accumulate(map(len, slots))]
        firsts = [window.row * self._blocks(self.capacity) for window in windows]  # a row owns consecutive blocks
        blocks = [range(first, first + self._blocks(own.stop)) for first, own in zip(firsts, slots, strict=True)]
        wanted = [i for window, end in zip(windows, bounds[1:], strict=True) for i in range(end - window.wanted, end)]
        inputs = {
            "input_ids": np.array([token for window in windows for token in window.tokens], np.int64),
            "position_ids": np.array([slot for own in slots for slot in own], np.int64),
            "wanted": np.array(wanted or [0], np.int64),  # not every device takes an empty tensor
            "max_context_len": np.array(max(own.stop for own in slots), np.int32),
            "past_lens": np.array([own.start for own in slots], np.int32),
            "subsequence_begins": np.array(bounds, np.int32),
            "block_indices": np.array([block for own in blocks for block in own], np.int32),
            "block_indices_begins": np.array([0, *accumulate(map(len, blocks))], np.int32),
        }
        self._widths.add(bounds[-1])  # kernels are generated on a width's first use
        self.compilations = len(self._widths)
        logits = self._request.infer(inputs, share_outputs=True)[0]  # [wanted, 1, vocab_size]
        return torch.from_numpy(logits[: len(wanted), 0].astype(np.float32))

    def _copy_prefix(self, source: int, row: int, length: int) -> None:
        if source != row:
            start, to, count = (
                source * self._blocks(self.capacity),
                row * self._blocks(self.capacity),
                self._blocks(length),
            )
            for port in self._caches:
                blocks = self._request.get_tensor(port.any_name).data
                blocks[to : to + count] = blocks[start : start + count]

    def _blocks(self, slots: int) -> int:
        return -(-slots // self._block)


def _shape(port: Any, blocks: int) -> list[int]:
    return [blocks, *(size.get_length() for size in list(port.partial_shape)[1:])]


def _rewrite(exported: Any) -> Any:
    # A private module. Imported here, a change in it leaves the stateful runner to take over.
    from openvino._offline_transformations import paged_attention_transformation

    model = exported.clone()  # the weights are shared
    paged_attention_transformation(model)
    _score_only_wanted(model)
    inputs = {port.any_name for port in model.inputs if not port.any_name.startswith(_CACHES)}
    if inputs != _FED or any(node.get_type_name() == "ReadValue" for node in model.get_ops()):
        raise UnsupportedError("Part of its attention has no paged form.")
    return model


def _score_only_wanted(model: Any) -> None:
    """Add an input that picks positions, ahead of the output layer if that can be found."""
    result = head = model.get_results()[0]
    while (head := head.input_value(0).get_node()).get_type_name() in _AFTER_THE_HEAD:
        pass
    port = (head if head.get_type_name() == "MatMul" else result).input(0)  # [tokens, 1, features]
    wanted = ops.parameter([-1], ov.Type.i64, name="wanted")
    wanted.output(0).get_tensor().set_names({"wanted"})
    port.replace_source_output(ops.gather(port.get_source_output(), wanted, 0).output(0))
    model.add_parameters([wanted])
    model.validate_nodes_and_infer_types()
