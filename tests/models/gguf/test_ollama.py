"""Files as Ollama's converter writes them give what llama.cpp's do."""

import numpy as np
import pytest
import torch

import gaudi_spec
from gaudi_spec.errors import InputError
from gaudi_spec.models.gguf import naming
from tests.runners.native.rig import build, load, read, scaling, text
from tests.support.gguf_files import contents, write
from tests.support.tiny import VOCAB_SIZE

TOWER = {"v.patch_embd.weight": np.ones((4, 4), np.float32), "mm.0.weight": np.ones(4, np.float32)}


def replaced(values, *pairs):
    for old, new in pairs:
        values = {key.replace(old, new): value for key, value in values.items()}
    return values


def gemma3(metadata, tensors):
    unsaid = ("epsilon", "rope.", "chat_template")
    metadata = {key: value for key, value in metadata.items() if not any(map(key.count, unsaid))}
    for key, last in (("tokens", "<image_soft_token>"), ("token_type", 4)):
        metadata[f"tokenizer.ggml.{key}"] = [*metadata[f"tokenizer.ggml.{key}"], last]
    return metadata | {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 1}, tensors | TOWER


def gpt_oss(metadata, tensors):
    metadata = {
        key: value
        for key, value in metadata.items()
        if not key.endswith(("scaling.type", "expert_feed_forward_length"))
    }
    own = {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    names = ("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm")
    return replaced(metadata, ("gpt-oss.", "gptoss.")) | own, replaced(tensors, *names)


def qwen3_5(metadata, tensors):
    own = {"attention.head_count_kv": [0, 0, 2, 0], "ssm.v_head_reordered": True, "rope.mrope_interleaved": True}
    extra = TOWER | {"mtp.fc.weight": np.ones((4, 4), np.float32)}
    return metadata | {f"qwen35.{key}": value for key, value in own.items()}, replaced(
        tensors, ("dt.bias", "dt")
    ) | extra


CASES = {
    "gemma-3": (gemma3, {"max_position_embeddings": 131072, "query_pre_attn_scalar": 40}),
    "gpt_oss": (gpt_oss, scaling("yarn", factor=8.0, original_max_position_embeddings=32, truncate=False)),
    "qwen3_5": (qwen3_5, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_ollamas_file_gives_the_logits_of_llama_cpps(tmp_path, name, caplog):
    convert, config = CASES[name]
    usual = contents(build(name, vocab_size=VOCAB_SIZE, **config))
    files = write(tmp_path / "usual.gguf", *usual), write(tmp_path / "sha256-0a", *convert(*usual))
    assert torch.equal(*(read(load(file), text(40)) for file in files))
    assert "not read" not in caplog.text
    if name == "gemma-3":
        chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
        turns = "user\ns\n\nu", "model\na", "user\nu"
        expected = "".join(f"<start_of_turn>{turn}<end_of_turn>\n" for turn in turns) + "<start_of_turn>model\n"
        tokenizer = gaudi_spec.load(files[1], threads=1).tokenizer
        assert tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) == expected


def test_a_drafter_is_no_model_and_belongs_only_to_the_one_that_it_is_named_after():
    files = ["gpt-oss-20b-MXFP4.gguf", *(f"eagle3-gpt-oss-20b-{quant}.gguf" for quant in ("BF16", "Q8_0"))]
    files += ["dflash-my-gpt-oss-20b-Q8_0.gguf", "mtp-gpt-oss-20b-heretic-Q8_0.gguf"]
    assert naming.choose("repo", files, None) == files[0]
    assert naming.choose("repo", files, files[1]) == files[1]
    assert naming.drafters_beside(files[0], files) == [files[2], files[1]]
    assert naming.drafters_beside("gpt-oss-20b.i1-Q4_K_M.gguf", files) == [files[2], files[1]]
    with pytest.raises(InputError, match="no Q8_0 files"):
        naming.choose("repo", files, "Q8_0")
