"""Rotary embeddings that depend on the text's length.

transformers picks their factors from the largest position in the batch. That reads a value back from the device, and
lets one row, or a draft, change the factors of another.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models.config import max_context, rope_switch
from gaudi_spec.runners.torch.angles import keep_angles_small
from gaudi_spec.runners.torch.twin import twin


class SwitchedRope(nn.Module):
    """LongRoPE with the short or the long factors for each row, as the step says."""

    is_long: Tensor  # [batch]

    def __init__(self, rope: Any) -> None:
        super().__init__()
        self.switch = rope_switch(rope.config)
        self.short, self.long = _settled(rope, 0), _settled(rope, self.switch)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(self.long(x, position_ids), self.short(x, position_ids), strict=True)
        return tuple(torch.where(self.is_long[:, None, None] > 0, long, short) for long, short in pairs)


def settle_ropes(model: Any) -> list[SwitchedRope]:
    """Replace the model's length-dependent rotary embeddings, and return those that a step must switch."""
    switched = []
    for parent in list(model.modules()):
        for name, rope in list(parent.named_children()):
            kind = getattr(rope, "rope_type", None)
            if kind and model.device.type != "cpu":
                keep_angles_small(rope, max_context(model.config.get_text_config()))
            if isinstance(kind, dict) and "longrope" in kind.values():
                raise UnsupportedError("it switches its RoPE factors separately for each kind of layer")
            if kind == "longrope":
                switched.append(SwitchedRope(rope))
                setattr(parent, name, switched[-1])
            elif kind == "dynamic":  # it only changes past the context's end, where no token is read
                setattr(parent, name, _settled(rope, 0))
    return switched


def _settled(rope: Any, position: int) -> nn.Module:
    """A copy that keeps for good the factors of a text that ends at this position."""
    rope = twin(rope)
    rope.inv_freq = rope.inv_freq.clone()  # transformers 5 switches it in place
    device = rope.inv_freq.device
    if hasattr(rope, "_set_cos_sin_cache"):
        raise UnsupportedError("its class takes RoPE factors from the cache's size, not from the text's length")
    rope(torch.zeros(1, device=device), torch.tensor([[position]], device=device))
    rope.rope_type = "default"
    return rope
