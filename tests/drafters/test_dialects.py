"""Configs and tensors as other programs publish them, and as people spoil them."""

import copy
import random
import shutil

import pytest
import torch
import transformers

import gaudi_spec
from gaudi_spec.decoding.sampling import host_sampler
from gaudi_spec.errors import InputError, UnsupportedError
from gaudi_spec.models.config import rope_type
from gaudi_spec.models.trained.dialects import is_trained_to_draft, read_drafter
from gaudi_spec.runners.native.trained.kinds import KINDS
from gaudi_spec.runners.torch.trained.layers import DrafterLayer, DrafterRope
from tests.support.drafters import LAYER, rewrite

IDS = "eagle_aux_hidden_state_layer_ids"
_SIZES = LAYER | {"vocab_size": 320, "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e6}
EAGLE = _SIZES | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 100}
DFLASH = _SIZES | {
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 2,
    "num_target_layers": 36,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 8,
    "block_size": 16,
    "dflash_config": {"mask_token_id": 7, "target_layer_ids": [1, 17, 33]},
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def read(stored, family="qwen3"):
    target = transformers.AutoConfig.for_model(family, **LAYER, vocab_size=320, num_hidden_layers=36)
    return read_drafter("drafter", stored, target)


@pytest.mark.parametrize(
    ("stored", "taps"),
    [
        (EAGLE, (2, 18, 33)),
        (EAGLE | {"eagle_config": {IDS: [1, 17, 32]}}, (2, 18, 33)),
        (EAGLE | {"eagle_config": {IDS: [2, 18, 33]}}, (2, 18, 33)),
        (EAGLE | {"eagle_config": {IDS: [24, 30, 36]}}, (24, 30, 36)),
        (EAGLE | {"eagle_config": {"use_aux_hidden_state": True}, IDS: [3, 18, 33]}, (3, 18, 33)),
        (DFLASH, (2, 18, 34)),
        (DFLASH | {"num_target_layers": 3}, (2, 18, 34)),
        (DFLASH | {"num_target_layers": 3, "target_num_hidden_layers": 36}, (2, 18, 34)),
    ],
)
def test_each_exporters_layer_numbers_give_its_taps(stored, taps):
    assert read(stored).taps == taps


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (EAGLE | {"architectures": ["PEagleDraftModel"]}, "of the kind.*PEagle"),
        (EAGLE | {"architectures": ["Gemma4Eagle3Model"]}, "of the kind.*Gemma4Eagle3"),
        (EAGLE | {"eagle_config": {"use_aux_hidden_state": False}}, "only the target's last state"),
        (EAGLE | {"norm_output": "false"}, "norm_output is 'false'"),
        (EAGLE | {"num_key_value_heads": 3}, "must divide"),
        (DFLASH | {"architectures": ["Gemma4DSparkModel"]}, "of the kind.*Gemma4DSpark"),
        (DFLASH | {"architectures": ["DominoDraftModel"]}, "of the kind.*Domino"),
        (DFLASH | {"projector_type": "domino"}, "projector_type is 'domino'"),
        (DFLASH | {"num_target_layers": 3, "target_num_hidden_layers": 40}, r"40 layers \(not 36\)"),
    ],
)
def test_a_config_that_only_resembles_a_known_kind_is_refused(stored, message):
    with pytest.raises(InputError, match=message):
        read(stored)


def test_z_labs_block_is_embedded_with_the_scale_of_a_gemma_target():
    assert [read(DFLASH, family).embedding_scale for family in ("qwen3", "gemma2")] == [1, 8]
    assert read(DFLASH | {"input_embedding_scale": 2}, "gemma2").embedding_scale == 2


def test_rope_is_read_under_its_older_key_and_multimodal_rope_is_plain():
    assert rope_type(read(DFLASH | {"rope_parameters": YARN}).config) == "yarn"
    assert rope_type(read(EAGLE | {"rope_scaling": {"type": "mrope", "mrope_section": [4, 4, 4]}}).config) == "default"


def test_the_heads_need_not_divide_the_hidden_size():
    spec = read(EAGLE | {"num_attention_heads": 6})
    layers = KINDS[type(spec)].describe(spec)
    assert (layers.hidden, layers.layers[0].mixer.head_size) == (64, 24)


