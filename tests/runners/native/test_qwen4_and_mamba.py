"""Qwen4 and the hybrids of Mamba-2 against transformers. test_invariance.py has their windows and trees."""

import random

import pytest
import torch

import gaudi_spec
from gaudi_spec.errors import UnsupportedError
from gaudi_spec.runners.native.ngram_table import NgramTable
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


@pytest.mark.parametrize("name", ["qwen4", "qwen4-ngrams", "nemotron_h"])
def test_drafts_leave_transformers_text(name, tmp_path):
    folders = [new_checkpoint(tmp_path / str(noise), name, noise=noise) for noise in (0, 0.05)]
    engine = gaudi_spec.load(*folders, device="cpu", threads=1)
    answer = engine.generate(IDS, max_new_tokens=16, ignore_eos=True, num_assistant_tokens=3)
    assert (engine.runner_name, answer.token_ids) == ("native", greedy_reference(build(name), IDS, 16))
    assert 0 < answer.accepted < answer.drafted


@pytest.mark.parametrize("longest", [2, 4])
def test_n_grams_stop_at_the_end_of_a_text(longest):
    model = build("qwen4-ngrams", ngram_size=longest, eos_token_id=[7, 9])
    ids = [7, 3, 4, 9, 5, 7, 7, 6, 7, 3, 4, 5, 6, *IDS]
    torch.testing.assert_close(read(start(model), ids, 5), reference(model, ids), atol=5e-4, rtol=0)


def test_a_table_of_n_grams_is_not_packed():
    small, large = (start(build("qwen4-ngrams", ngram_vocab_size_base=rows)) for rows in (100, 10_000))
    assert small.weight_bytes == large.weight_bytes


def identity(runner):
    return repr(runner.row_memory().identity())


@pytest.mark.parametrize("row", [1, -2])
def test_one_weight_of_an_n_gram_tells_models_apart(row):
    model, same = (build("qwen4-ngrams", ngram_vocab_size_base=10_000) for _ in range(2))
    before = identity(start(model))
    model.model.layers[0].ple.ple_embedding.ngram_embedding.weight[row, 0] += 1
    assert identity(start(same)) == before != identity(start(model))


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_saved_table_is_told_apart_without_being_read(tmp_path, monkeypatch, quantize):
    monkeypatch.delattr(NgramTable, "_rows")
    model = build("qwen4-ngrams", ngram_vocab_size_base=10_000)
    model.save_pretrained(tmp_path)
    first, second = (identity(load(tmp_path, quantize)) for _ in range(2))
    model.model.layers[0].ple.ple_embedding.ngram_embedding.weight[1, 0] += 1
    model.save_pretrained(tmp_path)
    assert first == second != identity(load(tmp_path, quantize))


def test_heads_that_reach_past_their_table_are_refused():
    model = build("qwen4-ngrams")
    model.model.layers[2].ple.ple_embedding.ngram_heads_offsets += 1000
    with pytest.raises(UnsupportedError, match="do not hold all its heads"):
        start(model)
