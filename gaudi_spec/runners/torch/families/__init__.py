"""Layers that transformers cannot run over slots, and what takes their place in a step's twin of the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from gaudi_spec.runners.torch.families.lfm2 import ShortConvolution
from gaudi_spec.runners.torch.families.llama4 import adapt_llama4
from gaudi_spec.runners.torch.families.qwen3_5 import FusedGatedDeltaNet, GatedDeltaNet
from gaudi_spec.runners.torch.recurrent import Recurrence

_RECURRENT_LAYERS: dict[str, Callable[[Any, Recurrence], nn.Module]] = {
    "Qwen3_5GatedDeltaNet": GatedDeltaNet,
    "Qwen3_5MoeGatedDeltaNet": GatedDeltaNet,
    "Qwen3NextGatedDeltaNet": FusedGatedDeltaNet,
    "Lfm2ShortConv": ShortConvolution,
    "Lfm2MoeShortConv": ShortConvolution,
    "Lfm3ShortConv": ShortConvolution,
}


def adapt_attention(model: Any) -> None:
    """Change the model in place. It still runs without a cache."""
    for part in list(model.modules()):
        if type(part).__name__ == "Llama4TextModel":
            adapt_llama4(part)


def adapt_recurrent_layers(model: Any) -> Recurrence | None:
    """Change the model in place, and return the states of its recurrent layers if it has any."""
    recurrence = None
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if replacement := _RECURRENT_LAYERS.get(type(layer).__name__):
                recurrence = recurrence or Recurrence(model.device)
                setattr(parent, name, replacement(layer, recurrence))
    return recurrence
