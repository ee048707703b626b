"""Graphs, read-backs and the stand-in's own strictness."""

import random

import pytest
import torch
from habana_frameworks import card
from habana_frameworks.torch import hpu

import gaudi_spec
from gaudi_spec.decoding.sampling import device_sampler
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.runners.base import Window
from tests.gaudi.on_card.models import PROMPTS, load
from tests.support.tiny import VOCAB_SIZE, greedy_reference

pytestmark = pytest.mark.gaudi_env


@pytest.fixture(scope="module")
def pair(checkpoint):
    engine = load(checkpoint("llama")[0], checkpoint("llama", 0.05)[0])
    before = card.counts["graphs"]
    engine.reserve(3, 256)
    assert card.counts["graphs"] - before == 2 * 9
    return engine


@pytest.fixture(scope="module")
def on_host(checkpoint):
    return gaudi_spec.load(checkpoint("llama")[0], device="cpu", runner="torch")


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
        {},
        {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "top_k": 50},
        {"do_sample": True, "acceptance": "rejection"},
        {"repetition_penalty": 1.5, "bad_words_ids": ((4, 5), (9,)), "logprobs": 3},
    ],
    ids=["greedy", "coupled", "rejection", "penalties"],
)
def test_a_round_reads_back_twice_and_compiles_nothing_new(pair, on_host, changes):
    def decode(engine, seed):
        settings = Settings(max_new_tokens=40, ignore_eos=True, num_assistant_tokens=3, seed=seed, **changes)
        requests = [engine.prompts.request([seed, *prompt], settings) for prompt in PROMPTS]
        with engine.session(3, 256) as loop:
            for request in requests:
                loop.submit(request)
            tokens = [token for _ in range(6) for token in loop.advance()]  # three prompts, then three rounds
            before, recipes = card.counts.copy(), len(card.recipes)
            tokens += [token for _ in range(5) for token in loop.advance()]
        return tokens, card.counts - before, len(card.recipes) - recipes

    tokens, spent, new_recipes = decode(pair, 5)
    assert (spent["read_backs"], spent["graphs"], new_recipes) == (2 * 5, 0, 0)
    assert spent["bytes_down"] / 5 < 4 * VOCAB_SIZE * 2  # less than two of the twelve positions' logits
    if "acceptance" not in changes:
        for token in {token.request: token for token in tokens}.values():
            alone = on_host.generate(list(token.request.prompt_ids), token.request.settings)
            assert token.completion.token_ids == alone.token_ids[: len(token.completion.token_ids)]


def test_noise_drawn_on_the_host_gives_the_same_text(pair, monkeypatch):
    settings = Settings(max_new_tokens=8, do_sample=True, seed=3, num_assistant_tokens=2, ignore_eos=True)
    on_card = pair.generate(PROMPTS[0], settings).token_ids
    monkeypatch.setattr(device_sampler, "HOST_NOISE", {"hpu"})
    assert pair.generate(PROMPTS[0], settings).token_ids == on_card


def test_logits_kept_across_a_replay_are_not_overwritten(pair):
    kept = pair.target.step([Window(0, 0, [5], 1)])
    before = kept.cpu()
    later = pair.target.step([Window(0, 0, [6], 1)])
    pair.reset()
    assert torch.equal(kept.cpu(), before)
    assert not torch.equal(later.cpu(), before)


def test_an_assistant_of_another_family_drafts_and_prompts_can_stay_out_of_graphs(checkpoint):
    folder, reference = checkpoint("qwen2")
    engine = load(folder, checkpoint("gpt2")[0], limit_hpu_graphs=True)
    before = card.counts["graphs"]
    answer = engine.generate(PROMPTS[0], max_new_tokens=10, ignore_eos=True, num_assistant_tokens=2)
    assert card.counts["graphs"] - before == 2 * 5
    assert answer.drafted
    assert answer.token_ids == greedy_reference(reference, PROMPTS[0], 10)


def test_too_little_memory_on_the_card_is_one_message(checkpoint, monkeypatch):
    engine = load(checkpoint("llama")[0])
    monkeypatch.setitem(hpu.memory, "InUse", hpu.memory["Limit"] - 1000)
    with pytest.raises(GaudiSpecError, match="memory on the Gaudi for the cache"):
        engine.reserve(2, 128)
    with pytest.raises(GaudiSpecError, match="Use --bf16, FP8 or more cards"):
        load(checkpoint("llama")[0])
