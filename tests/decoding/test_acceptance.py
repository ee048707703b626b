"""The acceptance rules give the target's distribution: exactly on their own, and statistically through the loop."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from gaudi_spec import Settings
from gaudi_spec.decoding import noise
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling import host_sampler
from tests.support.toy import ToyRunner, table, toy_engine

GRID = 120  # every probability below is a whole number of these parts, and so is every ratio of two
PROMPT = [0, 1, 2, 0, 2, 1, 1, 0]  # holds every token, so lookup always has a draft
SAMPLES = 700


def races(odds):
    """Noise vectors that make each token win, with the chance that Gumbel noise does so."""
    for token in np.flatnonzero(odds):
        yield np.where(np.arange(len(odds)) == token, 1e-9, 1.0), odds[token] / odds.sum()


@pytest.mark.parametrize(
    ("p", "q"),
    [
        ([0.5, 0.3, 0.2], [0.2, 0.2, 0.6]),
        ([0.5, 0.3, 0.2], [0.5, 0.3, 0.2]),
        ([0.5, 0.3, 0.2], [0.0, 1.0, 0.0]),  # a greedy or looked-up draft
        ([0.6, 0.4, 0.0], [0.0, 0.5, 0.5]),  # truncated differently
        ([1.0, 0.0, 0.0], [0.0, 0.4, 0.6]),
    ],
)
def test_rejection_rule_gives_exactly_the_targets_distribution(p, q):
    p, q = np.array(p), np.array(q)
    residual = np.maximum(p - q, 0) if (p > q).any() else p
    result = np.zeros(3)
    for draft, coin, (race, chance) in itertools.product(np.flatnonzero(q), range(GRID), list(races(residual))):
        result[host_sampler.accept_or_resample(p, q, draft, (coin + 0.5) / GRID, race)] += q[draft] * chance / GRID
    assert result == pytest.approx(p, abs=1e-12)


@pytest.mark.parametrize(
    "changes",
    [{}, {"top_k": 7}, {"top_p": 0.8}, {"top_p": 0.0}, {"min_p": 0.1}, {"top_k": 20, "top_p": 0.9, "min_p": 0.2}],
)
def test_truncation_is_transformers(changes):
    settings = Settings(do_sample=True, temperature=0.7, **changes)
    for logits in table(200)[:20]:
        ids, kept = host_sampler.distribution(logits, settings)
        expected = truncated(logits, settings)
        assert ids.tolist() == np.flatnonzero(expected).tolist()
        assert kept == pytest.approx(expected[ids], rel=1e-4)


def test_noise_is_exponential_and_the_same_on_host_and_device():
    ids, key = np.arange(100_000, dtype=np.int32), np.array([[-123456789], [987654321]], np.int32)
    draws = noise.exponentials(ids, *key)
    assert draws.dtype == np.float32
    assert stats.kstest(draws, "expon").pvalue > 0.001
    assert abs(np.corrcoef(draws, noise.exponentials(ids, key[0], key[1] + 1))[0, 1]) < 0.01
    assert noise.exponentials(torch.tensor(ids), *torch.tensor(key)).numpy() == pytest.approx(draws, rel=1e-5)


def truncated(logits, settings):
    scores = torch.tensor(logits)[None] / settings.temperature
    if settings.top_k:
        scores = transformers.TopKLogitsWarper(settings.top_k)(None, scores)
    if settings.top_p < 1:
        scores = transformers.TopPLogitsWarper(settings.top_p)(None, scores)
    return transformers.MinPLogitsWarper(settings.min_p)(None, scores).softmax(-1)[0].double().numpy()


def fit(assistant=True, asynchronous=False, **changes):
    """The chi-square p-value of four-token answers against the target's exact distribution."""
    target = ToyRunner(table(3, scale=0.7), memory=2, asynchronous=asynchronous, cost=lambda size: 1 + size / 9)
    helper = ToyRunner(table(3, noise=1.5, scale=0.7), memory=2, asynchronous=asynchronous, cost=lambda size: 0.02)
    engine = toy_engine(target, helper if assistant else None)
    settings = Settings(**{"max_new_tokens": 4, "do_sample": True, "seed": 5, "prompt_lookup": not assistant} | changes)
    requests = [engine.prompts.request(PROMPT, settings, sample=sample) for sample in range(SAMPLES)]
    tokens = engine.run(requests, batch_size=1 if settings.num_assistant_tokens is None else 50)
    counts = Counter(tuple(token.completion.token_ids) for token in tokens if token.finish_reason)
    assert 0 < engine.statistics.accepted < engine.statistics.drafted

    exact = {(): 1.0}
    for _ in range(4):
        step = {text: truncated(target.next_logits([*PROMPT, *text]), settings) for text in exact}
        exact = {(*text, token): exact[text] * p[token] for text, p in step.items() for token in np.flatnonzero(p)}
    if not counts.keys() <= exact.keys():
        return 0.0
    cells = Counter()  # rare answers share one cell
    for text, chance in exact.items():
        cells[text if chance * SAMPLES >= 5 else None] += np.array([counts[text], chance * SAMPLES])
    observed, expected = np.array(list(cells.values())).T
    return stats.chisquare(observed, expected * SAMPLES / expected.sum()).pvalue


@pytest.mark.parametrize("asynchronous", [False, True], ids=["host", "device"])
@pytest.mark.parametrize(
    "case",
    [
        {"acceptance": "coupled", "num_assistant_tokens": 2},
        {"acceptance": "rejection", "num_assistant_tokens": 2},
        {"acceptance": "rejection", "num_assistant_tokens": 2, "top_k": 2, "temperature": 1.5},
        {"acceptance": "rejection", "num_assistant_tokens": 2, "top_p": 0.75},
        {"acceptance": "rejection", "num_assistant_tokens": 2, "assistant": False},
    ],
    ids=["coupled", "rejection", "top-k", "top-p", "looked-up"],
)
def test_samples_follow_the_targets_distribution(case, asynchronous):
    assert fit(asynchronous=asynchronous, **case) > 0.001


def test_paced_rejection_sampling_follows_the_targets_distribution():
    assert fit(acceptance="rejection") > 0.001


def test_the_fit_fails_if_a_rejected_draft_is_redrawn_from_p(monkeypatch):
    def biased(p, q, draft, coin, noise):
        return draft if coin * q[draft] < p[draft] else int((p / noise).argmax())

    monkeypatch.setattr(host_sampler, "accept_or_resample", biased)
    assert fit(acceptance="rejection", num_assistant_tokens=2) < 1e-4


def test_draft_coin_and_residual_never_share_noise():
    request = toy_engine(ToyRunner(table(3))).prompts.request(PROMPT, Settings(do_sample=True, acceptance="rejection"))
    row = Row(request, 0, None, 3, lambda: 0.0)
    position = len(PROMPT) + 1
    first_round = row.draft_key(1)
    row.ids.append(0)
    keys = {first_round, row.draft_key(0), row.noise.key(position), row.noise.key(position, noise.Use.COIN)}
    assert len(keys) == 4
