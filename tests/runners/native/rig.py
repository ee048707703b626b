"""Tiny models in the proportions of published configs, and ways to read a text with a runner."""

import copy
from unittest.mock import patch

import numpy as np
import torch

from gaudi_spec.models.checkpoint import fetch_weights, open_checkpoint
from gaudi_spec.models.tensors import unexpanded
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.native.abi import Format
from gaudi_spec.runners.native.backend import NativeBackend
from gaudi_spec.runners.native.levels import Levels
from tests.support.families import NATIVE_ONLY, NEW_FAMILIES, new_model
from tests.support.tiny import tiny_model


def sizes(hidden, heads, kv_heads, intermediate, **rest):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": intermediate,
        "vocab_size": 301,
        **rest,
    }


def scaling(kind, **rest):
    return {"rope_scaling": {"rope_type": kind, **rest}}


DTYPES = dict.fromkeys([Format.F32, Format.INT8, Format.INT4], torch.float32)  # that the kernels pack each format from
DTYPES |= {Format.F16: torch.float16, Format.BF16: torch.bfloat16}
TABLES = {
    "mxfp4": [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)],
    "iq4": [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
}
LEVELS = ["linear", "shifted", *TABLES]
ORIGINAL = {"original_max_position_embeddings": 64}
ALTERNATING = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = scaling("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + i / 9 for i in range(9)],
    "long_factor": [*map(float, range(2, 11))],
}
MODELS = {
    "smollm2": ("llama", sizes(72, 9, 3, 100, head_dim=8, tie_word_embeddings=True, rope_theta=1e5)),
    "llama-3": ("llama", sizes(64, 4, 1, 112, rope_theta=5e5, **LLAMA3)),
    "open-llama": ("llama", sizes(50, 5, 5, 135, head_dim=10, attention_bias=True, mlp_bias=True)),
    "vicuna-16k": ("llama", sizes(64, 4, 4, 86, **scaling("linear", factor=4.0))),
    "dynamic": ("llama", sizes(44, 11, 1, 86, head_dim=4, **scaling("dynamic", factor=2.0))),
    "mistral": ("mistral", sizes(40, 4, 1, 112, head_dim=24, sliding_window=70)),
    "qwen2.5": ("qwen2", sizes(84, 14, 2, 76, use_sliding_window=True, sliding_window=9, max_window_layers=1)),
    "qwen3": ("qwen3", sizes(32, 4, 2, 96, head_dim=20, **scaling("yarn", factor=4.0, **ORIGINAL))),
    "phi-3": ("phi3", sizes(48, 4, 4, 128, sliding_window=31)),
    "phi-4-mini": ("phi3", sizes(72, 3, 1, 100, partial_rotary_factor=0.75, rope_scaling=LONGROPE, **ORIGINAL)),
    "gemma-2": ("gemma2", sizes(36, 4, 2, 144, attn_logit_softcapping=0.5, final_logit_softcapping=3.0, **ALTERNATING)),
    "gemma-3": (
        "gemma3_text",
        sizes(36, 4, 1, 108, head_dim=40, query_pre_attn_scalar=21, **ALTERNATING, **scaling("linear", factor=8.0)),
    ),
    "pythia": ("gpt_neox", {"hidden_size": 80, "rotary_pct": 0.5, "vocab_size": 301}),
    "redpajama": ("gpt_neox", {"hidden_size": 40, "rotary_pct": 1.0, "use_parallel_residual": False}),
    "gpt2": ("gpt2", {"hidden_size": 50, "num_attention_heads": 5, "vocab_size": 257}),
    "gpt2-by-depth": ("gpt2", {"n_inner": 70, "scale_attn_by_inverse_layer_idx": True}),
    "opt-125m": ("opt", {}),
    "opt-350m": ("opt", {"word_embed_proj_dim": 36, "do_layer_norm_before": False}),
}


def build(name, **changes):
    if name in NEW_FAMILIES | NATIVE_ONLY:
        return new_model(name, **changes)
    family, config = MODELS[name]
    return tiny_model(family, attn_implementation="eager", **copy.deepcopy(config) | changes)


def start(model, quantize="none", *, threads=1, rows=1, capacity=200, assistant=False):
    runner = NativeBackend().from_model(model, LoadOptions(threads=threads), quantize, assistant=assistant)
    runner.grain = 1  # tiny models would otherwise stay on one thread
    runner.reserve(rows, capacity)
    return runner


def load(name, quantize="none", *, threads=1):
    options = LoadOptions(threads=threads)
    runner = NativeBackend().load(fetch_weights(open_checkpoint(str(name), options), options), options, quantize)
    runner.reserve(1, 200)
    return runner


def load_expanded(name):
    """With quantized matrices as float32, so that the logits show any fault in reading them."""

    def as_floats(tensors):
        stored, _ = unexpanded(tensors)
        return {key: value if torch.is_tensor(value) else value.floats() for key, value in stored.items()}, False

    with patch("gaudi_spec.runners.native.tensors.unexpanded", as_floats):
        return load(name)


def text(length, seed=0):
    return torch.randint(257, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def read(runner, ids, width=16, *, row=0, begin=0):
    """The logits of every token from `begin` on."""
    long = runner.traits.rope_switch is not None and len(ids) > runner.traits.rope_switch
    pieces = [(at, ids[at : at + width]) for at in range(begin, len(ids), width)]
    return torch.cat([runner.step([Window(row, at, piece, len(piece), long)]) for at, piece in pieces])


def reference(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def median_error(found, expected):
    """Of the tokens, since rounding sends a few to other experts."""
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median())


def lossless_inputs(tokens, inputs):
    """Whole numbers that quantize to themselves: each group's largest is 127, and the bounds leave it there."""
    x = np.random.default_rng(tokens).integers(-30, 31, (tokens, inputs)).astype(np.float32)
    x[:, ::32], x[:, 1::32] = 127, -5
    return x


def random_levels(kind, outputs, inputs):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (outputs, inputs), generator=generator, dtype=torch.uint8)
    steps, shifts = torch.randn(2, outputs, -(-inputs // 32), generator=generator) / 10
    return Levels(codes, steps, 3 * shifts if kind == "shifted" else None, TABLES.get(kind))


def hard_cases():
    """Vectors that, against each other and their negatives, come nearest to overflowing a 16-bit sum."""
    places = np.arange(32)
    rows = [places < count for count in (1, 2, 3, 4, 6, 8, 16, 32)] + [places % 4 < 2, places % 2]
    rows += [(-1.0) ** places, (-1.0) ** places * (places < 2), (-1.0) ** (places // 2), places, places % 4 == 0]
    rows += list(np.random.default_rng(0).standard_normal((15, 32)))
    rows = np.array(rows, np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return np.concatenate([rows, -rows])
