"""Scaled-down model families, and a workout for any runner's cache."""

import copy
from functools import partial
from itertools import pairwise

import torch

from gaudi_spec.runners.base import Window
from gaudi_spec.runners.torch.experts import fix_expert_shapes
from gaudi_spec.runners.torch.launch import Launcher
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.shapes import FixedShapes
from gaudi_spec.runners.torch.step import Step
from tests.support.tiny import VOCAB_SIZE, tiny_model
from tests.support.trees import read_trees

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1] * 4, "long_factor": [3.0, 7.0] * 4}
_MIXED = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    "llama": ("llama", {"hidden_size": 54, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 6}),
    "llama-3": ("llama", {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}, "tie_word_embeddings": True}),
    "llama-dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    "llama-linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama-stray-window": ("llama", {"sliding_window": 4}),
    "mistral": ("mistral", {"sliding_window": 11}),
    "mixtral": ("mixtral", {"sliding_window": 11, "num_local_experts": 3}),
    "qwen2": ("qwen2", {"sliding_window": 11, "use_sliding_window": False}),
    "qwen2-sliding": ("qwen2", {"sliding_window": 11, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS),
    "gemma": ("gemma", {"num_key_value_heads": 1}),
    "gemma2": ("gemma2", {**_MIXED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16}),
    "gemma3": ("gemma3_text", {**_MIXED, "query_pre_attn_scalar": 16}),
    "phi": ("phi", {}),
    "phi3": ("phi3", {"sliding_window": 11}),
    "phi3-longrope": ("phi3", {"original_max_position_embeddings": 40, "rope_scaling": _LONGROPE}),
    "falcon": ("falcon", {}),
    "falcon-40b": ("falcon", {"new_decoder_architecture": True, "num_attention_heads": 16, "num_kv_heads": 8}),
    "gpt2": ("gpt2", {"max_position_embeddings": 100}),
    "gpt_bigcode": ("gpt_bigcode", {"max_position_embeddings": 100, "num_key_value_heads": 1}),
    "gptj": ("gptj", {"rotary_dim": 4, "max_position_embeddings": 100}),
    "opt": ("opt", {"word_embed_proj_dim": 40, "do_layer_norm_before": False, "max_position_embeddings": 100}),
    "gpt_neox": ("gpt_neox", {}),
    "starcoder2": ("starcoder2", {"sliding_window": 11}),
    "granite": ("granite", {"logits_scaling": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3}),
    "olmo2": ("olmo2", {}),
}


def family_model(name, **changes):
    family, config = FAMILIES[name]
    if family == "gemma2":  # sdpa, the default, leaves out its cap on attention scores
        changes = {"attn_implementation": "eager", **changes}
    return tiny_model(family, **copy.deepcopy(config) | changes)


class _Padded(Launcher):
    shapes = FixedShapes


def fixed_runner(model, **keywords):
    """The shapes of a device that compiles, without the compiler."""
    fix_expert_shapes(step := Step(model))
    return TorchRunner(model, step, _Padded, **keywords)


@torch.no_grad()
def check_against(model, runner, draw, lengths=(100, 38, 29), tolerance=2e-4):
    """Read three texts at uneven paces, with rejected drafts and idle rows in between, to the last slot."""
    texts = [[draw.randrange(VOCAB_SIZE) for _ in range(length)] for length in lengths]
    expected = [model(torch.tensor([text]), use_cache=False).logits[0] for text in texts]
    is_long = [length > (runner.traits.rope_switch or length) for length in lengths]
    runner.reserve(len(texts), max(lengths))
    done = [0] * len(texts)
    while active := [row for row, text in enumerate(texts) if done[row] < len(text)]:
        windows, right = [], []
        for row in draw.sample(active, draw.randint(1, len(active))):
            start, room = done[row], len(texts[row]) - done[row]
            kept = texts[row][start : start + draw.choice([1, 3, 7, 20 if start else min(70, runner.traits.chunk - 3)])]
            rejected = [draw.randrange(VOCAB_SIZE) for _ in range(min(draw.randrange(4), room - len(kept)))]
            wanted = min(len(kept + rejected), draw.choice([0, 1, 16, 16, 16]))
            windows.append(Window(row, start, kept + rejected, wanted, is_long[row], drafts=len(rejected)))
            end = start + len(kept + rejected)
            done[row] += len(kept)
            right += [expected[row][slot] if slot < done[row] else None for slot in range(end - wanted, end)]
        logits = runner.step(windows)
        assert logits.dtype == torch.float32
        assert len(logits) == len(right)
        for got, truth in zip(logits, right, strict=False):
            if truth is not None:
                torch.testing.assert_close(got, truth, atol=tolerance, rtol=tolerance)
    if runner.traits.tree_size and not runner.traits.rope_switch:
        _check_trees(model, runner, draw, [text[:29] for text in texts[:2]], expected, tolerance)
    _check_prefixes(runner, texts[0], expected[0], is_long[0], tolerance)


def _check_trees(model, runner, draw, texts, expected, tolerance):
    known = {tuple(text[:end]): expected[row][end - 1] for row, text in enumerate(texts) for end in range(1, 30)}

    def logits_after(ids):
        return known[tuple(ids)] if tuple(ids) in known else model(torch.tensor([ids]), use_cache=False).logits[0, -1]

    close = partial(torch.testing.assert_close, atol=tolerance, rtol=tolerance)
    read_trees(runner, texts, draw, [0] * len(texts), logits_after, close)


def _check_prefixes(runner, text, expected, is_long, tolerance):
    """A prefix that ends at a checkpoint serves another row, and then its own."""
    cut = len(text) // 2
    other, chunk = text[:cut] + text[:cut:-1], runner.traits.chunk
    for start, end in pairwise([*range(0, cut, chunk), *range(cut, len(other), chunk), len(other)]):
        runner.step(
            [Window(0, start, other[start:end], 0, is_long, checkpoint=runner.traits.checkpoints and end == cut)]
        )
    for row in sorted({runner.rows - 1 if runner.traits.copies_prefix else 0, 0}, reverse=True):
        assert runner.reusable(0, cut) == cut
        runner.copy_prefix(0, row, cut)
        got = runner.step([Window(row, cut, text[cut : cut + 4], 4, is_long)])
        torch.testing.assert_close(got, expected[cut : cut + 4], atol=tolerance, rtol=tolerance)
