"""A make-believe card. Its tensors live on the CPU, report the device `hpu`, and are held to a card's rules:

- they do not mix with the host's tensors, and `meter.py` counts every transfer and operation;
- a read-back that does not block arrives only once the host has waited for it;
- the host leaves the source of such an upload alone until it has waited;
- no sine or cosine of an angle past 150,000, where a card's are inexact;
- log1p is no more precise than log(1 + x);
- a capture that raises stays open until its graph is destroyed, and a dry run until another capture ends;
- no read-back and no shape that depends on values inside a graph;
- no float8 in scatter, gather or where, and no index written twice;
- int64 is computed in 32 bits, and so is float64.
"""

import torch
from torch.overrides import TorchFunctionMode

from habana_frameworks import meter
from habana_frameworks.clock import clock
from habana_frameworks.meter import counts, flush, recipes

__all__ = ["counts", "flush", "recipes"]
HPU, CPU = torch.device("hpu", 0), torch.device("cpu")
under_way = []  # read-backs that have not arrived: (the host's tensor, what it will hold)
_leaving = []  # uploads that the host has not waited for: (its tensor, the bytes that it held)

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__contains__"}
MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}
_NO_FLOAT8 = {"scatter", "scatter_", "gather", "where"}
_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}
_GROWING = ("add", "sub", "mul", "pow", "sum", "prod", "shift", "div", "full", "tensor", "arange")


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


def wait_for(arrivals, moment):
    with clock, torch._C.DisableTorchFunction():
        clock.wait_until(moment)
        _check_uploads()
        for destination, values in arrivals:
            destination.copy_(values)
        under_way[:] = [one for one in under_way if not any(one is arrived for arrived in arrivals)]


def _upload(source, blocking):
    meter.upload(source.nbytes, blocking)
    if not blocking:
        _leaving.append((source, _bytes(source).clone()))


def _check_uploads():
    changed = not all(torch.equal(_bytes(source), held) for source, held in _leaving)
    _leaving.clear()
    if changed:
        raise DeviceError("the host changed the source of an upload that may still have been under way")


def _bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def _read_back(tensor, blocking=True):
    if meter.capturing or meter.state.open_capture:
        raise DeviceError("a value was read back during capture")
    meter.read_back(tensor.nbytes, blocking)
    if blocking:
        _check_uploads()


def _narrow(result):
    if isinstance(result, torch.Tensor) and result.dtype in _NARROWED:
        narrowed = result.to(_NARROWED[result.dtype])
        if not torch.equal(narrowed.to(result.dtype), result):
            result.copy_(narrowed)
    return result


def _is_card(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "hpu"


def is_checked(name, outputs):
    """Whether `run` looks at the values of such an operation. Its other rules hold for any values, or for none."""
    narrows = any(part in name for part in _GROWING) and any(one.dtype in _NARROWED for one in outputs)
    return narrows or name in ("sin", "cos", "log1p", "index_copy", "index_copy_", "scatter", "scatter_")


def run(name, function, args, kwargs):
    """One operation on the card's tensors. The CPU's kernels refuse indices out of range by themselves."""
    float8 = any(tensor.dtype == torch.float8_e4m3fn for tensor in tensors_in(args))
    if float8 and name in _NO_FLOAT8:
        raise DeviceError(f"{name} does not take float8")
    if name in ("cumsum", "cumprod") and args[0].dtype == torch.bool:
        raise DeviceError(f"{name} does not take bool")
    if name in ("sin", "cos") and (args[0].abs() > 150_000).any():
        raise DeviceError(f"{name} is inexact for so large an angle")
    if name in ("sort", "argsort") and kwargs.get("stable"):
        raise DeviceError("a stable sort falls back to the CPU")
    if name in ("index_copy", "index_copy_", "scatter_", "scatter") and args[2].ndim:
        dim, index = args[1:3]
        if (index.sort(dim if index.ndim > 1 else 0).values.diff(dim=dim if index.ndim > 1 else 0) == 0).any():
            raise DeviceError(f"{name} writes one index twice")
    if float8 and name == "index_copy_":  # which the CPU has for bytes only
        args[0].view(torch.uint8).index_copy_(*args[1:3], args[3].view(torch.uint8))
        return args[0]
    if name == "log1p":
        args = ((1 + args[0]) - 1,)
    result = function(*args, **kwargs)
    return _narrow(result) if any(part in name for part in _GROWING) else result


def _skip(name, function, args, kwargs):
    """In a dry run nothing outside a graph is launched, so results have their shapes and no values."""
    if name.endswith("_") and not name.endswith("__"):
        return args[0]
    result, sources = function(*args, **kwargs), {one.untyped_storage().data_ptr() for one in tensors_in(args)}
    for tensor in tensors_in(result):
        if tensor.untyped_storage().data_ptr() not in sources:
            tensor.zero_()
    return result


class Card(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            if function.__self__ is torch.Tensor.device and on_card(args[0]):
                return HPU
            return function(*args)
        with clock:
            return self._call(name, function, args, kwargs)

    def _call(self, name, function, args, kwargs):
        if name in ("to", "cpu"):
            return self._move(args[0], *(args[1:] if name == "to" else [CPU]), **kwargs)
        if kwargs.get("pin_memory"):  # which torch for a CPU lacks
            kwargs = kwargs | {"pin_memory": False}
        inputs = tensors_in((args, kwargs))
        here = [on_card(tensor) for tensor in inputs]
        device = None if name == "_parse_to" else kwargs.get("device")
        if not any(here) and not _is_card(device):
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert hpu:0 device type tensor to numpy")
        if name in _READS:
            _read_back(args[0])
        if name == "copy_" and here in ([True, False], [False, True]):
            return self._transfer(*args, **kwargs)
        strays = [tensor for tensor, there in zip(inputs, here, strict=True) if not there and tensor.ndim]
        if any(here) and strays and name not in MAY_MIX:
            raise DeviceError(f"{name} got tensors on both hpu and cpu")
        if _is_card(device):
            kwargs = kwargs | {"device": CPU}
        if meter.capturing:
            result = function(*args, **kwargs)
        else:
            result = (_skip if meter.state.dry_run else run)(name, function, args, kwargs)
        if outputs := tensors_in(result):
            if name in ("tensor", "as_tensor") and not any(here):
                meter.upload(result.nbytes, blocking=True)
            elif not meter.capturing:
                where = repr(args[1]) if name == "__getitem__" and not tensors_in(args[1]) else None
                meter.note(name, inputs, outputs, where)
            stays = name == "copy_" or (name == "__getitem__" and not here[0])
            if not stays and (device is None or _is_card(device)):
                place(result)
        return result

    def _transfer(self, destination, source, non_blocking=False):
        if on_card(destination):
            _upload(source, not non_blocking)
            return _narrow(destination.copy_(source))
        _read_back(source, not non_blocking)
        if not non_blocking:
            return destination.copy_(source)
        under_way.append((destination, source.clone()))
        return destination.zero_()

    def _move(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = (HPU if on_card(args[0]) else args[0].device, args[0].dtype)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs) if args or kwargs else (None,) * 4
        was = on_card(tensor)
        will = was if device is None else _is_card(device)
        if was and not will:
            _read_back(tensor)
        moved = tensor.to(CPU if will else device, dtype, copy=copy or was != will)
        if will and not was:
            _upload(tensor, not non_blocking)
            _narrow(moved.detach())
        elif will and moved is not tensor and not meter.capturing:
            meter.note("to", [tensor], [moved])
        return place(moved) if will else moved
