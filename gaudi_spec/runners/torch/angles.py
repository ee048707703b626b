"""A Gaudi's sine and cosine lose accuracy past 150,000, which a rotary embedding reaches at that position."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_EXACT_UP_TO = 150_000
_TURN = (6.0, 0.28125, math.tau - 6.28125)  # the first two have so few bits that their multiples are exact in float32


def within_a_turn(angles: Tensor) -> Tensor:
    turns = (angles / math.tau).round()
    for part in _TURN:
        angles = angles - turns * part
    return angles


def keep_angles_small(rope: nn.Module, max_context: int) -> None:
    """For any family's rotary embedding, which takes the sines in the middle of its `forward`."""
    if max_context > _EXACT_UP_TO:
        rope.forward = MethodType(_forward, rope)


def _forward(rope: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    with _SmallAngles():
        return type(rope).forward(rope, *arguments, **keywords)


class _SmallAngles(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.sin, Tensor.cos, torch.sin, torch.cos):
            args = (within_a_turn(args[0]),)
        return function(*args, **(kwargs or {}))
