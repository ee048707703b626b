"""Checkpoints that are quantized already, on the native runner."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import gaudi_spec
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.models.quantized.schemes import obstacle
from gaudi_spec.models.quantized.tensors import QuantizedTensors
from gaudi_spec.runners.native.abi import Format
from tests.runners.native.rig import build, load, load_expanded, median_error, read, text
from tests.support.quantized import (
    awq,
    compressed_settings,
    gptq,
    int_quantized,
    pack_quantized,
    quantize_folder,
    rounded,
    words,
)
from tests.support.tiny import tiny_checkpoint
from tests.support.wrappers import save, wrapper

IDS = text(30)
GPTQ, AWQ = (
    {"quant_method": "gptq", "bits": 4, "group_size": 32},
    {"quant_method": "awq", "group_size": 32, "version": "GEMM"},
)
ASYMMETRIC = {"symmetric": False}
CASES = {  # the layout, the config's settings, the rounding, and the format that comes of it
    "gptq": (gptq, GPTQ, {}, Format.INT4),
    "gptq, asymmetric": (gptq, GPTQ, ASYMMETRIC, Format.INT4_SHIFTED),
    "gptq, v2": (partial(gptq, version=2), GPTQ | {"checkpoint_format": "gptq_v2"}, ASYMMETRIC, Format.INT4_SHIFTED),
    "gptq, act-order": (gptq, GPTQ, {"shuffled": True}, Format.INT8),
    "gptq, 8 bits": (gptq, GPTQ, {"bits": 8, **ASYMMETRIC}, Format.INT8),
    "gptq, 3 bits": (gptq, GPTQ, {"bits": 3, **ASYMMETRIC}, Format.INT8),
    "awq": (awq, AWQ, ASYMMETRIC, Format.INT4_SHIFTED),
    "w4": (pack_quantized, compressed_settings(), {}, Format.INT4),
    "w4, a short group": (pack_quantized, compressed_settings(group_size=64), {"size": 64}, Format.INT4),
    "w4, small groups": (pack_quantized, compressed_settings(group_size=16), {"size": 16}, Format.INT8),
    "w4, asymmetric": (pack_quantized, compressed_settings(**ASYMMETRIC), ASYMMETRIC, Format.INT4_SHIFTED),
    "w4, act-order": (pack_quantized, compressed_settings(), {"shuffled": True}, Format.INT8),
    "w8": (int_quantized, compressed_settings("int-quantized", group_size=None), {"bits": 8, "size": 96}, Format.INT8),
}


def check(folder, case):
    layout, settings, rounding, format = CASES[case]
    plain = shutil.copytree(folder, folder.with_name("plain"))
    save_file(quantize_folder(folder, layout, settings, **rounding), plain / "model.safetensors")
    expected, runner = read(load(plain), IDS), load(folder)
    assert torch.equal(read(load_expanded(folder), IDS), expected)
    assert {op.numbers["format"] for op in runner._plan if "_proj." in str(op.weights)} == {format}
    assert median_error(read(runner, IDS), expected) < 0.05


@pytest.mark.both_envs
@pytest.mark.parametrize("case", CASES)
def test_a_layout_gives_the_weights_that_it_stands_for(case, tmp_path):
    tiny_checkpoint(tmp_path / "model")
    check(tmp_path / "model", case)


def test_experts_and_wrappers_keep_their_four_bits(tmp_path):
    build("qwen3_moe", moe_intermediate_size=32).save_pretrained(tmp_path / "experts" / "model")
    check(tmp_path / "experts" / "model", "awq")
    check(save(wrapper("mistral3"), tmp_path / "wrapper" / "model"), "w4")


def test_a_quantized_checkpoint_is_the_target_or_the_assistant_with_no_further_package(tmp_path, tiny_target):
    tiny_checkpoint(tmp_path)
    quantize_folder(tmp_path, gptq, GPTQ)
    for target, assistant in ((tmp_path, tiny_target), (tiny_target, tmp_path)):
        engine = gaudi_spec.load(target, assistant, device="cpu", threads=1)
        assert engine.target.name == engine.assistant.name == "native"
        plain, drafted = (
            engine.generate(IDS, max_new_tokens=20, ignore_eos=True, num_assistant_tokens=n) for n in (0, 3)
        )
        assert drafted.token_ids == plain.token_ids and drafted.accepted


def test_a_zero_of_0_in_gptqs_first_format_has_borrowed_from_its_neighbour():
    matrix = rounded(torch.randn(8, 32), symmetric=False)
    matrix.zeros[2] = 0
    tensors = gptq(matrix) | {"qzeros": words(matrix.zeros.T, 4) - 0x11111111}
    assert torch.equal(QuantizedTensors(tensors, GPTQ)["weight"].floats(), matrix.weights)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (compressed_settings("marlin-24"), "marlin-24"),
        (compressed_settings(num_bits=3), "3-bit"),
        (compressed_settings() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (compressed_settings() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (compressed_settings() | {"config_groups": 7}, "cannot be read"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ],
)
def test_a_variant_that_would_be_misread_is_refused(settings, named):
    assert named in obstacle(settings, "llama")


@pytest.mark.parametrize("case", ["gptq, act-order", "awq", "w4, asymmetric", "w8"])
def test_a_tensor_that_is_missing_or_misshapen_is_an_error_and_never_another_model(case, tmp_path):
    layout, settings, rounding, _ = CASES[case]
    tiny_checkpoint(tmp_path)
    quantize_folder(tmp_path, layout, settings | {"desc_act": "act-order" in case}, **rounding)
    whole = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    changes = [lambda t: None, lambda t: t[:-1], lambda t: t[None], lambda t: t.bool(), lambda t: torch.cat([t, t], -1)]
    for name in (name for name in whole if "layers.1.mlp.down_proj" in name):
        for change in changes:
            changed = {
                key: one.contiguous() for key, one in (whole | {name: change(whole[name])}).items() if one is not None
            }
            save_file(changed, tmp_path / "model.safetensors")
            with pytest.raises(GaudiSpecError, match=r"layers\.1\.mlp\.down_proj"):
                gaudi_spec.load(tmp_path, device="cpu", threads=1)
