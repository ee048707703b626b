"""Against llama.cpp itself, where LLAMA_CPP names a checkout: its converter, and its vocabularies' test cases."""

import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import gaudi_spec
from gaudi_spec.models.checkpoint import open_checkpoint
from gaudi_spec.models.gguf.reader import read as read_file
from gaudi_spec.models.gguf.tokenizer import Vocabulary
from gaudi_spec.models.tensors import ExpandedTensors
from gaudi_spec.options import LoadOptions
from tests.runners.native.rig import build, load, read, reference, relative_error, scaling, text
from tests.support.drafters import mtp
from tests.support.tiny import VOCAB_SIZE, greedy_reference, tiny_tokenizer
from tests.support.wrappers import wrapper

CHECKOUT = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP names no checkout of llama.cpp")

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
