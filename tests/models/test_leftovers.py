"""Every tensor of a checkpoint is read, known to be harmless, or refused by name."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import gaudi_spec
from gaudi_spec.errors import GaudiSpecError
from tests.runners.native.rig import load_expanded, read, reference, relative_error
from tests.support.tiny import greedy_reference, tiny_checkpoint, tiny_model

pytestmark = pytest.mark.both_envs
IDS = [5, 6, 7, 40, 41]
QUERIES = "model.layers.1.self_attn.q_proj"


def rewrite(folder, tensors, **config):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def tokens(folder, runner):
    engine = gaudi_spec.load(folder, runner=runner, device="cpu", threads=1)
    return engine.generate(IDS, max_new_tokens=6, ignore_eos=True).token_ids


LAYOUTS = {  # the shape of a matrix's scales, and the config's settings
    "a matrix, unannounced": (lambda rows, columns: (), None),
    "a matrix, AutoFP8": (lambda rows, columns: (1,), {"quant_method": "fp8", "activation_scheme": "static"}),
    "a matrix, ModelOpt": (lambda rows, columns: (), {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "an output, ModelOpt": (lambda rows, columns: (rows,), {"quant_method": "modelopt"}),
    "an output, FBGEMM": (lambda rows, columns: (rows, 1), {"quant_method": "fbgemm_fp8"}),
    "a block": (lambda rows, columns: (rows // 16, columns // 16), {"quant_method": "fp8"}),
    "a block, ModelOpt": (lambda rows, columns: (rows // 16, 1, columns // 16, 1), {"quant_method": "modelopt"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp8_gets_its_weight_scale_on_every_runner(tmp_path, layout):
    shape, settings = LAYOUTS[layout]
    model, stored, dice = tiny_model(), {}, torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            levels, scales = (
                (weight * 64).to(torch.float8_e4m3fn),
                (torch.rand(shape(*weight.shape), generator=dice) + 0.5) / 64,
            )
            stored |= {name: levels, f"{name}_scale": scales, name.replace("weight", "input_scale"): torch.tensor(0.1)}
            grid = scales.reshape(len(scales) if scales.ndim else 1, -1)
            block = torch.ones(len(weight) // len(grid), weight.shape[1] // grid.shape[1])
            weight.copy_(levels.float() * torch.kron(grid, block))
    tiny_checkpoint(tmp_path)
    rewrite(tmp_path, stored, **({"quantization_config": settings} if settings else {}))
    assert relative_error(read(load_expanded(tmp_path), IDS), reference(model, IDS)) < 1e-5
    assert tokens(tmp_path, "torch") == tokens(tmp_path, "stock") == greedy_reference(model, IDS, 6)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2])
def test_fp8_that_has_lost_its_scales_is_refused(tmp_path, dtype):
    model, name = tiny_model(), f"{QUERIES}.weight"
    levels = (model.state_dict()[name] * 64).to(dtype)
    model.state_dict()[name].copy_(levels.float() / 64)
    tiny_checkpoint(tmp_path)
    rewrite(tmp_path, {name: levels}, quantization_config={"quant_method": "fp8"})
    with pytest.raises(GaudiSpecError, match=f"{name} in FP8, but not its scales"):
        tokens(tmp_path, "auto")
    rewrite(tmp_path, {f"{name}_scale": torch.tensor(1 / 64)})
    assert relative_error(read(load_expanded(tmp_path), IDS), reference(model, IDS)) < 1e-5
    assert tokens(tmp_path, "torch") == greedy_reference(model, IDS, 6)


@pytest.mark.parametrize("runner", ["auto", "native", "torch", "stock"])
@pytest.mark.parametrize(
    "name",
    [
        f"{QUERIES}.bias",
        f"{QUERIES}.weight_scale",
        f"{QUERIES}.pre_quant_scale",
        f"{QUERIES}.lora_A.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
    ],
)
def test_a_tensor_that_would_be_dropped_is_refused_by_name(tmp_path, name, runner):
    tiny_checkpoint(tmp_path)
    rewrite(tmp_path, {name: torch.ones(64)})
    with pytest.raises(GaudiSpecError, match=name.removeprefix("model.").removesuffix("_scale")):
        tokens(tmp_path, runner)


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_tensors_that_leave_the_text_alone_are_passed_over(tmp_path, runner):
    harmless = ["mtp.fc.weight", "v_head.summary.weight", "model.layers.2.eh_proj.weight", "model.visual.proj.weight"]
    harmless += [
        f"model.layers.0.self_attn.{name}" for name in ("rotary_emb.inv_freq", "k_scale", "k_proj.input_scale")
    ]
    tiny_checkpoint(tmp_path)
    tensors = {name: torch.ones(4) for name in harmless} | {f"{QUERIES}.bias": torch.zeros(64)}
    rewrite(tmp_path, tensors, num_nextn_predict_layers=1)
    assert tokens(tmp_path, runner) == greedy_reference(tiny_model(), IDS, 6)


EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
}


@pytest.mark.parametrize("runner", ["auto", "torch"])
@pytest.mark.parametrize("family", EXPERTS)
@pytest.mark.parametrize(
    ("old", "new", "named"),  # the last expert's tensors get new names, and keep the old unless they are to lack
    [
        (r"\.3\.", ".4.", r"no place for, such as \S*experts\.4\."),
        (r"\.3\.(down_proj|w2)", r".40.\1", r"no place for, such as \S*experts\.40\."),
        (r"\.3\.(down_proj|w2)", ".3.novel", r"no place for, such as \S*experts\.3\.novel"),
        (r"\.3\.(down_proj|w2).*", ".down_proj", r"no place for, such as \S*experts\.down_proj"),
        (r"\.3\.", ".4.", r"lacks 3 .*experts\.3\."),
        (r".*\.3\.(down_proj|w2)", "v_head", r"lacks 1 .*experts\.3\."),
    ],
)
def test_an_expert_too_many_or_too_few_is_refused_by_name(tmp_path, family, old, new, named, runner):
    tiny_checkpoint(tmp_path, family, **EXPERTS[family])
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if "layers.1." in name and re.search(old, name)]:
        tensors[re.sub(old, new, name)] = tensors.pop(name) if named.startswith("lacks") else tensors[name].clone()
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(GaudiSpecError, match=named):
        tokens(tmp_path, runner)


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="it keeps experts apart")
def test_a_stack_of_too_many_experts_is_refused_by_name(tmp_path):
    tiny_checkpoint(tmp_path, "gpt_oss", num_local_experts=4)
    rewrite(tmp_path, {"model.layers.1.mlp.experts.down_proj": torch.ones(5, 96, 64)})
    with pytest.raises(GaudiSpecError, match=r"layers.1.mlp.experts.down_proj is \[5, 96, 64\], but config.json"):
        tokens(tmp_path, "auto")
