"""Qwen4 and the hybrids of Mamba-2 against transformers. test_invariance.py has their windows and trees."""

import random

import pytest
import torch

import gaudi_spec
from tests.runners.native.rig import build, load, median_error, read, reference, start, text
from tests.support.families import NATIVE_ONLY, new_checkpoint
from tests.support.slots import check_against
from tests.support.tiny import greedy_reference

IDS = text(30)


@pytest.mark.parametrize("name", NATIVE_ONLY)
def test_logits_are_transformers_after_rejections_in_uneven_rows_and_after_a_reused_prefix(name):
    model = build(name)
    check_against(model, start(model, threads=2), random.Random(1), lengths=(150, 38, 29), tolerance=5e-4)


@pytest.mark.parametrize("name", NATIVE_ONLY)
def test_saved_weights_load_and_quantized_logits_stay_close(name, tmp_path):
    model = build(name, **{"indexer_budget": 48} if "qwen4" in name else {})  # rounding would choose other groups
    model.save_pretrained(tmp_path)
    assert torch.equal(read(load(tmp_path), IDS), read(start(model), IDS))
    errors = [median_error(read(load(tmp_path, quantize), IDS), reference(model, IDS)) for quantize in ("int8", "int4")]
    assert 0 < errors[0] < 0.15 and errors[0] < errors[1] < 0.7


@pytest.mark.parametrize("name", ["qwen4", "nemotron_h"])
def test_drafts_leave_transformers_text(name, tmp_path):
    folders = [new_checkpoint(tmp_path / str(noise), name, noise=noise) for noise in (0, 0.05)]
    engine = gaudi_spec.load(*folders, device="cpu", threads=1)
    answer = engine.generate(IDS, max_new_tokens=16, ignore_eos=True, num_assistant_tokens=3)
    assert (engine.runner_name, answer.token_ids) == ("native", greedy_reference(build(name), IDS, 16))
    assert 0 < answer.accepted < answer.drafted


def test_qwen4s_tables_of_n_grams_go_to_the_general_runner(tmp_path):
    folder = new_checkpoint(tmp_path, "qwen4_moe", ple_layer_ids=[1], ngram_vocab_size_base=100, split_ngram_parts=2)
    engine, model = (
        gaudi_spec.load(folder, device="cpu"),
        build("qwen4_moe", ple_layer_ids=[1], ngram_vocab_size_base=100),
    )
    answer = engine.generate(
        [5, 6, 7] * 4, max_new_tokens=8, ignore_eos=True, prompt_lookup=True, num_assistant_tokens=3
    )
    assert (engine.runner_name, answer.token_ids) == ("general", greedy_reference(model, answer.prompt_ids, 8))
    assert engine.target.traits.drafts
