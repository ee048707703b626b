"""The device sampler makes the host's choices, also while it runs a step ahead."""

from unittest import mock

import numpy as np
import pytest
import torch

from gaudi_spec import Settings
from gaudi_spec.card import graphs
from gaudi_spec.card.choosing import Choosing
from tests.support.toy import ToyRunner, table, toy_engine, toy_pair

PROMPTS = [[1, 2, 3], [4] * 30, [5, 6], [7, 8, 9, 7, 8], [3]]


@pytest.fixture(scope="module")
def wide_tables():
    logits = table(3 * graphs.BEST, scale=1.0)
    return logits, np.round(2 * logits)


def texts(engine, settings, batch_size=3):
    return [one.token_ids for one in engine.generate(PROMPTS, settings, batch_size=batch_size)]


@pytest.mark.parametrize("scale", [0.02, 1, 40], ids=["flat", "broad", "sharp"])
@pytest.mark.parametrize(
    "changes",
    [
        {"top_p": 0.6},
        {"top_p": 0.0},
        {"top_k": 1},
        {"top_k": 300, "top_p": 0.5, "temperature": 0.7},
        {"top_p": 0.9, "min_p": 0.1, "temperature": 0.3},
        {"top_k": graphs.BEST, "top_p": 0.5},
        {"top_k": 2 * graphs.BEST},
        {"top_k": 2 * graphs.BEST, "top_p": 0.8, "min_p": 0.01, "temperature": 3.0},
        {"top_k": 10**9, "top_p": 0.3, "bad_words_ids": [[0], [1]]},
    ],
    ids=str,
)
@pytest.mark.parametrize("ties", [False, True])
def test_truncation_is_the_hosts_also_where_the_best_tokens_fall_short(wide_tables, scale, changes, ties):
    logits = scale * wide_tables[ties]
    settings = Settings(4, do_sample=True, seed=0, **changes)
    host, device = (toy_engine(ToyRunner(logits, asynchronous=on_device)) for on_device in (False, True))
    assert texts(device, settings) == texts(host, settings)


@pytest.mark.parametrize(
    "changes",
    [{}, {"do_sample": True, "seed": 1}, {"repetition_penalty": 2.0, "frequency_penalty": 1.0, "min_new_tokens": 5}],
    ids=["greedy", "sampled", "penalties"],
)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_rows_that_end_and_join_while_a_step_is_under_way_waste_no_step_of_the_others(changes, checkpoints):
    host, device = (toy_engine(ToyRunner(table(20), asynchronous=on_device), eos=(0,)) for on_device in (False, True))
    device.target.change(checkpoints=checkpoints)
    settings = Settings(40, **changes)
    assert texts(device, settings) == texts(host, settings)
    windows = [window for step in device.target.steps for window in step]
    assert sum(window.drafts for window in windows) > len(windows) / 3  # those that ran ahead
    assert len(windows) <= sum(map(len, host.target.steps)) + 2 * len(PROMPTS)  # an end token, and a prefix, for each


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_text_that_is_flat_in_places_is_the_hosts_and_seldom_chosen_twice(wide_tables, drafts, checkpoints):
    logits = wide_tables[0] * np.where(np.arange(len(wide_tables[0])) % 5, 6, 0.1)[:, None].astype(np.float32)
    host, device = (
        toy_engine(*(ToyRunner(logits, asynchronous=on_device) for _ in range(2))) for on_device in (False, True)
    )
    device.target.change(checkpoints=checkpoints)
    settings = Settings(200, do_sample=True, temperature=0.8, top_p=0.9, seed=0, num_assistant_tokens=drafts)
    with mock.patch.object(Choosing, "_choose_again", autospec=True, side_effect=Choosing._choose_again) as again:
        assert device.generate([1], settings).token_ids == host.generate([1], settings).token_ids
    assert 2 <= again.call_count <= 3


def test_greedy_rows_beside_sampled_ones_take_the_first_of_equal_tokens(wide_tables):
    mixed = [
        Settings(12),
        Settings(12, do_sample=True, top_p=0.3, seed=0),
        Settings(12, do_sample=True, top_k=7, seed=0),
    ]

    def decode(on_device):
        engine = toy_engine(ToyRunner(wide_tables[1].clip(max=5), asynchronous=on_device))
        requests = [engine.prompts.request(prompt, settings) for prompt, settings in zip(PROMPTS, mixed, strict=False)]
        return {token.request.prompt_ids: token.completion.token_ids for token in engine.run(requests, batch_size=3)}

    assert decode(True) == decode(False)


def test_lookup_ends_a_run_of_steps_that_were_launched_ahead():
    engine = toy_engine(ToyRunner(table(50), memory=1, asynchronous=True))
    answer = engine.generate([1], max_new_tokens=200, prompt_lookup=True)
    assert answer.token_ids == engine.target.greedy([1], 200)
    assert any(len(window.tokens) == window.drafts == 1 for (window,) in engine.target.steps)
    assert answer.accepted > 150


def test_a_target_on_the_host_takes_the_drafts_of_an_assistant_on_a_device():
    engine = toy_pair(asynchronous=True)
    engine.target.change(accelerator=False)
    answer = toy_engine(engine.target, engine.assistant).generate([1], max_new_tokens=60, num_assistant_tokens=2)
    assert (answer.token_ids, answer.accepted > 0) == (engine.target.greedy([1], 60), True)


@pytest.mark.parametrize(("width", "count"), [(5, 20), (1024, 512), (1031, 20), (49152, 512), (128257, 512)])
@pytest.mark.parametrize("kind", ["distinct", "ties", "crowded", "few"])
def test_the_best_tokens_in_two_levels_are_those_of_a_flat_topk(width, count, kind):
    scores = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    if kind == "ties":
        scores = scores.round()
    elif kind == "crowded":  # whole groups of the best, and the last token
        scores[:, :: max(width // 16, 1)] += 9
        scores[:, -1] = 20
    elif kind == "few":
        scores[:, 3:] = -torch.inf
    values, ids = graphs.best(scores, count)
    assert torch.equal(values, scores.topk(min(count, width)).values)
    assert torch.equal(scores.gather(1, ids), values)
    assert len(set(ids[0, values[0].isfinite()].tolist())) == values[0].isfinite().sum()
