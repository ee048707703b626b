"""How GPTQ, AWQ, compressed-tensors, FP8 and MXFP4 lay out a matrix. A reader raises `ValueError` for a misfit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gaudi_spec.models.config import FP8_METHODS
from gaudi_spec.models.quantized.matrix import FP4, Matrix, Scaled, Stack, powers_of_two, spread, unpack

METHODS = ("gptq", "awq", "compressed-tensors", *FP8_METHODS)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_WORDS, _BYTES, _INDICES = (torch.int32,), (torch.uint8,), (torch.int32, torch.int64)
_AWQ_PLACES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # in a word, of each of its eight outputs
_MX_GROUP = 32
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)

Settings = Mapping[str, Any]  # a `quantization_config`


@dataclass(frozen=True)
class Module:
    """The tensors whose names start alike."""

    tensors: Mapping[str, Tensor]
    prefix: str

    def has(self, suffix: str) -> bool:
        return self.prefix + suffix in self.tensors

    def get(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shape: int | None) -> Tensor:
        """None stands for any size, and no sizes for any shape."""
        if not self.has(suffix):
            raise ValueError(f"{self.prefix}{suffix} is missing")
        tensor = self.tensors[self.prefix + suffix].detach()
        sizes = zip(shape, tensor.shape, strict=False)
        fits = not shape or (tensor.ndim == len(shape) and all(size in (None, own) for size, own in sizes))
        if not fits or tensor.dtype not in dtypes or not tensor.numel() or tensor.device.type != "cpu":
            raise ValueError(f"{self.prefix}{suffix} is {tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}")
        return tensor


def obstacle(settings: Settings, model_type: str) -> str | None:
    """What in the settings the readers here would not honour."""
    method = settings.get("quant_method")
    try:
        return _obstacle(method, settings, model_type)
    except (AttributeError, LookupError, TypeError):
        return f"{method} with settings that cannot be read"


def _obstacle(method: Any, settings: Settings, model_type: str) -> str | None:
    if method == "gptq":
        layout = "marlin" if settings.get("is_marlin_format") else _gptq_format(settings)
        extra = next((key for key in ("adapter", "rotation") if settings.get(key)), None)
        return f"GPTQ's {extra or layout}" if extra or layout not in ("gptq", "gptq_v2") else None
    if method == "awq":
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if model_type == "gpt_neox":
            return "AWQ's scaled activations"
        return None if layout == "gemm" and settings.get("bits", 4) == 4 else f"AWQ's {layout} layout, or not four bits"
    if method == "compressed-tensors":
        sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
        if sparse or settings.get("transform_config") or settings.get("moe_sparsity_config"):
            return "compressed-tensors' sparsity or transforms"
        if settings["format"] not in _COMPRESSED_FORMATS:
            return f"compressed-tensors' {settings['format']} format"
        for one in _weight_settings(settings):
            if one["type"] not in ("int", "float") or one["num_bits"] not in (4, 8) or one.get("sub_block_structure"):
                return f"compressed-tensors' {one['num_bits']}-bit {one['type']} weights"
        return None
    if method == "modelopt":
        algorithm = str(settings.get("quant_algo") or settings.get("quantization", {}).get("quant_algo") or "FP8")
        return None if algorithm.upper().startswith("FP8") else f"ModelOpt's {algorithm}"
    known = method in FP8_METHODS or (method, model_type) == ("mxfp4", "gpt_oss")
    return None if known else str(method or "an unnamed method")


def gptq(module: Module, settings: Settings) -> Matrix:
    """Modules may differ in their bits, so the shapes decide."""
    words = module.get("qweight", _WORDS, None, None)  # [inputs * bits / 32, outputs]
    outputs = words.shape[1]
    scales = module.get("scales", _FLOATS, None, outputs)
    zero_words = module.get("qzeros", _WORDS, len(scales), None)
    bits, rest = divmod(32 * zero_words.shape[1], outputs)
    if rest or bits not in (2, 3, 4, 8) or 32 * len(words) % bits:
        raise ValueError(f"{module.prefix}qzeros is {tuple(zero_words.shape)}")
    inputs = 32 * len(words) // bits
    if _gptq_format(settings) == "gptq_v2":
        zeros = unpack(zero_words, bits)
    elif bits == 3:  # the first format stores one less
        zeros = unpack(zero_words, bits) + 1 & 7
    else:  # which was taken from whole words, so that a zero of 0 has borrowed from its neighbour
        zeros = unpack(zero_words + sum(1 << at for at in range(0, 32, bits)), bits)
    shuffled = settings.get("desc_act") and len(scales) > 1
    groups = _groups(module, "g_idx", len(scales), inputs, [settings.get("group_size", -1)], shuffled)

    def levels(rows: Tensor) -> Tensor:
        return unpack(words[:, rows].T, bits)

    return Scaled((outputs, inputs), levels, lambda rows: scales.T[rows], groups, bits, zeros.T)


def awq(module: Module, settings: Settings) -> Matrix:
    def outputs_of(words: Tensor, rows: Tensor) -> Tensor:
        return (words[:, rows // 8] >> 4 * _AWQ_PLACES[rows % 8].int() & 15).byte().T

    words = module.get("qweight", _WORDS, None, None)  # [inputs, outputs / 8]
    inputs, outputs = len(words), 8 * words.shape[1]
    scales = module.get("scales", _FLOATS, None, outputs)
    zeros = outputs_of(module.get("qzeros", _WORDS, len(scales), outputs // 8), torch.arange(outputs))
    groups = spread(len(scales), inputs, [settings.get("group_size", 128)])
    return Scaled((outputs, inputs), partial(outputs_of, words), lambda rows: scales.T[rows], groups, 4, zeros)


def compressed(module: Module, settings: Settings) -> Matrix:
    """Its levels are `weight`, a byte each, or `weight_packed`: integers in words, or pairs of FP4 in bytes."""
    stated = _weight_settings(settings)
    widths = [one.get("group_size") or (one.get("block_structure") or [0])[-1] for one in stated]
    heights = [(one.get("block_structure") or [0])[0] for one in stated]
    packed = module.has("weight_packed")
    suffix, dtypes = ("weight_packed", _WORDS + _BYTES) if packed else ("weight", (torch.int8, *FP8))
    stored = module.get(suffix, dtypes, None, None)
    (outputs, inputs), bits, zero, table = stored.shape, 8, 0, None
    if stored.dtype == torch.uint8:
        inputs, bits, table = 2 * inputs, 4, FP4
    elif packed:
        inputs = int(module.get("weight_shape", _INDICES, 2)[1])
        bits = next((bits for bits in (4, 8) if -(-inputs * bits // 32) == stored.shape[1]), 0)
        if not bits:
            raise ValueError(f"{module.prefix}weight_shape does not fit its weights")
        zero = 1 << bits - 1

    grid = _as_grid(module.get("weight_scale", _FLOATS + FP8 + _BYTES))
    blocks = spread(len(grid), outputs, heights)
    shuffled = all(one.get("actorder") in ("group", "dynamic", True) for one in stated)
    groups = _groups(module, "weight_g_idx", grid.shape[1], inputs, widths, shuffled)
    divisor = 1.0
    if module.has("weight_global_scale") or grid.dtype in FP8:
        divisor = float(_as_grid(module.get("weight_global_scale", _FLOATS)).reshape(()))

    def levels(rows: Tensor) -> Tensor:
        return unpack(stored[rows], bits)[:, :inputs] if packed else stored[rows]

    def scales(rows: Tensor) -> Tensor:
        some = grid[blocks[rows]]
        return (powers_of_two(some) if some.dtype == torch.uint8 else some.float()) / divisor

    zeros: Tensor | int = zero
    if module.has("weight_zero_point") or not any(one.get("symmetric", True) for one in stated):
        points = _as_grid(module.get("weight_zero_point", (*_WORDS, torch.int8, *FP8)))
        points = unpack(points.T, bits).T[:outputs] if points.dtype in _WORDS else points.float() + zero
        if points.shape != grid.shape or (table and points.any()):
            raise ValueError(f"{module.prefix}weight_zero_point does not fit its scales")
        zeros = points[blocks]
    return Scaled((outputs, inputs), levels, scales, groups, bits, zeros, table)


def fp8(module: Module, settings: Settings) -> Matrix | Stack:
    """One scale for a matrix, for each output or for each block. The prefix is the name of a matrix, or of a stack.

    Despite its name, `_scale_inv` multiplies the levels, as `_scale` does.
    """
    if module.has("_scale_inv") and module.has("_scale"):
        raise ValueError("it has two kinds of scales")
    levels, scales = module.get("", FP8), module.get("_scale" if module.has("_scale") else "_scale_inv", _FLOATS)
    if scales.numel() == 1:
        scales = scales.reshape(1, 1).expand(*levels.shape[:-2], 1, 1)
    elif module.has("_scale") and scales.shape == levels.shape[:-1]:
        scales = scales[..., None]
    elif scales.ndim == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt's blocks
        scales = scales[:, 0, :, 0]
    if levels.ndim not in (2, 3) or scales.ndim != levels.ndim or scales.shape[:-2] != levels.shape[:-2]:
        raise ValueError(f"its scales are {tuple(scales.shape)}")
    outputs, inputs = levels.shape[-2:]
    stated = settings.get("weight_block_size") or ()
    blocks, groups = spread(scales.shape[-2], outputs, stated[:1]), spread(scales.shape[-1], inputs, stated[1:])

    def matrix(*expert: int) -> Matrix:
        own, grid = levels[expert], scales[expert]
        return Scaled((outputs, inputs), lambda rows: own[rows], lambda rows: grid[blocks[rows]], groups)

    return matrix() if levels.ndim == 2 else Stack(len(levels), matrix)


def mxfp4(module: Module, settings: Settings) -> Stack:
    """gpt-oss's experts as they are published, which is outputs first."""
    pairs = module.get("_blocks", _BYTES, None, None, None, None)  # [experts, outputs, groups, half a group]
    exponents, inputs = module.get("_scales", _BYTES, *pairs.shape[:3]), 2 * pairs[0, 0].numel()
    groups = spread(pairs.shape[2], inputs, [_MX_GROUP])

    def matrix(expert: int) -> Matrix:
        return Scaled(
            (pairs.shape[1], inputs),
            lambda rows: unpack(pairs[expert][rows].flatten(1), 4),
            lambda rows: powers_of_two(exponents[expert][rows]),
            groups,
            bits=4,
            table=FP4,
        )

    return Stack(len(pairs), matrix, inputs_first=True)


def _gptq_format(settings: Settings) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _weight_settings(settings: Settings) -> list[Settings]:
    return [group["weights"] for group in settings["config_groups"].values() if group.get("weights")]


def _as_grid(scales: Tensor) -> Tensor:
    if scales.ndim != 2 and scales.numel() != 1:
        raise ValueError(f"its scales are {tuple(scales.shape)}")
    return scales if scales.ndim == 2 else scales.reshape(1, 1)


def _groups(module: Module, suffix: str, count: int, inputs: int, stated: list[int], shuffled: object) -> Tensor:
    """With act-order, a tensor says which group each input is in. compressed-tensors fills an unused one with -1."""
    if not (shuffled or module.has(suffix)) or ((groups := module.get(suffix, _INDICES, inputs).long()) == -1).all():
        return spread(count, inputs, stated)
    if groups.min() < 0 or groups.max() != count - 1:
        raise ValueError(f"{module.prefix}{suffix} does not fit its {count} groups")
    return groups
