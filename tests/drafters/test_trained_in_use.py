"""Trained drafters as users meet them: found, refused, paced, sampled and reported."""

import itertools
import logging
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import chisquare

import gaudi_spec
from gaudi_spec.bench import plan, report
from gaudi_spec.bench.workload import Case
from gaudi_spec.decoding.sampling.host_sampler import HostChain
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import InputError
from gaudi_spec.loading import siblings
from gaudi_spec.loading.assistants import prepare_assistant
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.models.trained import dialects
from gaudi_spec.models.trained.shortlist import COMMON, shortlist
from gaudi_spec.options import LoadOptions
from tests.support.drafters import muse, rewrite
from tests.support.tiny import tiny_checkpoint

FIXED = {"num_assistant_tokens": 3, "max_new_tokens": 40, "ignore_eos": True, "prompt_lookup": False}


@pytest.fixture
def drafter(case_named, tmp_path):
    """A target, and a copy of its DFlash drafter to spoil."""
    case = case_named("dflash-muse")
    return case.target, str(shutil.copytree(case.assistant, tmp_path / "drafter"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 96}, r"made for a model with a hidden size of 96 \(not 64\)"),
        ({"vocab_size": 500, "num_target_layers": 36}, r"a vocabulary of 500 \(not 320\), 36 layers \(not 7\)"),
        ({"target_layer_ids": [1, 9, 17]}, r"at least 18 layers \(not 7\)"),
        ({"target_layer_ids": [-2]}, "no such layers"),
        ({"mask_token_id": 320}, "mask token 320 is outside"),
        ({"mask_token_id": None}, "lacks 'mask_token_id'"),
        ({"block_size": 1}, "block_size is 1"),
        ({"block_size": "wide"}, "block_size is 'wide'"),
        ({"rope_parameters": "long"}, "Cannot read the config.json"),
        ({"hidden_act": "tanh"}, "cannot be the assistant.*tanh"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized already"),
        ({"speculators_model_type": "peagle"}, "of the kind peagle"),
        ({"model_type": "gemma4_assistant"}, "the target is a qwen3 model"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_before_weights_load(changes, message, drafter):
    target, assistant = drafter
    rewrite(assistant, config=lambda config: config | changes)
    with pytest.raises(InputError, match=message):
        prepare(target, assistant, LoadOptions(runner="native"))


def test_a_drafter_is_no_target(drafter):
    with pytest.raises(InputError, match=r"is a trained drafter.*--assistant_model"):
        gaudi_spec.load(drafter[1])


def test_a_missing_tensor_is_refused_and_an_unknown_one_is_named(drafter, caplog):
    rewrite(drafter[1], tensors=lambda stored: stored | {"layers.0.sinks": torch.ones(4)})
    gaudi_spec.load(*drafter)
    assert "not used, such as layers.0.sinks" in caplog.text
    rewrite(drafter[1], tensors=lambda stored: {name: one for name, one in stored.items() if name != "norm.weight"})
    with pytest.raises(InputError, match=r"cannot be the assistant.*norm\.weight"):
        gaudi_spec.load(*drafter)


def test_saved_copies_of_the_targets_tables_take_no_memory(drafter):
    size, theirs = gaudi_spec.load(*drafter).assistant.weight_bytes, load_file(f"{drafter[0]}/model.safetensors")
    tables = {name: theirs[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    rewrite(drafter[1], tensors=lambda stored: stored | tables)
    assert gaudi_spec.load(*drafter).assistant.weight_bytes == size
    rewrite(drafter[1], tensors=lambda stored: stored | {name: 2 * table for name, table in tables.items()})
    assert gaudi_spec.load(*drafter).assistant.weight_bytes > size


def test_mtp_needs_its_tensors_and_not_only_its_key(case_named, tiny_target, tmp_path, caplog):
    target = shutil.copytree(case_named("mtp").target, tmp_path / "converted")
    with caplog.at_level(logging.INFO, "gaudi_spec"):
        assert gaudi_spec.load(target, "auto").assistant.description == "MTP, int8"
    assert "mtp, the target's own layer" in caplog.text
    rewrite(
        target,
        lambda config: config | {"mtp_num_hidden_layers": 1},
        lambda stored: {name: tensor for name, tensor in stored.items() if not name.startswith("mtp.")},
    )
    assert gaudi_spec.load(target, "auto").assistant is None
    for model, why in ((target, r"saved without its mtp\.\* tensors"), (tiny_target, "it is a llama model")):
        with pytest.raises(InputError, match=why):
            prepare(str(model), "mtp", LoadOptions())


def test_auto_prefers_a_known_drafter_to_a_sibling_unless_it_cannot_be_used(drafter, tiny_assistant, monkeypatch):
    target, assistant = drafter
    monkeypatch.setattr(siblings, "_DRAFTERS", [("target", assistant)])
    monkeypatch.setattr(siblings, "_SIBLINGS", [("target", tiny_assistant)])
    assert prepare(target, "auto", LoadOptions()).assistant.name == assistant
    rewrite(assistant, config=lambda config: config | {"hidden_size": 96})
    assert prepare(target, "auto", LoadOptions()).assistant.name == tiny_assistant


def test_a_known_drafter_is_only_for_the_very_target():
    assert siblings.find_drafter("Qwen/Qwen3-4B") == "z-lab/Qwen3-4B-DFlash-b16"
    assert siblings.find_drafter("/models/gemma-4-E2B-it/") == "google/gemma-4-E2B-it-assistant"
    assert siblings.find_drafter("someone/Qwen3-4B", from_hub=True) is None
    assert siblings.find_drafter("Qwen/Qwen3-4B-Base") is None


@pytest.mark.parametrize(
    ("target", "found"),
    [
        ("meta-llama/Llama-3.3-70B-Instruct", "amd/PARD-Llama-3.2-1B"),
        ("/models/Meta-Llama-3-8B-Instruct-tuned/", "amd/PARD-Llama-3.2-1B"),
        ("Qwen/Qwen3-32B", "amd/PARD-Qwen3-0.6B"),
        ("Qwen/Qwen3-14B-Base", None),
        ("meta-llama/Llama-3.1-8B", None),
    ],
)
def test_pard_is_known_for_a_familys_chat_models(target, found):
    assert siblings.find_pard(target) == found


def test_auto_prefers_pard_to_a_sibling(case_named, tiny_assistant, monkeypatch):
    case = case_named("pard")
    monkeypatch.setattr(siblings, "_PARD", [("target", case.assistant)])
    monkeypatch.setattr(siblings, "_SIBLINGS", [("target", tiny_assistant)])
    assert gaudi_spec.load(case.target, "auto").assistant.description == "PARD, int8"


def test_pard_stays_an_ordinary_model_where_it_cannot_draft_blocks(case_named, tmp_path, caplog):
    case = case_named("pard")
    assert len(gaudi_spec.load(case.assistant).generate([9, 10], **FIXED).token_ids) == 40
    other = tiny_checkpoint(tmp_path, vocab_size=1000)
    for target, runner, why in ((case.target, "general", "cannot run PARD"), (other, "native", "a vocabulary of 384")):
        assert "PARD" not in gaudi_spec.load(target, case.assistant, runner=runner).assistant.description
        assert re.search(f"as an ordinary assistant.*{why}", caplog.text)


def test_pard2_needs_its_projection_only_beside_a_target_of_its_size(case_named, tiny_target, tmp_path):
    case = case_named("pard2")
    drafter = shutil.copytree(case.assistant, tmp_path / "drafter", ignore=shutil.ignore_patterns("*.bin"))
    with pytest.raises(InputError, match=r"lacks warp_model\.bin"):
        gaudi_spec.load(case.target, drafter)
    engine = gaudi_spec.load(tiny_target, drafter)
    assert engine.assistant.spec.taps == () and engine.generate([9, 10], **FIXED).drafted


@torch.no_grad()
def test_pard_reads_an_excerpt_of_a_text_that_is_longer_than_it_was_trained_on(case_named, monkeypatch):
    case, seen, append = case_named("pard"), [], HostChain.append
    monkeypatch.setattr(dialects, "_PARD_TEXT", 60)
    monkeypatch.setattr(HostChain, "append", lambda *args: (seen.append(args[3].copy()), append(*args)))
    prompt = list(range(10, 110))
    gaudi_spec.load(case.target, case.assistant, assistant_quantize="none").generate(prompt, **FIXED)
    first = gaudi_spec.load(case.target).generate(prompt, max_new_tokens=1).token_ids
    np.testing.assert_allclose(seen[:3], case.oracle(prompt[:20] + prompt[-9:] + first, [0] * 3), atol=2e-3)


def test_the_shortlist_takes_in_the_texts_tokens_and_gives_way_where_it_keeps_missing():
    listed = shortlist(np.array([5, 40_000, 6, 7, 8, 40_000, 9]), 50_000)
    assert {*range(COMMON), 40_000, 49_999} <= set(listed) and 40_001 not in listed
    assert shortlist(np.arange(40_000, 40_100), 50_000) is None
    assert shortlist(np.array([*range(40_000, 40_100)] * 3), 50_000) is not None


@torch.no_grad()
def test_each_row_scores_its_own_shortlist_with_the_oracles_logits(tmp_path, monkeypatch):
    case, seen, append = muse(tmp_path, vocab_size=COMMON + 1500, tie_word_embeddings=True), [], HostChain.append
    monkeypatch.setattr(
        HostChain, "append", lambda *args: (seen.append((list(args[1].ids), args[3].copy())), append(*args))
    )
    engine, shared = gaudi_spec.load(case.target, case.assistant, assistant_quantize="none"), [*range(20), COMMON + 77]
    prompts = [[*shared, 1, COMMON + 300], [*shared, 2, COMMON + 301, 3]]
    engine.generate(prompts, batch_size=2, **FIXED | {"max_new_tokens": 4, "num_assistant_tokens": 1})
    assert len(seen) >= 2
    for ids, logits in seen:
        scored = np.flatnonzero(np.isfinite(logits))
        assert set(scored) == set(shortlist(np.array(ids), len(logits))) and len(scored) < len(logits)
        np.testing.assert_allclose(logits[scored], case.oracle(ids, [0])[0, scored], atol=2e-3)


@pytest.mark.parametrize("name", ["mtp", "dflash-muse"])
def test_the_rejection_rule_keeps_the_targets_distribution(name, case_named):
    case, allowed = case_named(name), (40, 41)
    engine = gaudi_spec.load(case.target, case.assistant)
    sampled = {"do_sample": True, "temperature": 3.0, "logit_bias": dict.fromkeys(allowed, 100), "seed": 0}
    answers = engine.generate(
        [[9, 10]] * 200,
        acceptance="rejection",
        batch_size=16,
        **sampled | FIXED | {"max_new_tokens": 4},
    )
    assert 0 < sum(answer.accepted for answer in answers) < sum(answer.drafted for answer in answers)
    counts, texts = Counter(tuple(one.token_ids) for one in answers), list(itertools.product(allowed, repeat=4))

    def chance(text):
        prompts = [[9, 10, *text[:at], token] for at in range(4) for token in allowed]
        scored = engine.generate(prompts, max_new_tokens=0, prompt_logprobs=True)
        odds = torch.tensor([one.prompt_logprobs[-1].logprob / 3 for one in scored], dtype=torch.float64).view(4, 2)
        return float(odds.softmax(1)[range(4), [allowed.index(token) for token in text]].prod())

    assert chisquare([counts[text] for text in texts], [200 * chance(text) for text in texts]).pvalue > 0.001


def test_the_advice_names_a_drafter_that_is_far_below_its_kind(drafter, monkeypatch):
    engine = gaudi_spec.load(*drafter)
    text = engine.generate([9, 10], **FIXED).token_ids
    assert "far below the 75% or so that DFlash drafters reach" in engine.advice()

    def right_twice(chain, row, draft, scores):
        following = [*text, 0, 0, 0][len(row.completion.token_ids) + len(draft.tokens)]
        draft.tokens.append(following ^ (len(draft.tokens) == 2))
        draft.confidences.append(0.9)

    monkeypatch.setattr(HostChain, "append", right_twice)
    engine.reset()
    engine.generate([9, 10], **FIXED)
    assert engine.acceptance_by_depth() == [1, 1, 0]
    assert "far below" not in (engine.advice() or "")


def test_bench_races_trained_drafters_on_one_target_and_shows_acceptance_by_depth(drafter, case_named):
    prepared = prepare(drafter[0], None, LoadOptions())
    names = (drafter[1], case_named("dflash-muse").assistant)
    helpers = {name: prepare_assistant(name, prepared.target, prepared.choice) for name in names}
    batches = plan.make_batches([Case("a", "The fox")], prepared.prompts, Settings(**FIXED), chat=False, batch_size=1)
    benchmark = plan.load_benchmark(prepared.load(), helpers, batches)
    (result,) = benchmark.run(batches, 1, "cpu")
    assert all(run.token_ids == result.runs["plain"].token_ids for run in result.runs.values())
    table = report.table([result], depths=benchmark.acceptance_by_depth())
    assert all(re.search(rf"Acceptance by depth.*- with {name}: \d+%", table, re.DOTALL) for name in names)
    assert ["far below" in advice for advice in benchmark.advice()] == [True, True]
