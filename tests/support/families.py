"""Hybrids, experts and Llama's near relations, scaled down in the proportions of their published configs."""

import copy

import pytest
import torch
import transformers

from tests.support.tiny import tiny_model, tiny_tokenizer

_FULL, _SLIDING, _LINEAR, _CONV = "full_attention", "sliding_attention", "linear_attention", "conv"
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}


def _layers(*types, **rest):
    return {"num_hidden_layers": len(types), "layer_types": list(types), **rest}


_QWEN3_5 = _layers(
    *(_LINEAR, _LINEAR, _FULL, _LINEAR),
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=12,
    linear_value_head_dim=20,
)
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GEMMA4 = {"sliding_window": 11, "global_head_dim": 32, "final_logit_softcapping": 30.0}
_GEMMA4_LARGE = _layers(
    *(_SLIDING, _FULL), **_GEMMA4, hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1
)
NEW_FAMILIES = {  # a name, and its model_type and config
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 40}),
    "gemma4-e2b": (
        "gemma4_text",
        _layers(
            *(_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL),
            **_GEMMA4,
            num_key_value_heads=1,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=12,
            vocab_size_per_layer_input=320,
        ),
    ),
    "gemma4-dense": ("gemma4_text", _GEMMA4_LARGE),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4_LARGE | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 24},
    ),
    "lfm2": ("lfm2", _layers(_CONV, _FULL, _CONV, block_multiple_of=24, conv_bias=True)),
    "lfm3": ("lfm3", _layers(_CONV, _FULL, _CONV, _SLIDING, sliding_window=11)),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "mixtral": ("mixtral", {"sliding_window": 11, "num_local_experts": 3}),
    "gpt_oss": (
        "gpt_oss",
        {"sliding_window": 11, "num_local_experts": 6, "intermediate_size": 40, "rope_scaling": _YARN},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 11}),
    "ministral3": ("ministral3", {"rope_parameters": _YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.3}}),
    "granite": (
        "granite",
        {"logits_scaling": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3, "embedding_multiplier": 1.5},
    ),
    "olmo3": ("olmo3", _layers(_SLIDING, _FULL, sliding_window=11, rope_scaling=_YARN)),
}
TORCH_FAMILIES = NEW_FAMILIES | {  # with further ones for the torch runner
    "gemma4-unified": ("gemma4_unified_text", _layers(_SLIDING, _FULL, **_GEMMA4, attention_k_eq_v=True)),
    "qwen3_next": ("qwen3_next", _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 40}),
    "lfm2_moe": ("lfm2_moe", _layers(_CONV, _FULL, _CONV, **_EXPERTS, num_dense_layers=1)),
    "granite4": (
        "granitemoehybrid",
        _layers(_FULL, _FULL, num_local_experts=0, shared_intermediate_size=48, position_embedding_type="rope")
        | {"mamba_n_heads": 8, "attention_multiplier": 0.3},
    ),
    "llama4": (
        "llama4_text",
        {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "attention_chunk_size": 13, "floor_scale": 9}
        | {"attn_scale": 0.4, "num_local_experts": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 48},
    ),
}
_QWEN4 = _QWEN3_5 | _layers(_LINEAR, "indexed_attention", _LINEAR, "indexed_attention", hc_count=3, hc_lowrank=20)
_QWEN4 |= {"indexer_n_heads": 18, "indexer_head_dim": 20, "indexer_budget": 12, "indexer_compress_ratio": 3}
_QWEN4 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}}
_NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 36, "heads_per_ngram": 3, "ngram_vocab_size_base": 100}
_NGRAMS |= {"split_ngram_parts": 16, "indexer_kv_heads": 1}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 12, "mamba_chunk_size": 16, "shared_intermediate_size": 48}
_NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 20, "n_groups": 2, "ssm_state_size": 12, "chunk_size": 16}
_NEMOTRON |= {"n_routed_experts": 6, "moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 40}
NATIVE_ONLY = {  # the torch runner does not take these
    "qwen4": ("qwen4_text", _QWEN4 | {"output_gate_type": "sigmoid"}),
    "qwen4_moe": ("qwen4_moe_text", _QWEN4 | _EXPERTS | {"shared_expert_intermediate_size": 40}),
    "qwen4-ngrams": ("qwen4_exp_text", _QWEN4 | _EXPERTS | _NGRAMS | {"shared_expert_intermediate_size": 40}),
    "granite4-h": (
        "granitemoehybrid",
        _layers(_LINEAR, _FULL, _LINEAR, **_MAMBA, num_local_experts=5, mamba_n_groups=2, residual_multiplier=0.5),
    ),
    "nemotron_h": ("nemotron_h", _NEMOTRON | _layers(_LINEAR, "mlp", _FULL, _LINEAR, "moe", routed_scaling_factor=2.5)),
    "nemotron-latent": ("nemotron_h", _NEMOTRON | _layers(_LINEAR, "moe", _LINEAR, moe_latent_size=28, use_bias=True)),
}
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "lfm2", "lfm3")


def new_model(name, seed=0, noise=0.0, **changes):
    """As `tiny_model`, with random decays, sinks and scalars too. It skips a family that transformers lacks."""
    family, config = (TORCH_FAMILIES | NATIVE_ONLY)[name]
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    model = tiny_model(family, seed, noise, **{"attn_implementation": "eager"} | copy.deepcopy(config) | changes)
    dice = torch.Generator().manual_seed(seed + 2)
    ranges = {
        "A_log": (-4, 0.5),  # some heads remember the whole text, so that a wrong state stays visible
        "dt_bias": (-2, 1),
        "conv1d.weight": (-0.8, 0.8),
        "conv.conv.weight": (-0.8, 0.8),
        "e_score_correction_bias": (-0.3, 0.3),
        "sinks": (-1, 3),
        "layer_scalar": (0.6, 1.2),
        "router.scale": (4, 12),
        "per_expert_scale": (0.5, 1.5),
        "gate_up_proj_bias": (-8, 8),  # past gpt-oss's clamp
    }
    for key, tensor in model.state_dict().items():
        for ending, (low, high) in ranges.items():
            if key.endswith(ending):
                tensor.uniform_(low, high, generator=dice)
        if family == "gpt_oss" and key.endswith("experts.down_proj"):
            tensor /= 16  # or those biases would drown the text
    if family.startswith("gemma4"):  # its scaled and tied embedding would make every token predict itself
        model.model.embed_tokens.weight /= 8
        model.model.norm.weight *= 8
    return model


def new_checkpoint(folder, name, seed=0, noise=0.0, tokenizer=None, **changes):
    """Save a model of `NEW_FAMILIES` and its tokenizer, and return the folder's name."""
    new_model(name, seed, noise, **changes).save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)
