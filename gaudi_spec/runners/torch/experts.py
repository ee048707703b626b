"""Mixtures of experts in fixed shapes."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

_BLOCKS = ("MixtralSparseMoeBlock", "Qwen3MoeSparseMoeBlock")


def fix_expert_shapes(model: nn.Module) -> None:
    """transformers 4.55 gathers each expert's tokens with `nonzero`, which no graph can hold."""
    for block in model.modules():
        if type(block).__name__ in _BLOCKS and isinstance(block.experts, nn.ModuleList):
            block.forward = MethodType(_run_every_expert, block)


def _run_every_expert(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden.reshape(-1, hidden.shape[-1])
    scores = block.gate(tokens)  # [tokens, experts]
    best, chosen = scores.softmax(-1, dtype=torch.float32).topk(block.top_k)
    if getattr(block, "norm_topk_prob", True):
        best = best / best.sum(-1, keepdim=True)
    shares = torch.zeros_like(scores).scatter(1, chosen, best.to(scores.dtype))
    mixed = torch.zeros_like(tokens)
    for index, expert in enumerate(block.experts):
        mixed = mixed + expert(tokens) * shares[:, index, None]
    return mixed.reshape(hidden.shape), scores
