"""Any causal family of transformers as a tiny random model: its default config, with every size scaled down.

Windows, chunks and the budgets of sparse attention are shorter than the tests' texts, so that each of them matters.
"""

import copy
import inspect

import torch
import transformers

from tests.support.tiny import VOCAB_SIZE, tiny_tokenizer

_LAYERS = 4
_SIZES = {
    size: names.split()
    for size, names in {
        VOCAB_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
        256: "max_position_embeddings n_positions n_ctx max_seq_len context_length original_max_position_embeddings",
        64: "hidden_size d_model n_embd embedding_dim word_embed_proj_dim lru_width ple_embed_dim mamba_d_ssm",
        48: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim dff dim_ff d_inner dense_intermediate_size "
        "first_dense_intermediate_size intermediate_size_mlp mlp_only_intermediate_size",
        32: "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size "
        "moe_shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank kv_lora_rank index_head_dim",
        16: "head_dim d_head dim_head swa_head_dim kv_channels v_head_dim linear_head_dim linear_key_head_dim "
        "linear_value_head_dim indexer_head_dim mamba_head_dim mamba_d_head o_lora_rank hc_lowrank router_hidden_size "
        "hidden_size_per_layer_input query_pre_attn_scalar global_head_dim block_multiple_of",
        12: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size local_attention "
        "keep_window_size index_topk indexer_budget floor_scale log_scaling_n_floor",
        8: "qk_nope_head_dim qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_dt_rank "
        "time_step_rank chunk_size mamba_chunk_size mamba_n_heads mamba_num_heads n_routed_experts num_experts "
        "num_local_experts moe_num_experts adapter_rank laurel_rank",
        17: "index_n_heads indexer_n_heads index_num_heads",  # fewer would often leave scores tied at 0
        4: "num_attention_heads attention_heads decoder_attention_heads n_head n_heads num_heads num_kv_heads "
        "swa_num_attention_heads linear_num_heads linear_num_value_heads index_block_size zero_expert_num "
        "num_hidden_layers n_layer n_layers num_layers decoder_layers num_blocks",
        2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk "
        "n_group n_groups num_expert_group o_groups index_topk_blocks layer_group_size",
        1: "topk_group first_k_dense_replace",
        0: "num_kv_shared_layers",
    }.items()
}
_ALWAYS = ("num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "head_dim")  # even with no default
_FULL, _LINEAR, _INDEXED = "full_attention", "linear_attention", "indexed_attention"
_NGRAMS = {"ngram_vocab_size_base": 500, "split_ngram_parts": 2}
_INDEXER = {"indexer_n_heads": 17, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 12}
_INDEXER |= {"indexer_compress_ratio": 4}
_OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48},
    },
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "index_topk": 3,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 10},
    },
    "dots3_note_text": {"head_dim": 16, "swa_q_lora_rank": 32, "swa_kv_lora_rank": 32, "swa_head_dim": 16}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_qk_nope_head_dim": 8, "swa_v_head_dim": 16},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "layer_types": None},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_n_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": [_LINEAR, _FULL] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_pool_size": 16, "index_compression": 4}
    | {"index_num_local_tokens": 4, "index_num_sink_tokens": 2, "index_layers": [1, 3]}
    | {"layer_types": ["sliding_attention", _INDEXED] * 2},
    "lfm2_moe": {"layer_types": ["conv", _FULL] * 2},
    "modernbert-decoder": {"pad_token_id": 0},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"layer_types": [_FULL, _INDEXED] * 2, "index_n_heads": 2},
    "qwen4_exp_text": _NGRAMS | _INDEXER,
    "qwen4_moe_text": _NGRAMS | _INDEXER,
    "xlstm": {"qk_dim_factor": 1.0, "num_heads": 1},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 6},
    "zamba2": {"layers_block_type": [_LINEAR, "hybrid"] * 2},
}
WITHOUT_DRAFTS = ("bert-generation", "doge", "minimax", "moshi", "recurrent_gemma", "rwkv", "xlstm", "zamba", "zaya")
OUTSIDE_OUR_LOOP = ("cpmant", "xlnet")
NOT_BUILT = ("blt", "cohere_compass_text", "gemma4_assistant", "git", "phi4_multimodal")
_RANGES = {"A_log": (-4, 0.5), "dt_bias": (-2, 1), "conv1d.weight": (-0.8, 0.8)}  # so that a wrong state stays visible


def zoo_config(family, **changes):
    usual = transformers.AutoConfig.for_model(family)
    defaults = usual.to_dict()
    fields = inspect.signature(type(usual).__init__).parameters
    stated = {name for name, field in fields.items() if type(field.default) is int or name in _ALWAYS}
    sizes = {name: size for size, names in _SIZES.items() for name in names if name in stated}
    sizes |= {name: None for name in fields if name.endswith("pad_token_id")} | {"bos_token_id": 0, "eos_token_id": 0}
    if "kv_lora_rank" in sizes:  # latent attention has a key for each head
        sizes |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in sizes else {})
    if "layer_types" in fields and (kinds := list(dict.fromkeys(defaults.get("layer_types") or ()))):
        sizes["layer_types"] = (kinds * _LAYERS)[:_LAYERS]
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes | _OWN.get(family, {}) | changes))


def zoo_model(family, noise=0.0, **changes):
    """In fp32, with every weight random. With `noise`, a partly right assistant for the one without."""
    config = zoo_config(family, **changes)
    with torch.device("meta"):
        size = sum(weight.numel() for weight in transformers.AutoModelForCausalLM.from_config(config).parameters())
    assert size < 2e7, f"some size of {family} was not scaled down"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval().requires_grad_(False)
    dice, noises = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if bounds := next((bounds for ending, bounds in _RANGES.items() if name.endswith(ending)), None):
            weight.uniform_(*bounds, generator=dice)
        elif weight.is_floating_point():
            values = torch.randn(weight.shape, generator=dice) + noise * torch.randn(weight.shape, generator=noises)
            weight.copy_(0.15 * values + (weight if weight.ndim == 1 else 0))
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        model.get_input_embeddings().weight.mul_(8)  # or the text soon repeats one token
    return model


def zoo_checkpoint(folder, model):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def own_text(model, prompt, count):
    """transformers' greedy tokens for one prompt, with the log-probability of each."""
    model.generation_config = transformers.GenerationConfig()
    ids = torch.tensor([prompt])
    keywords = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0, "use_cache": True}
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), output_logits=True, return_dict_in_generate=True, **keywords
    )
    scores = torch.cat(output.logits).float().log_softmax(-1).amax(-1)
    return output.sequences[0, len(prompt) :].tolist(), scores.tolist()
