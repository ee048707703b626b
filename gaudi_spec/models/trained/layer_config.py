"""The config of a drafter's Llama or Qwen layers, checked, since each runner builds them from its numbers."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import transformers

from gaudi_spec.errors import require
from gaudi_spec.models.config import SLIDING, rope_parameters, rope_type

Keys = Mapping[str, Any]

_MAX_LAYERS = 64
SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim"),
)
_OTHERS = (
    *("hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
)


def whole(keys: Keys, key: str, default: int | None = None, least: int = 1) -> int:
    """With no default, the key is required."""
    value = keys[key] if default is None else keys.get(key, default)
    require(
        type(value) is int and least <= value < 1 << 30,
        f"its {key} is {value!r}, and must be a whole number from {least}. Mend its config.json.",
    )
    return value


def positive(keys: Keys, key: str, default: float) -> float:
    value = keys.get(key, default)
    require(
        type(value) in (int, float) and 0 < value < math.inf,
        f"its {key} is {value!r}, and must be a number above 0. Mend its config.json.",
    )
    return float(value)


def flag(keys: Keys, key: str, default: bool = False) -> bool:
    value = keys.get(key, default)
    require(value in (True, False), f"its {key} is {value!r}, and must be true or false. Mend its config.json.")
    return bool(value)


def layer_config(keys: Keys, family: str) -> Any:
    from transformers.activations import ACT2FN
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    values = {key: copy.deepcopy(keys[key]) for key in _OTHERS if key in keys}
    heads = whole(keys, "num_attention_heads")
    defaults = {"num_key_value_heads": heads, "head_dim": whole(keys, "hidden_size") // heads}
    values |= {key: whole(keys, key, defaults.get(key)) for key in SIZES}
    require(values["num_hidden_layers"] <= _MAX_LAYERS, f"it has {values['num_hidden_layers']} layers.")
    require(
        heads % values["num_key_value_heads"] == 0 and values["head_dim"] % 2 == 0,
        "its num_key_value_heads must divide its heads, and its head_dim be even. Mend its config.json.",
    )
    if rope := values.pop("rope_parameters", None):  # the older keys are read by every release of transformers
        values["rope_scaling"] = rope = rope.get(SLIDING, rope)  # of a Gemma's two, speculators takes this one
        values |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = values.get("rope_scaling") or {}
    if (scaling.get("rope_type") or scaling.get("type")) in (None, "default", "mrope"):  # for text, M-RoPE is plain
        values["rope_scaling"] = None
    values |= {key: positive(values, key, usual) for key, usual in (("rope_theta", 10000), ("rms_norm_eps", 1e-6))}
    require(positive(values, "partial_rotary_factor", 1) <= 1, "its partial_rotary_factor is above 1.")
    # Llama's config wants the heads to divide the hidden size, which they need not with a `head_dim`.
    config = transformers.AutoConfig.for_model(family, **values | {"hidden_size": heads * values["head_dim"]})
    config.hidden_size = values["hidden_size"]
    require(config.hidden_act in ACT2FN, f"its hidden_act is {config.hidden_act!r}, which is not known.")
    if (kind := rope_type(config)) != "default":
        require(kind in ROPE_INIT_FUNCTIONS, f"its RoPE is {rope_parameters(config)}, which is not known.")
        ROPE_INIT_FUNCTIONS[kind](config, None)  # it raises if a parameter is missing or mistyped
    return config
