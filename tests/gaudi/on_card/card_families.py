"""Each family in HPU graphs, in optimum-habana's class where that is right, against transformers on the host."""

import random

import pytest
import torch

from gaudi_spec.gaudi.classes import unpatched_class
from tests.gaudi.on_card.models import PROMPTS, check_pages_against, load
from tests.support.slots import check_against
from tests.support.tiny import DISTILGPT2, GPT2, SMOL_135M, SMOL_360M, greedy_reference

pytestmark = [pytest.mark.gaudi_env, pytest.mark.usefixtures("no_warm_up")]
OPTIMIZED = ["llama", "llama-3", "mistral", "qwen2", "qwen3", "falcon", "falcon-40b", "gemma2", "gemma3"]
UNPATCHED = ["gpt2", "opt", "gpt_neox", "mixtral", "qwen3_moe", "llama-linear", "qwen2-sliding", "phi3-longrope"]


@pytest.mark.parametrize("name", OPTIMIZED + UNPATCHED)
def test_uneven_rows_with_drafts_give_transformers_greedy_tokens(checkpoint, name, caplog):
    folder, reference = checkpoint(name)
    engine = load(folder)
    assert "SELF-CHECK FAILED" not in caplog.text
    owner = "optimum-habana's" if name in OPTIMIZED else "transformers'"
    assert engine.target.description == f"float32, HPU graphs, {owner} class"
    assert engine.target.module.reads_pages == ("falcon" not in name)
    tables = [name for name, _ in engine.target.model.named_buffers() if name.endswith("_cos_cached")]
    assert any(".0." in table for table in tables) == (name in OPTIMIZED)
    assert not any(".1." in table for table in tables)  # the second layer reads the first one's
    check_against(reference, engine.target, random.Random(0), lengths=(64, 30))

    engine.reset()
    answers = engine.generate(PROMPTS[:2], batch_size=2, max_new_tokens=14, ignore_eos=True, prompt_lookup=True)
    assert [answer.token_ids for answer in answers] == [greedy_reference(reference, ids, 14) for ids in PROMPTS[:2]]


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "falcon", "gemma2"])
def test_flash_attention_gives_the_same_logits(checkpoint, name, caplog):
    folder, reference = checkpoint(name)
    engine = load(folder, use_flash_attention=True, flash_attention_recompute=True, flash_attention_causal_mask=True)
    assert "optimum-habana" in engine.target.description
    assert ("--use_flash_attention is not used" in caplog.text) == (name == "gemma2")
    check_against(reference, engine.target, random.Random(1), lengths=(40,))


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gpt2", "opt", "gpt_neox"])
def test_pages_give_transformers_logits(checkpoint, name):
    folder, reference = checkpoint(name, max_position_embeddings=512)
    runner = load(folder, use_flash_attention=name == "llama").target
    check_pages_against(reference, runner)


@pytest.mark.real_model
@pytest.mark.parametrize(("target", "assistant"), [(SMOL_360M, SMOL_135M), (GPT2, DISTILGPT2)])
def test_real_pairs_give_transformers_greedy_tokens(target, assistant):
    engine = load(target, assistant)
    ids = engine.prompts.encode("Alan Turing theorized that computers would one day become")
    answer = engine.generate(ids, max_new_tokens=16, ignore_eos=True, num_assistant_tokens=3)
    assert 0 < answer.accepted < answer.drafted
    family = engine.target.model.config.model_type
    engine.close()
    with torch.no_grad():  # greedy tokens are the argmax of one uncached pass over themselves
        logits = unpatched_class(family).from_pretrained(target)(torch.tensor([ids + answer.token_ids])).logits
    assert logits[0, len(ids) - 1 : -1].argmax(-1).tolist() == answer.token_ids
