"""A make-believe card. Its tensors live on the CPU, report the device `hpu`, and are held to a card's rules:

- they do not mix with the host's tensors, and every transfer is counted;
- no read-back and no shape that depends on values inside a graph;
- no float8 in scatter, gather or where, and no index written twice;
- a graph replays its recorded operations without Python, over the first call's tensors.
"""

import time
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

HPU, CPU = torch.device("hpu", 0), torch.device("cpu")
counts = Counter()  # graphs, replays, operations, read_backs, bytes_up, bytes_down, and seconds spent computing
recipes = set()  # each distinct run of operations between two flushes, which lazy mode would compile
_pending = []
_capturing = []

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__contains__"}
MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}
_NO_FLOAT8 = {"scatter", "scatter_", "gather", "where"}
_DYNAMIC = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "is_nonzero"}


class DeviceError(RuntimeError):
    pass


def on_card(tensor):
    with torch._C.DisableTorchFunction():
        return torch._C._has_storage(tensor) and getattr(tensor.untyped_storage(), "on_card", False)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple | dict):
        return [
            tensor for item in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(item)
        ]
    return []


def place(value):
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(value):
            tensor.untyped_storage().on_card = True
    return value


def flush():
    if _pending and not _capturing:
        recipes.add(hash(tuple(_pending)))
    _pending.clear()


def _read_back(tensor):
    if _capturing:
        raise DeviceError("a value was read back during capture")
    flush()
    counts.update(read_backs=1, bytes_down=tensor.nbytes)


def _is_card(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "hpu"


def _run(name, function, args, kwargs):
    """One operation on the card's tensors. The CPU's kernels refuse indices out of range by themselves."""
    float8 = any(tensor.dtype == torch.float8_e4m3fn for tensor in tensors_in(args))
    if float8 and name in _NO_FLOAT8:
        raise DeviceError(f"{name} does not take float8")
    if name in ("cumsum", "cumprod") and args[0].dtype == torch.bool:
        raise DeviceError(f"{name} does not take bool")
    if name in ("sort", "argsort") and kwargs.get("stable"):
        raise DeviceError("a stable sort falls back to the CPU")
    if name in ("index_copy_", "scatter_", "scatter") and args[2].ndim:
        dim, index = args[1:3]
        if (index.sort(dim if index.ndim > 1 else 0).values.diff(dim=dim if index.ndim > 1 else 0) == 0).any():
            raise DeviceError(f"{name} writes one index twice")
    if float8 and name == "index_copy_":  # which the CPU has for bytes only
        args[0].view(torch.uint8).index_copy_(*args[1:3], args[3].view(torch.uint8))
        return args[0]
    return function(*args, **kwargs)


class Card(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            if function.__self__ is torch.Tensor.device and on_card(args[0]):
                return HPU
            return function(*args)
        began = time.perf_counter()
        try:
            return self._call(name, function, args, kwargs)
        finally:
            counts["seconds"] += time.perf_counter() - began

    def _call(self, name, function, args, kwargs):
        if name in ("to", "cpu"):
            return self._move(args[0], *(args[1:] if name == "to" else [CPU]), **kwargs)
        inputs = tensors_in((args, kwargs))
        here = [on_card(tensor) for tensor in inputs]
        device = None if name == "_parse_to" else kwargs.get("device")
        if not any(here) and not _is_card(device):
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert hpu:0 device type tensor to numpy")
        if name in _READS:
            _read_back(args[0])
        strays = [tensor for tensor, there in zip(inputs, here, strict=True) if not there and tensor.ndim]
        if any(here) and strays and name not in MAY_MIX:
            raise DeviceError(f"{name} got tensors on both hpu and cpu")
        if _is_card(device):
            kwargs = kwargs | {"device": CPU}
        result = function(*args, **kwargs) if _capturing else _run(name, function, args, kwargs)
        if tensors_in(result):
            counts["operations"] += 1
            where = repr(args[1]) if name == "__getitem__" and not tensors_in(args[1]) else None
            _pending.append((name, where, *(tensor.shape for tensor in inputs)))
            stays = name == "copy_" or (name == "__getitem__" and not here[0])
            if not stays and (device is None or _is_card(device)):
                place(result)
        return result

    def _move(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = (HPU if on_card(args[0]) else args[0].device, args[0].dtype)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs) if args or kwargs else (None, None)
        was = on_card(tensor)
        will = was if device is None else _is_card(device)
        if was and not will:
            _read_back(tensor)
        if will and not was:
            counts["bytes_up"] += tensor.nbytes
        moved = tensor.to(CPU if will else device, dtype, copy=copy or was != will)
        return place(moved) if will else moved


class Graph(TorchDispatchMode):
    """Records aten operations. Replay runs them again and writes each result where the first one was."""

    def __init__(self, function, inputs):
        super().__init__()
        self.steps = []
        self.inputs = tensors_in(inputs)
        flush()
        _capturing.append(self)
        try:
            with self:
                self.outputs = function(*inputs[0], **inputs[1])
        finally:
            _capturing.pop()
            _pending.clear()
        counts["graphs"] += 1

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        with torch._C.DisableTorchFunction():
            by_mask = name.startswith("index") and any(item.dtype == torch.bool for item in tensors_in(args[1:2]))
            if (name in _DYNAMIC or by_mask) and on_card(args[0]):
                raise DeviceError(f"{name} falls back to the CPU, which is an error during capture")
            result = _run(name, function, args, kwargs)
            sources = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args)}
            fresh = [tensor for tensor in tensors_in(result) if tensor.untyped_storage().data_ptr() not in sources]
            if any(map(on_card, tensors_in(args))):
                place(fresh)
        if fresh or function._schema.is_mutable:
            self.steps.append((name, function, args, kwargs, fresh))
        return result

    def replay(self, inputs):
        flush()
        began = time.perf_counter()
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for first, new in zip(self.inputs, tensors_in(inputs), strict=True):
                first.copy_(new)
            for name, function, args, kwargs, fresh in self.steps:
                for first, new in zip(fresh, tensors_in(_run(name, function, args, kwargs)), strict=False):
                    first.copy_(new)
        counts.update(replays=1, seconds=time.perf_counter() - began)
        return self.outputs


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
