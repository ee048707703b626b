"""A GGUF file of random Q8_0 weights in a config's shapes, and llama.cpp's plain speed on it. For family_speed.py."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from gaudi_spec.runners.native.architecture import Attention, Convolution, DeltaNet, Experts
from gaudi_spec.runners.native.families import describe

Shapes = dict[str, tuple[int, ...]]
_ARCHITECTURES = {"qwen3_5_text": "QWEN35", "gemma4_text": "GEMMA4", "lfm2": "LFM2", "qwen3_moe": "QWEN3MOE"}
_FLOAT_MATRICES = ("conv1d.weight", "conv.weight", "ffn_gate_inp.weight")  # as llama.cpp's converter leaves them
_F32, _Q8_0 = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.Q8_0
_POOL = 32 * 100_003  # weights; the file repeats them


def write_gguf(path: Path, config: Any, shapes: Shapes) -> None:
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES[config.model_type]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")
    for key, value in _settings(config).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{writer.arch}.{key}", value)

    tensors = dict(_tensors(config, shapes, gguf.get_tensor_name_map(architecture, config.num_hidden_layers)))
    pool = 0.02 * np.random.default_rng(0).standard_normal(_POOL, np.float32)
    blocks = gguf.quantize(pool, _Q8_0)
    kinds = {
        name: _F32 if len(shape) == 1 or name.endswith(_FLOAT_MATRICES) else _Q8_0 for name, shape in tensors.items()
    }
    sizes = {name: gguf.quant_shape_to_byte_shape(shape, kinds[name]) for name, shape in tensors.items()}
    for name, size in sizes.items():
        writer.add_tensor_info(name, size, np.dtype(np.uint8), math.prod(size), kinds[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, size in sizes.items():
        gain = np.full(size[0] // 4, -1 if name.endswith("ssm_a") else 1, np.float32)  # a decay's is negative
        source = blocks if kinds[name] == _Q8_0 else pool if len(size) > 1 else gain
        writer.write_tensor_data(np.resize(source.view(np.uint8), size))
    writer.close()
    os.sync()  # or the writing would go on during the timing


def plain_speed(llama_bench: Path, model: Path, threads: int, context: int, tokens: int) -> float:
    """Tokens a second, after `context` tokens."""
    flags = {"-m": model, "-t": threads, "-d": context, "-p": 0, "-n": tokens, "-r": 1, "-o": "json"}
    ran = subprocess.run([llama_bench, *(str(word) for flag in flags.items() for word in flag)], capture_output=True)
    if ran.returncode:
        sys.exit(f"{llama_bench} failed, and may be too old for this family:\n{ran.stderr.decode(errors='replace')}")
    return json.loads(ran.stdout)[0]["avg_ts"]


def _settings(config: Any) -> dict[str, Any]:
    model = describe(config)
    mixers, parts = [layer.mixer for layer in model.layers], [layer.feed_forward for layer in model.layers]
    attention = {bool(mixer.window): mixer for mixer in mixers if isinstance(mixer, Attention)}
    full = attention[False]
    settings: dict[str, Any] = {
        "vocab_size": model.vocab_size,
        "context_length": model.max_context,
        "embedding_length": model.hidden,
        "block_count": len(mixers),
        "feed_forward_length": [getattr(part, "width", 0) for part in parts],
        "attention.head_count": full.heads,
        "attention.head_count_kv": [0 if isinstance(mixer, Convolution) else full.kv_heads for mixer in mixers],
        "attention.layer_norm_rms_epsilon": model.epsilon,
    }
    for sliding, mixer in attention.items():
        sizes = {"attention.key_length": mixer.head_size, "attention.value_length": mixer.head_size}
        sizes["rope.dimension_count"] = 2 * mixer.rope.span if mixer.rope else 0
        settings |= {key + "_swa" * sliding: size for key, size in sizes.items()}
    if isinstance(first := mixers[0], DeltaNet):
        settings |= {"ssm.conv_kernel": first.taps, "ssm.inner_size": first.heads * first.value_size}
        settings |= {"ssm.state_size": first.key_size, "ssm.time_step_rank": first.heads}
        settings |= {"ssm.group_count": first.key_heads, "rope.dimension_sections": [11, 11, 10, 0]}
    if isinstance(first, Convolution):
        settings["shortconv.l_cache"] = first.taps
    if isinstance(experts := parts[0], Experts):
        settings |= {"expert_count": experts.count, "expert_used_count": experts.chosen}
        settings["expert_feed_forward_length"] = experts.width
    if model.per_layer_size:
        settings |= {
            "embedding_length_per_layer_input": model.per_layer_size,
            "attention.sliding_window": attention[True].window,
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "final_logit_softcapping": model.logit_cap,
        }
    return settings


def _tensors(config: Any, shapes: Shapes, names: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, shape in shapes.items():
        if name.endswith("gate_up_proj"):
            halves = {name.replace("gate_up", half): (shape[0], shape[1] // 2, shape[2]) for half in ("gate", "up")}
            yield from _tensors(config, halves, names)
            continue
        name = name.replace("dt_bias", "dt_proj.bias") + ".weight" * name.endswith(("_proj", "_scalar"))
        yield names.get_name(name, (".weight", ".bias")), tuple(size for size in shape if size > 1) or (1,)
    if "model.embed_tokens_per_layer.weight" in shapes:
        yield "rope_freqs.weight", (config.per_layer_config["full_attention"].head_dim // 2,)