def test_a_gemma_assistants_sizes_are_checked_too(case_named, tmp_path):
    case = case_named("gemma4")
    assistant = shutil.copytree(case.assistant, tmp_path / "drafter")
    rewrite(assistant, lambda config: config | {"text_config": config["text_config"] | {"num_key_value_heads": 0}})
    with pytest.raises(InputError, match="num_key_value_heads is 0"):
        gaudi_spec.load(case.target, str(assistant), runner="torch")


def test_a_spoiled_config_is_refused_in_one_line_or_both_runners_can_build_its_layers():
    dice, accepted = random.Random(0), 0
    junk = [None, -1, 0, 3, 2.5, 10**12, float("nan"), True, "", "8", [], [0.5], ["a"], {}, {"type": "new"}]
    second = {"architectures": ["DFlash2DraftModel"], "conv_group_size": 16, "output_multiplier": 2}
    sound = [EAGLE | {"eagle_config": {IDS: [1, 2, 3]}, "rope_scaling": YARN}, DFLASH, DFLASH | second]
    pard = {"model_type": "qwen2", "vocab_size": 320, "pard_token": 7, "pard2": True, "pard2_target_layers": [-1, -8]}
    sound.append(_SIZES | pard | {"num_hidden_layers": 2, "pard2_target_dim": 2 * _SIZES["hidden_size"]})
    for _ in range(600):
        stored = copy.deepcopy(dice.choice(sound))
        places = [(some, key) for some in (stored, *stored.values()) if isinstance(some, dict) for key in some]
        some, key = dice.choice(places)
        some[key] = dice.choice(junk)
        if not is_trained_to_draft(stored):
            continue
        try:
            spec = read(stored)
            with torch.device("meta"):
                DrafterLayer(spec.config, spec.config.hidden_size)
            DrafterRope(spec.config)
            KINDS[type(spec)].describe(spec)
        except (InputError, UnsupportedError) as error:
            assert "\n" not in str(error)
        else:
            accepted += 1
            assert all(type(tap) is int and -1 <= tap <= 36 for tap in spec.taps)
    assert 0 < accepted < 300


def _with_mtp_in_fp8(source, folder, scales):
    """`scales` is "stored", "applied" (so the weights are ordinary floats) or "lost"."""

    def change(stored):
        dice = torch.Generator().manual_seed(0)
        for name in sorted(name for name in stored if name.startswith("mtp.") and "_proj" in name):
            *experts, outputs, inputs = stored[name].shape
            levels = (stored[name] * 64).to(torch.float8_e4m3fn)
            grid = (torch.rand((*experts, outputs // 4, inputs // 4), generator=dice) + 0.5) / 64
            spread = grid.repeat_interleave(4, -1).repeat_interleave(4, -2)
            stored[name] = levels.float() * spread if scales == "applied" else levels
            if scales == "stored":
                stored[f"{name}_scale_inv"] = grid
        return stored

    target = shutil.copytree(source, folder / scales)
    rewrite(target, tensors=change)
    return str(target)


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_an_fp8_mtp_layer_is_expanded_with_its_scales_or_refused(runner, case_named, tmp_path, monkeypatch, caplog):
    seen, guess = [], host_sampler.guess
    monkeypatch.setattr(host_sampler, "guess", lambda scores, *rest: seen.append(scores.copy()) or guess(scores, *rest))

    def draft_logits(scales):
        target = _with_mtp_in_fp8(case_named("mtp-moe").target, tmp_path, scales)
        engine = gaudi_spec.load(target, "mtp", runner=runner, assistant_quantize="none")
        engine.generate([9, 10, 11], num_assistant_tokens=2, max_new_tokens=5, ignore_eos=True, prompt_lookup=False)
        return torch.from_numpy(seen[-1])

    rounding = 0.1 if runner == "native" else 1e-4  # to int8
    torch.testing.assert_close(draft_logits("stored"), draft_logits("applied"), atol=rounding, rtol=0)
    assert "not used" not in caplog.text
    with pytest.raises(InputError, match="float8"):
        draft_logits("lost")
