"""Tensors that a loader found no place for. Unless one is known to leave the text alone, the model is refused."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

_HARMLESS = re.compile(
    "|".join(
        (
            # Tables and masks that old releases saved, and that follow from the config.
            r"(^|\.)(inv_freq|(cos|sin)_cached|position_ids|causal_mask|masked_bias|embed_positions\._float_tensor)$",
            r"\.(attn|attention)\.bias$",
            # For quantized activations and caches. Ours are not quantized by the checkpoint's settings.
            r"[._](input|output|activation|q|k|v|kv|prob)_(global_)?(scale|scale_ub|zero_point)$",
            # Other towers, and heads for drafting or for training.
            r"^(model\.)?(mtp|visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector|v_head)\.",
        )
    )
)
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.(.*)")
_OWN_KEYS_AND_VALUES = re.compile(r"self_attn\.[kv]_(proj|norm)\.")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def unexplained(names: Iterable[str], config: Any, tensors: Mapping[str, object]) -> list[str]:
    """Those of the unread `names` that may change the text."""
    text = config.get_text_config()
    return sorted(name for name in names if not (_is_harmless(name, text) or _is_zero_bias(name, tensors)))


def odd_experts(names: Collection[str], config: Any) -> tuple[list[str], list[str]]:
    """Of experts that are saved one by one: the matrices that are missing, and the tensors that are one too many.

    It goes by the usual numbering, from which a family may depart.
    """
    text = config.get_text_config()
    stated = (getattr(text, key, None) for key in _EXPERT_COUNTS)
    if not (count := next((one for one in stated if one and isinstance(one, int)), 0)):
        return [], []
    found = [match for name in names if (match := _ONE_EXPERT.match(name)) and not _is_harmless(name, text)]
    holders: dict[tuple[str, str], set[int]] = defaultdict(set)
    for match in found:
        holders[match[1], match[3]].add(int(match[2]))
    missing = [
        f"{module}.{expert}.{matrix}"
        for (module, matrix), experts in holders.items()
        if 2 * len(experts) >= count  # else it is no matrix of theirs
        for expert in range(count)
        if expert not in experts
    ]
    stacks = {f"{module}.{stack}" for module, matrix in holders for stack in (matrix, "gate_up_proj", "down_proj")}
    surplus = [match.string for match in found if int(match[2]) >= count] + [name for name in names if name in stacks]
    return sorted(missing), sorted(surplus)


def complaint(model: str, names: list[str]) -> str:
    return (
        f"{model} has {len(names)} tensors that its config has no place for, such as {names[0]}, and would answer "
        "wrongly without them. Give it the config.json that it was saved with, or upgrade transformers."
    )


def _is_harmless(name: str, text: Any) -> bool:
    if _HARMLESS.search(name):
        return True
    if name == "model.embed_tokens.weight":  # `ModelTensors` gives a tied output layer that name too
        return bool(getattr(text, "tie_word_embeddings", False))
    if not (match := _LAYER.search(name)):
        return False
    layer, layers = int(match[1]), text.num_hidden_layers
    if layer >= layers:  # DeepSeek and GLM number their MTP layers on from the last
        return layer < layers + (getattr(text, "num_nextn_predict_layers", 0) or 0)
    shares = layer >= layers - (getattr(text, "num_kv_shared_layers", 0) or 0)  # Gemma's read an earlier layer's
    return shares and bool(_OWN_KEYS_AND_VALUES.match(match[2]))


def _is_zero_bias(name: str, tensors: Mapping[str, object]) -> bool:
    """AutoGPTQ gives every layer one."""
    return name.endswith(".bias") and isinstance(bias := tensors.get(name), torch.Tensor) and not bias.any()
