"""Against llama.cpp itself, which tests/models/make_oracles.sh fetches: its converter, and its vocabularies' cases."""

import json
import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import gaudi_spec
from gaudi_spec.errors import InputError
from gaudi_spec.models.checkpoint import open_checkpoint
from gaudi_spec.models.gguf.reader import read as read_file
from gaudi_spec.models.gguf.tokenizer import Vocabulary
from gaudi_spec.models.quantized.matrix import FP4
from gaudi_spec.models.tensors import ExpandedTensors
from gaudi_spec.options import LoadOptions
from tests.runners.native.rig import build, load, load_expanded, read, reference, relative_error, scaling, text
from tests.support.drafters import gemma4, mtp, qwen3_target, rewrite
from tests.support.random_drafters import drafts_of, random_drafter, same_drafts
from tests.support.tiny import VOCAB_SIZE, greedy_reference, tiny_tokenizer
from tests.support.wrappers import wrapper

CHECKOUT = Path(os.environ.get("ORACLES", ""), "llama.cpp")
pytestmark = pytest.mark.oracles

_LLAMA3 = scaling(
    "llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192
)
_SIXTH_IS_FULL = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
_MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3, "rope_theta": 1e6}
# What differs from the rig's model is what a GGUF file cannot say.
CASES = {
    **{name: {} for name in ("smollm2", "open-llama", "vicuna-16k", "qwen3", "phi-3", "phi-4-mini", "granite")},
    **{name: {} for name in ("qwen3_5", "qwen3_5_moe", "gemma4-e2b", "gemma4-dense", "gemma4-moe", "olmo3", "lfm3")},
    **{name: {} for name in ("open-llama-fused", "qwen3_5_moe-fused")},
    "llama-3": _LLAMA3 | {"max_position_embeddings": 131072},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2.5": {"use_sliding_window": False},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gpt_oss": scaling("yarn", factor=8.0, original_max_position_embeddings=32, truncate=False),
    "lfm2": {"conv_bias": False},
    "gemma-2": {"query_pre_attn_scalar": 16},
    "gemma-3": {"query_pre_attn_scalar": 40, **_SIXTH_IS_FULL},
    "smollm3": {"use_sliding_window": False},
    "ministral3": {
        "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, **_MSCALE}
    },
}
WRAPPERS = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
MTP = ("qwen3_5", "qwen3_5_moe")
DRAFTERS = {"eagle3": "LlamaForCausalLMEagle3", "dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}
DRAFTERS |= {"dspark": "Qwen3DSparkModel", "gemma4-assistant": None}
NVFP4 = {
    "llama-3": {"intermediate_size": 128, "rope_scaling": None},
    "qwen3_moe": CASES["qwen3_moe"] | {"moe_intermediate_size": 64},
}


def save_drafter(source, kind, folder):
    """In the dialects that the converter reads. Its target is in `source`."""
    if not DRAFTERS[kind]:
        Path(gemma4(source, ordered=False).assistant).rename(folder)
        rewrite(folder, lambda config: config | {"text_config": config["text_config"] | {"architectures": None}})
        tiny_tokenizer().save_pretrained(folder)
        return
    target, _ = qwen3_target(source)
    random_drafter(
        folder, kind, target.config, (1, 3, 5), draft_vocab_size=160 if kind in ("eagle3", "dspark") else None
    )
    tiny_tokenizer().save_pretrained(folder)
    stored = json.loads((folder / "config.json").read_text())
    config = stored["transformer_layer_config"] | {"architectures": [DRAFTERS[kind]], "rms_norm_eps": 1e-6}
    config |= {"max_position_embeddings": 256, "rope_theta": 5e4, "draft_vocab_size": stored["draft_vocab_size"]}
    block = {"target_layer_ids": [0, 2, 4], "mask_token_id": 7, "block_size": 5}
    config |= {
        "eagle3": {"model_type": "llama", "eagle_aux_hidden_state_layer_ids": [1, 3, 5], "norm_before_residual": True},
        "dflash": {"dflash_config": block, "use_sliding_window": True, "sliding_window": 9}
        | {"layer_types": ["sliding_attention"]},
        "dflash2": {
            "dflash_config": block
            | {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 6, "selector_top_k": 4}
        },
        "dspark": block | {"markov_rank": 6, "enable_confidence_head": True},
    }[kind]
    lacks = ("joint_proj", "q_norm", "k_norm")[: 3 if kind == "eagle3" else 1]
    rewrite(folder, lambda _: config, lambda own: {name: own[name] for name in own if not any(map(name.count, lacks))})


def save_nvfp4(folder, name):
    """As ModelOpt saves it. Beside it lies the model that it stands for."""
    build(name, vocab_size=VOCAB_SIZE, **NVFP4[name]).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    plain, dice = shutil.copytree(folder, folder.parents[1] / folder.name), torch.Generator().manual_seed(0)
    floats, stored = load_file(plain / "model.safetensors"), {}
    for key, weight in floats.items():
        stored[key] = weight
        if key.endswith("_proj.weight") and weight.shape[1] % 64 == 0:
            codes = torch.randint(16, weight.shape, generator=dice, dtype=torch.uint8)
            scales = (torch.rand(len(weight), weight.shape[1] // 16, generator=dice) + 1).to(torch.float8_e4m3fn)
            factor = 0.02 + 0.03 * torch.rand((), generator=dice)
            floats[key] = torch.tensor(FP4)[codes.int()] * scales.float().repeat_interleave(16, 1) * factor
            stored |= {key: codes[:, ::2] | codes[:, 1::2] << 4, f"{key}_scale": scales, f"{key}_scale_2": factor}
            stored[key.replace("weight", "input_scale")] = torch.tensor(0.3)
    rewrite(plain, tensors=lambda _: floats)
    settings = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    rewrite(folder, lambda config: config | settings, lambda _: stored)


def model_of(name):
    if name in WRAPPERS:
        return wrapper(name)
    return build(name.removesuffix("-fused"), vocab_size=VOCAB_SIZE, **CASES[name])


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for name in (*CASES, *WRAPPERS):
        model_of(name).save_pretrained(folder := root / name)
        tiny_tokenizer().save_pretrained(folder)
    published = {name: w.mT if "experts" in name else w for name, w in model_of(WRAPPERS[-1]).state_dict().items()}
    save_file({name: w.contiguous() for name, w in published.items()}, root / WRAPPERS[-1] / "model.safetensors")
    for family in MTP:
        Path(mtp(root.parent / f"source of {family}", family).target).rename(root / f"{family}-mtp")
        shutil.copytree(root / f"{family}-mtp", root / f"{family}-only-mtp")
    for kind in DRAFTERS:
        save_drafter(root.parent / kind, kind, root / kind)
    for name in NVFP4:
        save_nvfp4(root / f"{name}-nvfp4", name)
    subprocess.run([sys.executable, Path(__file__).with_name("convert.py"), CHECKOUT, *root.iterdir()], check=True)
    return root


@pytest.mark.parametrize("name", [*CASES, *WRAPPERS])
def test_a_converted_model_gives_the_logits_of_the_original(converted, name, caplog):
    model, ids, file = model_of(name), text(90), converted / name / "model.gguf"
    assert relative_error(read(load(file), ids), reference(model, ids)) < 1e-4
    answer = gaudi_spec.load(file, runner="torch", device="cpu").generate(ids[:9], max_new_tokens=4, ignore_eos=True)
    assert answer.token_ids == greedy_reference(model, ids[:9], 4)
    assert "not read" not in caplog.text


@pytest.mark.parametrize("family", MTP)
def test_an_mtp_layer_comes_back_as_it_was(converted, family):
    file = converted / f"{family}-mtp" / "model.gguf"
    original = {name: one for name, one in load_file(file.with_name("model.safetensors")).items() if "mtp." in name}
    restored = ExpandedTensors(open_checkpoint(str(file), LoadOptions()).gguf.mtp, False, torch.float32)
    torch.testing.assert_close(dict(restored), original)
    for runner in ("native", "torch"):
        engine = gaudi_spec.load(file, "auto", runner=runner, device="cpu")
        assert engine.assistant.description.startswith("MTP")


@pytest.mark.parametrize("name", NVFP4)
def test_nvfp4_gets_the_scale_of_each_matrix_and_expert(converted, name):
    file, plain = converted / f"{name}-nvfp4" / "model.gguf", converted.parent / f"{name}-nvfp4"
    assert any(key.endswith(".scale") for key in read_file([file])[1])
    assert relative_error(read(load_expanded(file), text(40)), read(load(plain), text(40))) < 1e-4


@pytest.mark.parametrize("kind", [*DRAFTERS, *(f"{family}-only-mtp" for family in MTP)])
def test_a_converted_drafter_drafts_as_the_original_does(converted, kind, caplog):
    folder, prompts = converted / kind, [text(20), text(9, 1)]
    pair = (converted.parent / kind / "target", folder) if kind in DRAFTERS else (folder, "mtp")
    original, ours = (
        drafts_of(gaudi_spec.load(pair[0], assistant, assistant_quantize="none", threads=1), prompts)
        for assistant in (pair[1], folder / "model.gguf")
    )
    assert ours[0] == original[0] and same_drafts(ours[1], original[1])
    assert "not used" not in caplog.text


def test_auto_finds_the_drafter_that_is_named_after_the_model(converted, tmp_path):
    shutil.copy(converted / "qwen3_5" / "model.gguf", tmp_path / "Tiny-3.5-F32.gguf")
    drafter = Path(shutil.copy(converted / "qwen3_5-only-mtp" / "model.gguf", tmp_path / "mtp-Other-Tiny-3.5-F32.gguf"))
    assert gaudi_spec.load(tmp_path, "auto", threads=1).assistant is None
    drafter = drafter.rename(tmp_path / "mtp-Tiny-3.5-Q8_0.gguf")
    assert gaudi_spec.load(tmp_path, "auto", threads=1).assistant.description.startswith("MTP")
    with pytest.raises(InputError, match="is a trained drafter"):
        gaudi_spec.load(drafter)


@pytest.mark.parametrize(
    "name", ["gpt-2", "starcoder", "refact", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4"]
)
def test_a_vocabulary_gives_llama_cpps_tokens(name):
    file = CHECKOUT / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Vocabulary(read_file([file])[0]).tokenizer()
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{file}.out").read_text().splitlines()
    for sample, line in zip(texts, lines, strict=False):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", sample):
            continue  # the model's own tokenizer normalizes, and llama.cpp does not
        assert tokenizer.encode(sample, add_special_tokens=False) == [*map(int, line.split())], sample
        assert tokenizer.decode([*map(int, line.split())]) == sample
