"""Hybrids, experts and the rest of `NEW_FAMILIES`: against transformers, and against themselves bit for bit."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gaudi_spec.models.wrappers import text_model
from gaudi_spec.runners.base import MAX_DRAFTS, Window
from gaudi_spec.runners.native.abi import Format, Kind
from gaudi_spec.runners.native.caches import Cache, ConvolutionInputs, KeysAndValues
from gaudi_spec.runners.native.packing import Layout
from gaudi_spec.runners.native.rows import Rows
from tests.runners.native.rig import (
    build,
    load,
    load_expanded,
    median_error,
    read,
    reference,
    relative_error,
    start,
    text,
)
from tests.support.families import NEW_FAMILIES
from tests.support.slots import check_against
from tests.support.tiny import tiny_model

LONG = {"max_position_embeddings": 1024}
RING = 1024  # a capacity at which sliding layers get a ring
IDS = text(30)


def roll_back_at_every_depth(model, runner):
    """A block of drafts is read in one window as a target does, or one by one as an assistant does."""
    ids = text(300)
    expected, at = reference(model, ids), 0
    runner.reserve(1, RING)
    for one_by_one in (False, True):
        for right in range(MAX_DRAFTS + 1):
            tokens = ids[at : at + 1 + right] + text(MAX_DRAFTS - right, seed=at + 1)
            steps = [Window(0, at + depth, [token], 1, drafts=depth) for depth, token in enumerate(tokens)]
            windows = steps if one_by_one else [Window(0, at, tokens, len(tokens), drafts=MAX_DRAFTS)]
            logits = torch.cat([runner.step([window]) for window in windows])[: 1 + right]
            torch.testing.assert_close(logits, expected[at : at + 1 + right], atol=2e-4, rtol=2e-4)
            assert torch.equal(logits.argmax(1), expected[at : at + 1 + right].argmax(1))
            at += 1 + right


@pytest.mark.both_envs
@pytest.mark.parametrize("name", NEW_FAMILIES)
def test_logits_are_transformers_after_rejections_in_uneven_rows_past_the_window_and_after_a_reused_prefix(name):
    model = build(name, **LONG)
    runner = start(model, threads=2)
    check_against(model, runner, random.Random(1))
    roll_back_at_every_depth(model, runner)


@pytest.mark.parametrize("name", ["gemma4-e2b", "lfm3", "mixtral"])
def test_rings_give_transformers_logits_in_uneven_rows_and_after_a_reused_prefix(name):
    model = build(name, **LONG)
    check_against(model, start(model), random.Random(2), lengths=(700, 150, 29), tolerance=5e-4)


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "fault"),
    [
        ("qwen3_5", Window, "kept", property(lambda window: window.end - max(window.drafts - 2, 0))),
        ("qwen3_5", ConvolutionInputs, "ring", lambda cache, _: MAX_DRAFTS + cache.taps - 2),
        ("lfm2", ConvolutionInputs, "ring", lambda cache, _: MAX_DRAFTS + cache.taps - 2),
        ("gemma4-e2b", KeysAndValues, "copy", lambda *_: None),
        ("qwen3_5", Rows, "_copy", lambda *_: None),
    ],
    ids=["a draft is folded", "a short ring", "a short ring in LFM", "keys are not copied", "nothing is copied"],
)
def test_a_planted_fault_in_the_rollback_is_noticed(monkeypatch, name, owner, attribute, fault):
    monkeypatch.setattr(owner, attribute, fault)
    if owner is Window:
        monkeypatch.setattr(Cache, "earliest", lambda *_: 0)  # or the runner itself would object
    model = build(name, **LONG)
    with pytest.raises(AssertionError, match="not close"):
        roll_back_at_every_depth(model, start(model))
        check_against(model, start(model), random.Random(1))


@pytest.mark.parametrize("name", NEW_FAMILIES)
def test_quantized_logits_stay_close(name):
    model = build(name)
    for key, gains in model.named_parameters():
        if name.startswith("gemma4") and "q_norm" in key:
            gains /= 4  # it does not scale its scores, and random heads that sharp magnify any rounding
    expected = reference(model, IDS)
    # The median token, since rounding sends a few to other experts.
    differences = (read(start(model, quantize), IDS) - expected for quantize in ("int8", "int4"))
    errors = [(difference.norm(dim=1) / expected.norm(dim=1)).median() for difference in differences]
    assert 0 < errors[0] < 0.15
    assert errors[0] < errors[1] < 0.6


@pytest.mark.both_envs
@pytest.mark.parametrize("name", NEW_FAMILIES)
def test_weights_load_as_transformers_saves_them_and_as_it_holds_them(name, tmp_path):
    """Saved experts are a module each, and in memory they are stacked."""
    model = build(name)
    expected = read(start(model), IDS)
    model.save_pretrained(tmp_path)
    assert torch.equal(read(load(tmp_path), IDS), expected)
    save_file({key: value.clone() for key, value in model.state_dict().items()}, tmp_path / "model.safetensors")
    assert torch.equal(read(load(tmp_path), IDS), expected)


def test_mxfp4_experts_are_read_as_transformers_expands_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, dice = build("gpt_oss", intermediate_size=96), torch.Generator().manual_seed(0)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    tensors = {key: value.clone() for key, value in model.state_dict().items()}
    for key, stack in model.state_dict().items():
        if key.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=dice).byte()
            scales = torch.randint(119, 123, blocks.shape[:-1], generator=dice).byte()
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            stack.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, tmp_path / "model.safetensors")
    assert relative_error(read(load_expanded(tmp_path), IDS), reference(model, IDS)) < 1e-5
    runner = load(tmp_path)
    assert {op.numbers["format"] for op in runner._plan if op.numbers.get("expert_bytes")} == {Format.INT4_CODED}
    assert median_error(read(runner, IDS), reference(model, IDS)) < 0.02


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4-moe", "gpt_oss"])
def test_only_the_experts_that_a_token_chose_are_read(name):
    runner = start(build(name))
    expected, offsets, harmless = read(runner, [5]), Layout(runner._plan).offsets, 0
    operation = next(operation for operation in runner._plan if operation.numbers.get("expert_bytes"))
    for matrix in runner._packed.data[offsets[operation.weights] :][: operation.weights.nbytes].reshape(6, -1):
        whole, matrix[:] = matrix.copy(), 255  # NaN
        harmless += torch.equal(read(runner, [5]), expected)
        matrix[:] = whole
    assert harmless == 6 - operation.numbers["chosen"]


def test_layers_that_share_keys_have_no_cache_and_skip_the_prompt():
    runner = start(build("gemma4-e2b"))
    assert runner.cache_bytes(1, 64) == 2 * 64 * (16 + 16 + 32) * 4
    assert [op.numbers["wanted_only"] for op in runner._plan if op.kind == Kind.ATTEND] == [False] * 2 + [True] * 3


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (
            "granitemoehybrid",
            {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 72},
        ),
        ("gemma4_unified_text", {"sliding_window": 11, "global_head_dim": 32, "attention_k_eq_v": True}),
        ("lfm3", NEW_FAMILIES["lfm3"][1] | {"use_sandwich_norm": False, "use_attention_gate": False}),
        ("qwen3_5_text", NEW_FAMILIES["qwen3_5"][1] | {"attention_bias": True, "linear_conv_kernel_dim": 2}),
        ("qwen3_moe", NEW_FAMILIES["qwen3_moe"][1] | {"norm_topk_prob": True, "decoder_sparse_step": 3}),
    ],
)
def test_a_variant_gives_transformers_logits(family, config):
    model = tiny_model(family, attn_implementation="eager", **config)
    assert relative_error(read(start(model), IDS), reference(model, IDS)) < 1e-5


_VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 64}


@pytest.mark.parametrize(
    ("wrapper", "name", "vision"),
    [
        ("qwen3_5", "qwen3_5", _QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe", _QWEN_VISION),
        ("qwen3_vl", "qwen3", _QWEN_VISION | {"deepstack_visual_indexes": []}),
        ("gemma4", "gemma4-e2b", None),
        ("mistral3", "ministral3", _VISION | {"model_type": "pixtral"}),
        ("llava", "llama-3", _VISION | {"model_type": "clip_vision_model"}),
        ("lfm2_vl", "lfm2", _VISION | {"model_type": "siglip2_vision_model"}),
    ],
)
def test_the_text_model_of_a_wrapper_gives_the_wrappers_logits(wrapper, name, vision, tmp_path):
    inner = build(name)
    text_config = (
        inner.config.to_dict()
        | {"pad_token_id": 0}
        | ({"model_type": "qwen3_vl_text"} if wrapper == "qwen3_vl" else {})
    )
    tied = inner.config.tie_word_embeddings
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text_config, vision_config=vision, tie_word_embeddings=tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    model.model.language_model.load_state_dict(inner.model.state_dict())
    model.save_pretrained(tmp_path)
    assert any("language_model" in key for key in load_file(tmp_path / "model.safetensors"))
    for runner in (start(text_model(model)), load(tmp_path)):
        assert relative_error(read(runner, IDS), reference(model, IDS)) < 1e-5
