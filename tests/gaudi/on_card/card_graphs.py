"""The set of graphs, and what they read."""

import random

import pytest
import torch
from habana_frameworks import card
from habana_frameworks.torch import hpu

import gaudi_spec
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.tape import record_length
from gaudi_spec.runners.torch.shapes import LEAST_SPAN
from tests.gaudi.on_card.models import PROMPTS, load, save_family
from tests.support.tiny import VOCAB_SIZE, greedy_reference

pytestmark = pytest.mark.gaudi_env


@pytest.fixture(scope="module")
def pair(checkpoint):
    engine = load(checkpoint("llama")[0], checkpoint("llama", 0.05)[0])
    before = card.counts["graphs"]
    engine.reserve(3, 256)
    assert card.counts["graphs"] - before == 88  # each takes a second or so of the start
    return engine


@pytest.fixture(scope="module")
def on_host(checkpoint):
    return gaudi_spec.load(checkpoint("llama")[0], device="cpu", runner="torch")


@pytest.fixture(scope="module")
def long_cache(tmp_path_factory):
    runner = load(save_family(tmp_path_factory.mktemp("long"), "llama", 0, max_position_embeddings=8192)[0]).target
    runner.reserve(8, 8192)
    return runner


def test_twenty_prompts_in_refilled_rows_need_no_new_graph_at_any_draft_length(pair, on_host):
    draw = random.Random(0)
    requests = [
        pair.prompts.request(
            [draw.randrange(1, VOCAB_SIZE) for _ in range(1 + 12 * index)],
            Settings(max_new_tokens=18 - index // 2 * (index < 10), ignore_eos=True, num_assistant_tokens=drafts),
        )
        for index, drafts in enumerate([*range(16), None, None, 2, 15])
    ]
    graphs = card.counts["graphs"]
    answers = {token.request: token.completion.token_ids for token in pair.run(requests, batch_size=3)}
    assert card.counts["graphs"] == graphs
    assert 0 < pair.statistics.accepted < pair.statistics.drafted
    assert answers == {token.request: token.completion.token_ids for token in on_host.run(requests, batch_size=3)}


@pytest.mark.parametrize(
    "changes",
    [
        {"do_sample": True, "temperature": 0.8},
        {"do_sample": True, "top_p": 0.9, "top_k": 50},
        {"do_sample": True, "top_p": 0.9, "top_k": 2000},
        {"repetition_penalty": 1.5, "bad_words_ids": ((4, 5), (9,)), "frequency_penalty": 0.5, "logprobs": 3},
    ],
    ids=["temperature", "top-k", "deep top-k", "penalties"],
)
@pytest.mark.parametrize("drafts", [0, 3])
def test_warm_up_leaves_the_sampler_nothing_to_compile(pair, on_host, changes, drafts):
    settings = Settings(max_new_tokens=12, ignore_eos=True, num_assistant_tokens=drafts, seed=5, **changes)
    before, recipes = card.counts.copy(), len(card.recipes)
    answers = pair.generate(PROMPTS, settings, batch_size=3)
    spent = card.counts - before
    assert (spent["graphs"], spent["operations"], spent["blocking_uploads"], len(card.recipes)) == (0, 0, 0, recipes)
    for ours, theirs in zip(answers, on_host.generate(PROMPTS, settings), strict=True):
        assert (ours.token_ids, ours.logprobs) == (theirs.token_ids, pytest.approx(theirs.logprobs, abs=1e-4))


def test_the_rejection_rule_keeps_its_distributions_on_the_card(pair):
    settings = Settings(80, do_sample=True, ignore_eos=True, acceptance="rejection", num_assistant_tokens=3, seed=0)
    before = card.counts.copy()
    answer = pair.generate(PROMPTS[0], settings)
    assert 0 < answer.accepted < answer.drafted
    spent = card.counts - before
    assert spent["bytes_down"] / spent["read_backs"] < 4 * (record_length(3) + VOCAB_SIZE)  # and no distribution
    assert spent["read_backs"] < 1.3 * answer.rounds


def test_prompts_are_prefilled_together_and_a_shared_prefix_is_copied_in_a_graph(pair, on_host):
    def prefill(prompts):
        pair.reset()
        before = card.counts.copy()
        answers = pair.generate(prompts, batch_size=3, max_new_tokens=1)
        spent = card.counts - before
        assert [one.token_ids for one in answers] == [
            on_host.generate(ids, max_new_tokens=1).token_ids for ids in prompts
        ]
        assert (spent["graphs"], spent["operations"]) == (0, 0)
        return spent["uploads"], sum(one.cached_tokens for one in answers)

    assert prefill([list(range(first, first + length)) for first, length in ((1, 64), (2, 17), (3, 40))]) == (1, 0)
    assert prefill([list(range(first, first + length)) for first, length in ((1, 200), (2, 70), (3, 130))])[0] < 5
    assert prefill([[*range(1, 100), last] for last in range(3)])[1] == 2 * 99


@pytest.mark.parametrize(
    "lengths", [[4], [257], [601] * 2, [513] * 5, [1025] * 8, [8000, *[257] * 7], [4000, 2000, 1300, 1000, 20]], ids=str
)
def test_a_step_reads_at_most_twice_the_slots_that_its_rows_hold(long_cache, lengths):
    before = card.counts["cache_bytes"]
    long_cache.step([Window(7 - row, length - 1, [5], 1) for row, length in enumerate(lengths)])
    read = (card.counts["cache_bytes"] - before) / long_cache.module.cache.slot_bytes
    assert sum(lengths) <= read <= max(2 * sum(lengths), LEAST_SPAN)


def test_logits_kept_across_a_replay_are_not_overwritten(pair):
    kept = pair.target.step([Window(0, 0, [5], 1)])
    before = kept.clone()
    later = pair.target.step([Window(0, 0, [6], 1)])
    pair.reset()
    assert torch.equal(kept, before)
    assert not torch.equal(later, before)


def test_an_assistant_of_another_family_drafts_and_prompts_can_stay_out_of_graphs(checkpoint):
    folder, reference = checkpoint("qwen2")
    engine = load(folder, checkpoint("gpt2")[0], limit_hpu_graphs=True)
    before = card.counts["graphs"]
    answer = engine.generate(PROMPTS[0], max_new_tokens=10, ignore_eos=True, num_assistant_tokens=2)
    assert card.counts["graphs"] - before == 56
    assert answer.drafted
    assert answer.token_ids == greedy_reference(reference, PROMPTS[0], 10)


def test_a_model_that_was_loaded_as_a_target_can_draft(checkpoint, no_warm_up):
    folder, reference = checkpoint("llama")
    target, other = load(folder), load(folder)
    engine = gaudi_spec.Engine(target.target, target.prompts, other.target)
    answer = engine.generate(
        PROMPTS[0], max_new_tokens=40, ignore_eos=True, num_assistant_tokens=4, prompt_lookup=False
    )
    assert (answer.token_ids, answer.accepted) == (greedy_reference(reference, PROMPTS[0], 40), answer.drafted)


def test_too_little_memory_on_the_card_is_one_message(checkpoint, monkeypatch):
    engine = load(checkpoint("llama")[0])
    monkeypatch.setitem(hpu.memory, "InUse", hpu.memory["Limit"] - 1000)
    with pytest.raises(GaudiSpecError, match="memory on the Gaudi for the cache"):
        engine.reserve(2, 128)
    with pytest.raises(GaudiSpecError, match="Use --bf16, FP8 or more cards"):
        load(checkpoint("llama")[0])
