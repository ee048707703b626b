"""HPU graphs, which replay their recorded operations without Python, and what `hpu_backend` makes of a traced one."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from habana_frameworks import meter
from habana_frameworks.card import DeviceError, is_checked, on_card, place, run, tensors_in
from habana_frameworks.clock import clock

_DYNAMIC = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "is_nonzero"}


class HPUGraph:
    """The two flags of a capture, as the bridge's HPUGraph.cpp keeps them."""

    _open = False

    def capture_begin(self, dry_run=False):
        if meter.state.open_capture:
            raise DeviceError("a capture is under way already")
        self._open, meter.state.open_capture, meter.state.dry_run = True, True, dry_run

    def capture_end(self):
        self._open = meter.state.open_capture = meter.state.dry_run = False

    def reset(self):
        if self._open:
            self._open = meter.state.open_capture = False

    __del__ = reset


class Recording(TorchDispatchMode):
    """The aten operations of one call, and the recipes that they make."""

    def __init__(self):
        super().__init__()
        self.steps, self.recipes = [], []

    def record(self, function, *args, **kwargs):
        meter.flush()
        meter.capturing.append(self.recipes)
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            meter.flush()
            meter.capturing.pop()

    def launch(self):
        meter.flush()
        for recipe in self.recipes:
            meter.launch(recipe)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = tensors_in(args)
            by_mask = name.startswith("index") and any(item.dtype == torch.bool for item in tensors_in(args[1:2]))
            if (name in _DYNAMIC or by_mask) and on_card(args[0]):
                raise DeviceError(f"{name} falls back to the CPU, which is an error during capture")
            result = run(name, function, args, kwargs)
            sources = {tensor.untyped_storage().data_ptr() for tensor in inputs}
            fresh = [tensor for tensor in tensors_in(result) if tensor.untyped_storage().data_ptr() not in sources]
            if any(map(on_card, inputs)):
                place(fresh)
            if fresh or function._schema.is_mutable:
                meter.note(name, inputs, tensors_in(result))
        if fresh or function._schema.is_mutable:
            with torch._C.DisableTorchFunction():
                checked = is_checked(name, tensors_in(result))
            self.steps.append((name, partial(_run, name, function) if checked else function._op, args, kwargs, fresh))
        return result


class Graph(Recording):
    """Replay runs the operations again, and writes each result where the first one was.

    New inputs are copied into the first call's tensors, in a recipe of its own. With `bind` they take their place.
    """

    def __init__(self, function, inputs, bind):
        super().__init__()
        self.bind, given = bind, tensors_in(inputs)
        with torch._C.DisableTorchFunction():
            if bind:
                inputs = tree_map_only(torch.Tensor, lambda one: place(one.clone()) if on_card(one) else one, inputs)
            self.inputs = tensors_in(inputs)
        self.outputs = self.record(function, *inputs[0], **inputs[1])
        with torch._C.DisableTorchFunction():
            changed = {
                _address(args[0]) for name, _, args, *_ in self.steps if name.endswith("_") and torch.is_tensor(args[0])
            }
            self._written = [at for at, tensor in enumerate(self.inputs) if bind and _address(tensor) in changed]
            self._write_back(given)
        meter.counts["graphs"] += 1
        self.launch()

    def replay(self, inputs):
        given = tensors_in(inputs)
        with torch._C.DisableTorchFunction(), torch.no_grad():
            if self.bind and {*map(_address, given)} & {*map(_address, tensors_in(self.outputs))}:
                raise DeviceError("a graph's own output is bound as its input, and would be overwritten as it is read")
            for first, new in zip(self.inputs, given, strict=True):
                first.copy_(new)
                if not self.bind and first is not new:
                    meter.note("copy_", [new], [first])
            for _, function, args, kwargs, fresh in self.steps:
                for first, new in zip(fresh, tensors_in(function(*args, **kwargs)), strict=False):
                    first.copy_(new)
            self._write_back(given)
        meter.counts["replays"] += 1
        self.launch()
        return self.outputs

    def _write_back(self, given):
        for at in self._written:
            given[at].copy_(self.inputs[at])


def compiled(traced, _):
    """A backend for dynamo: the traced graph runs as it is, and its first run shows what it costs."""
    meter.counts["graphs"] += 1
    recording = Recording()

    def call(*inputs):
        with clock:
            outputs = traced(*inputs) if recording.recipes else recording.record(traced, *inputs)
            recording.steps.clear()
            recording.launch()
            return outputs

    return call


def graph_key(value):
    """Tensors count by shape and view, not by value or type; anything else by its hash."""
    if isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            return value.shape, None if value._base is None else (value._base.shape, value.storage_offset())
    if isinstance(value, dict):
        return graph_key(tuple(value.items()))
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return tuple(map(graph_key, value))
    return hash(value)


def _run(name, function, *args, **kwargs):
    return run(name, function, args, kwargs)


def _address(tensor):
    return tensor.untyped_storage().data_ptr()
