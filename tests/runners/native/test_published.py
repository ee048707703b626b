"""Checkpoints in the layouts and head sizes that are published, which `save_pretrained` of a tiny model lacks."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import gaudi_spec
from gaudi_spec.errors import UnsupportedError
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
from tests.support.tiny import greedy_reference
from tests.support.wrappers import save, wrapper

IDS = text(70)


def store_as_fp8(folder, block):
    """With one scale for each matrix, as in Ministral 3, or one for each block, as in Qwen's FP8 releases."""
    tensors, dice = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if "vis" not in name and name.endswith(("_proj.weight", "_proj"))]:
        *experts, outputs, inputs = tensors[name].shape
        grid = (*experts, outputs // block, inputs // block) if block else ()
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = ((torch.rand(grid, generator=dice) + 0.5) / 64).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "weight_block_size": block and [block, block]}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("qwen3_5_moe", {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("gemma4-e2b", {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8}),
    ],
)
def test_heads_of_the_published_sizes_give_transformers_logits(name, sizes):
    model = build(name, **sizes)
    assert relative_error(read(start(model), IDS), reference(model, IDS)) < 1e-3


def test_a_wrappers_language_model_that_was_saved_by_itself_is_native(tmp_path):
    """As after a fine-tune on text. Its config is the language model's, and its tensors keep the wrapper's names."""
    model = transformers.AutoModelForCausalLM.from_pretrained(save(wrapper("qwen3_5"), tmp_path / "whole"))
    assert relative_error(read(load(save(model, tmp_path / "text")), IDS), reference(model, IDS).detach()) < 1e-5


@pytest.mark.parametrize(("family", "block"), [("mistral3", None), ("qwen3_5", 16)])
def test_an_fp8_wrapper_is_what_transformers_expands_it_to(tmp_path, family, block):
    store_as_fp8(save(wrapper(family), tmp_path), block)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    assert relative_error(read(load_expanded(tmp_path), IDS), reference(model, IDS).detach()) < 1e-5
    assert median_error(read(load(tmp_path), IDS), reference(model, IDS).detach()) < 0.1
    answer = gaudi_spec.load(tmp_path, runner="torch", device="cpu").generate(IDS, max_new_tokens=4, ignore_eos=True)
    assert answer.token_ids == greedy_reference(model, IDS, 4)
    assert gaudi_spec.load(tmp_path).target.description.startswith("int8")


def test_fp8_experts_are_what_transformers_expands_them_to(tmp_path):
    store_as_fp8(save(build("qwen3_moe"), tmp_path), 8)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert relative_error(read(load_expanded(tmp_path), IDS), reference(model, IDS).detach()) < 1e-5


@pytest.mark.parametrize("inputs_first", [False, True])
def test_stacked_fp8_experts_get_their_scales(tmp_path, inputs_first):
    model = wrapper("qwen3_vl_moe")
    views = {name: w.mT if inputs_first and "experts" in name else w for name, w in model.state_dict().items()}
    save_file({name: view.contiguous() for name, view in views.items()}, save(model, tmp_path) / "model.safetensors")
    tensors = store_as_fp8(tmp_path, 8)
    for name, view in views.items():
        if (scales := tensors.get(f"{name}_scale_inv")) is not None:
            view.copy_(tensors[name].float() * torch.kron(scales.float(), torch.ones(8, 8)))
    assert relative_error(read(load_expanded(tmp_path), IDS), reference(model, IDS)) < 1e-5
    answer = gaudi_spec.load(tmp_path, runner="torch", device="cpu").generate(IDS, max_new_tokens=4, ignore_eos=True)
    assert answer.token_ids == greedy_reference(model, IDS, 4)


@pytest.mark.parametrize("scales", [None, torch.ones(3, 4), torch.ones(64), torch.ones(4, 4, dtype=torch.uint8)])
def test_fp8_weights_whose_scales_are_missing_or_of_another_kind_are_refused(tmp_path, scales):
    tensors = store_as_fp8(save(build("granite"), tmp_path), None)
    del tensors[name := "model.layers.0.self_attn.q_proj.weight_scale_inv"]
    save_file(tensors | ({} if scales is None else {name: scales}), tmp_path / "model.safetensors")
    with pytest.raises(UnsupportedError, match=r"cannot read (model\.)?layers\.0\.self_attn\.q_proj"):
        load(tmp_path)
