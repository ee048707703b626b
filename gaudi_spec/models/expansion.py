"""Weights that are published only in a small float format, as ordinary floats."""

from __future__ import annotations

from operator import mod

import torch
from torch import Tensor

MXFP4_BLOCK = 32
FP8 = (torch.float8_e4m3fn,)
_MXFP4_LEVELS = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def expand_mxfp4(levels: Tensor, exponents: Tensor) -> Tensor:
    """[outputs, blocks, 16] bytes of two levels, the lower half first, and [outputs, blocks]. Exact in bf16."""
    values = torch.tensor(_MXFP4_LEVELS, dtype=torch.bfloat16)
    pairs = torch.cartesian_prod(values, values).flip(1)  # by byte
    scales = torch.exp2(exponents.float() - 127).bfloat16()
    return (torch.nn.functional.embedding(levels.int(), pairs).flatten(2) * scales[..., None]).flatten(1)


def expand_fp8(levels: Tensor, scales: Tensor, rows: slice) -> Tensor:
    """Some rows of a matrix, in float32. `scales` is a grid of equal blocks over the whole matrix."""
    by_row = scales.float().repeat_interleave(len(levels) // len(scales), dim=0)[rows]
    return levels[rows].float().unflatten(1, (scales.shape[1], -1)).mul_(by_row[..., None]).flatten(1)


def scale_grid(levels: Tensor, scales: Tensor) -> Tensor | None:
    """The scales as a grid of equal blocks over each matrix, if they are one. A single scale is a grid of one block."""
    if scales.numel() == 1:
        scales = scales.reshape(1, 1).expand(*levels.shape[:-2], 1, 1)
    fits = scales.ndim == levels.ndim and scales.shape[:-2] == levels.shape[:-2] and scales.numel()
    return scales if fits and not any(map(mod, levels.shape, scales.shape)) else None
