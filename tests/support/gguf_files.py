"""Tiny models as GGUF files, changed as llama.cpp's converter changes them. test_converter.py uses the real one."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from tests.support.tiny import CHAT_TEMPLATE, tiny_tokenizer

_ARCHITECTURES = {"mixtral": "llama", "gemma3_text": "gemma3", "qwen3_5_text": "qwen35", "gpt_oss": "gpt-oss"}
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.state_size": "linear_key_head_dim",
}


def contents(model):
    """The metadata and the float tensors."""
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    own = {key: getattr(config, name) for key, name in _KEYS.items() if getattr(config, name, None)}
    rope = getattr(config, "rope_parameters", None) or {"rope_theta": config.rope_theta}
    rope = rope.get("full_attention", rope)
    own["rope.freq_base"] = float(rope["rope_theta"])
    if rope.get("rope_type") in ("linear", "yarn"):
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings", 1)
    if architecture == "gemma3":
        own["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
    if architecture == "qwen35":
        own["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config.layer_types]
        own["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        own["rope.dimension_count"] = config.head_dim // 4
    tensors = dict(_tensors(model, architecture))
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in own.items()}
    return metadata | vocabulary(), {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}


def vocabulary():
    described = json.loads(tiny_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(described["vocab"], key=described["vocab"].get)
    own = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": [*map(" ".join, described["merges"])]}
    own |= {"token_type": [3] + [1] * (len(tokens) - 1), "eos_token_id": 0}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": CHAT_TEMPLATE}


def write(path, metadata, tensors, kind_of=lambda name: Kind.F32, **splitting):
    """`kind_of` says how each matrix is stored, if its rows are whole blocks."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **splitting)
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        is_matrix = tensor.ndim > 1 and name.endswith("weight") and "gate_inp" not in name and "conv" not in name
        kind = kind_of(name) if is_matrix and tensor.shape[-1] % 32 == 0 else Kind.F32
        writer.add_tensor(name, gguf.quantize(np.asarray(tensor), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_file(path, model, kind=Kind.F32, **splitting):
    return write(path, *contents(model), lambda name: kind, **splitting)


def _tensors(model, architecture):
    config = model.config
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        if stack := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(gate_up|down)_proj(_bias)?", name):
            tensor = tensor.mT if architecture == "gpt-oss" and not stack[3] else tensor
            halves = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, 1)
            for role, own in zip(stack[2].split("_"), halves if stack[2] == "gate_up" else [tensor], strict=True):
                yield f"blk.{stack[1]}.ffn_{role}_exps.{'bias' if stack[3] else 'weight'}", own
            continue
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if architecture == "llama" and re.search("[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if "linear_attn" in name:
            tensor = _delta_net(config, name, tensor)
        elif architecture in ("gemma3", "qwen35") and name.endswith("norm.weight"):
            tensor = tensor + 1
        name = name.replace("dt_bias", "dt_proj.bias").replace("sinks", "sinks.weight")
        yield names.get_name(name, (".weight", ".bias")), tensor


def _delta_net(config, name, tensor):
    def tiled(values):
        ratio = config.linear_num_value_heads // config.linear_num_key_heads
        return values.unflatten(0, (config.linear_num_key_heads, ratio, -1)).transpose(0, 1).flatten(0, 2)

    width = config.linear_num_value_heads * config.linear_value_head_dim
    if "out_proj" in name:
        return tiled(tensor.T).T
    if "qkv" in name or "conv1d" in name:
        return torch.cat([tensor[:-width], tiled(tensor[-width:])]).squeeze()
    return tensor if "norm" in name else tiled(-tensor.exp() if "A_log" in name else tensor)
