"""Mixtures of experts: in fixed shapes for a graph, and only those that are routed to on a CPU."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

_BLOCKS = ("MixtralSparseMoeBlock", "Qwen3MoeSparseMoeBlock")
_GATHER_COST = 3  # a gathered expert's weights are read, written and read again


def fix_expert_shapes(model: nn.Module) -> None:
    """transformers finds each expert's tokens with `nonzero` or a histogram, which no HPU graph can hold."""
    for block in model.modules():
        if type(block).__name__ in _BLOCKS and isinstance(block.experts, nn.ModuleList):
            block.forward = MethodType(_run_every_expert, block)
        elif _is_stacked(block):
            block.forward = MethodType(_run_stacked_experts, block)
        elif type(block).__name__ == "Llama4TextMoe":
            vars(block).pop("forward", None)  # undoes `route_llama4_experts`


def route_llama4_experts(block: nn.Module) -> None:
    """transformers' class multiplies every token by every expert, which suits only a graph."""
    block.forward = MethodType(_run_routed_llama4_experts, block)


def _is_stacked(block: Any) -> bool:
    """transformers 5's usual experts: gated, unquantized, and with all their weights in two tensors."""
    usual = getattr(block, "has_gate", False) and not getattr(block, "has_post_expert_norm", False)
    return usual and block.gate_up_proj.is_floating_point() and block.gate_up_proj.element_size() > 1


def _run_stacked_experts(experts: Any, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """tokens: [tokens, hidden]. chosen and shares: [tokens, experts for each]. The shapes alone pick the method."""
    count = len(experts.gate_up_proj)
    gathered = chosen.numel() * _GATHER_COST < count

    def stack(name: str) -> Tensor:
        return getattr(experts, name).index_select(0, chosen.flatten()) if gathered else getattr(experts, name)

    def project(states: Tensor, name: str) -> Tensor:
        states = torch.bmm(states, stack(name) if experts.is_transposed else stack(name).mT)
        return states + stack(f"{name}_bias")[:, None] if experts.has_bias else states

    if gathered:  # one product for each choice of each token
        inputs = tokens[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)[:, None]
    else:  # one for each expert, over all tokens
        inputs = tokens.expand(count, -1, -1)
        shares = shares.new_zeros((len(tokens), count)).scatter(1, chosen, shares)
    outputs = project(experts._apply_gate(project(inputs, "gate_up_proj")), "down_proj")
    outputs = outputs.reshape(*chosen.shape, -1) if gathered else outputs.transpose(0, 1)
    return (outputs * shares[..., None].to(outputs.dtype)).sum(1)


def _run_routed_llama4_experts(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    tokens, experts = hidden.reshape(-1, hidden.shape[-1]), block.experts
    shares, scores = block.router(tokens)  # [tokens, experts]
    mixed = block.shared_expert(tokens)
    for index in shares.any(0).nonzero()[:, 0].tolist():
        routed = shares[:, index].nonzero()[:, 0]
        gate, up = ((tokens[routed] * shares[routed, index, None]) @ experts.gate_up_proj[index]).chunk(2, dim=-1)
        mixed.index_add_(0, routed, (up * experts.act_fn(gate)) @ experts.down_proj[index])
    return mixed, scores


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
