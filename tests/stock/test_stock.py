"""transformers' own generate behind the engine's interface."""

from dataclasses import replace

import pytest
import torch

import gaudi_spec
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.loading.candidates import Demand
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.options import LoadOptions
from tests.support.tiny import greedy_reference, tiny_checkpoint, tiny_model

pytestmark = pytest.mark.both_envs
PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [40, 41], [99, 3, 17, 200]]
PLAIN = Settings(max_new_tokens=12, ignore_eos=True)


def searching(folder):
    return prepare(folder, None, LoadOptions(device="cpu"), Demand(search="--num_beams")).load()


@pytest.fixture
def stock(tiny_target):
    return searching(tiny_target)


@pytest.fixture(scope="module")
def ours(tiny_target):
    return gaudi_spec.load(tiny_target, runner="torch", device="cpu")


def test_a_padded_batch_gives_each_prompts_own_tokens(stock):
    answers = stock.generate(PROMPTS, PLAIN, batch_size=2)
    assert [answer.token_ids for answer in answers] == [greedy_reference(tiny_model(), ids, 12) for ids in PROMPTS]
    assert (stock.statistics.tokens, stock.statistics.tokens_per_round) == (36, 1)


@pytest.mark.parametrize("family", ["rwkv", "mamba", "bloom", "mpt"])
def test_only_a_family_that_is_known_to_ignore_padding_is_padded(tmp_path, family, monkeypatch):
    engine, sizes, prompts = searching(tiny_checkpoint(tmp_path, family)), [], [PROMPTS[1], [7, 8], PROMPTS[0]]
    generate = engine.model.generate
    monkeypatch.setattr(engine.model, "generate", lambda ids, **kw: sizes.append(len(ids)) or generate(ids, **kw))
    answers = engine.generate(prompts, PLAIN, batch_size=3)
    assert [answer.token_ids for answer in answers] == [
        greedy_reference(tiny_model(family), ids, 12) for ids in prompts
    ]
    assert sizes == ([3] if family in ("bloom", "mpt") else [1, 1, 1])


@pytest.mark.parametrize("kind", ["eos", "stop", "penalty", "minimum", "ignored minimum", "bad words"])
def test_settings_mean_what_they_do_in_our_loop(stock, ours, kind):
    free = ours.generate(PROMPTS[0], PLAIN)
    end = {"eos_token_ids": (free.token_ids[3],), "ignore_eos": False}
    changes = {
        "eos": end,
        "stop": {"stop": free.text[3:5]},
        "penalty": {"repetition_penalty": 5.0},
        "minimum": end | {"min_new_tokens": 6},
        "ignored minimum": end | {"min_new_tokens": 6, "ignore_eos": True},
        "bad words": {"bad_words_ids": (tuple(free.token_ids[1:3]),)},
    }[kind]
    settings = replace(PLAIN, **changes)
    for got, right in zip(
        stock.generate(PROMPTS, settings, batch_size=3), ours.generate(PROMPTS, settings), strict=True
    ):
        assert (got.token_ids, got.text, got.finish_reason) == (right.token_ids, right.text, right.finish_reason)


@pytest.mark.parametrize(
    "changes",
    [
        {"logprobs": 2},
        {"presence_penalty": 2, "frequency_penalty": 1, "logit_bias": {9: 4}},
        {"regex": "[a-f]{5}", "ignore_eos": False},
        {"prompt_logprobs": True, "max_new_tokens": 0},
    ],
)
def test_settings_that_the_library_lacks_work_except_in_a_search(tiny_target, stock, ours, changes):
    plain = gaudi_spec.load(tiny_target, runner="stock", device="cpu")
    got, right = (engine.generate(PROMPTS[0], PLAIN, do_sample=True, seed=3, **changes) for engine in (plain, ours))
    assert (got.token_ids, got.finish_reason) == (right.token_ids, right.finish_reason)
    assert got.logprobs == pytest.approx(right.logprobs, abs=1e-4)
    scores = [[choice.logprob for choice in one.prompt_logprobs] for one in (got, right)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    stock.generate_kwargs["num_beams"] = 2
    with pytest.raises(GaudiSpecError, match="in a search"):
        stock.generate(PROMPTS[0], PLAIN, **changes)


def test_a_refused_request_does_not_end_a_session(stock):
    with stock.session(2, 64) as session:
        for settings in (replace(PLAIN, logprobs=1), PLAIN):
            session.submit(stock.prompts.request(PROMPTS[0], settings))
        assert [session.advance()[-1].finish_reason for _ in range(2)] == ["error", "length"]


def test_a_seed_repeats_a_sample_and_leaves_torchs_generator_alone(stock):
    state = torch.get_rng_state()
    texts = [stock.generate(PROMPTS[0], PLAIN, do_sample=True, seed=seed).token_ids for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert torch.equal(state, torch.get_rng_state())


def test_a_prompts_samples_are_its_best_beams(stock):
    stock.generate_kwargs.update(num_beams=3, num_return_sequences=2)
    requests = [stock.prompts.request(PROMPTS[0], PLAIN, sample=sample) for sample in range(2)]
    answers = {token.request: token.completion.token_ids for token in stock.run(requests, batch_size=2)}
    keywords = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 12, "eos_token_id": None}
    beams = tiny_model().generate(torch.tensor(PROMPTS[:1]), pad_token_id=0, **keywords)
    assert [answers[request] for request in requests] == beams[:, 7:].tolist()


def test_closing_a_stream_frees_the_engine(stock):
    stream = stock.stream(PROMPTS[0], replace(PLAIN, max_new_tokens=4))
    next(stream)
    with pytest.raises(GaudiSpecError, match="already decoding"):
        stock.generate(PROMPTS[1], PLAIN)
    stream.close()
    assert len(stock.generate(PROMPTS[1], PLAIN).token_ids) == 12
