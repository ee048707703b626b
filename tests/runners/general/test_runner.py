"""The general runner's rows, and what its self-check finds."""

import logging
import random

import pytest
import torch
from transformers import cache_utils

import gaudi_spec
from gaudi_spec.errors import InputError
from gaudi_spec.loading.candidates import Demand
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.general.cache import TextCache
from gaudi_spec.runners.general.runner import GeneralRunner
from tests.support.slots import check_against, family_model
from tests.support.tiny import greedy_reference, tiny_checkpoint, tiny_model
from tests.support.zoo import own_text, zoo_checkpoint, zoo_model

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [40, 41], [99, 3, 17, 200]]
PLAIN = {"max_new_tokens": 8, "ignore_eos": True}


@pytest.fixture
def read(monkeypatch):
    """How many tokens each forward pass has read."""
    counts, original = [], TextCache.read
    monkeypatch.setattr(
        TextCache,
        "read",
        lambda self, text, wanted: counts.append(len(text) - self.length) or original(self, text, wanted),
    )
    return counts


@pytest.mark.parametrize("family", ["falcon_h1", "deepseek_v4", "inkling_text", "bloom"])
def test_uneven_rows_with_rejections_and_prefixes_give_uncached_logits(family):
    model = zoo_model(family)
    check_against(model, GeneralRunner(model), random.Random(0), tolerance=1e-3)


@pytest.mark.parametrize("family", ["nemotron_h", "jamba", "rwkv", "recurrent_gemma"])
def test_a_window_may_start_anywhere_whatever_the_cache_can_do(family):
    model, dice, text = zoo_model(family), random.Random(0), []
    (runner := GeneralRunner(model)).reserve(1, 256)
    for _ in range(40):
        start, width = max(len(text) - dice.choice([0, 0, 0, 1, 3, 9]), 0), dice.choice([1, 1, 1, 4, 18])
        text[start:] = dice.choices(range(300), k=width)
        wanted, drafts = min(dice.choice([0, 1, 4]), width), min(dice.choice([0, 2, 6]), len(text))
        got = runner.step([Window(0, start, text[start:], wanted, drafts=drafts)])
        expected = model(torch.tensor([text]), use_cache=False).logits[0, len(text) - wanted :]
        torch.testing.assert_close(got, expected, atol=2e-3, rtol=1e-3)


def test_no_token_is_read_twice_for_a_rollback_or_a_conversations_next_turn(tmp_path, read):
    folders = [zoo_checkpoint(tmp_path / str(noise), zoo_model("falcon_h1", noise)) for noise in (0, 0.1)]
    engine, turn = gaudi_spec.load(*folders, runner="general", device="cpu"), [*range(1, 71), 0, 9, 9]
    answer = engine.generate(turn, max_new_tokens=30, ignore_eos=True, num_assistant_tokens=3)
    assert answer.accepted < answer.drafted and read.count(70) == 0 and max(read[read.index(71) :]) == 71
    assert sum(count > 16 for count in read[read.index(71) :]) == 2  # the prompt, by the target and by the assistant
    read.clear()
    later = engine.generate([*turn[:71], 8, 8], **PLAIN, num_assistant_tokens=0)
    assert (later.cached_tokens, max(read)) == (71, 2)
    assert later.token_ids == own_text(zoo_model("falcon_h1"), later.prompt_ids, 8)[0]


def test_a_row_goes_on_after_a_step_that_was_interrupted_halfway():
    model, text, armed = zoo_model("nemotron_h"), list(range(5, 30)), []

    def interrupt(*_):
        if armed:
            raise armed.pop()

    model.model.layers[-1].register_forward_hook(interrupt)
    (runner := GeneralRunner(model)).reserve(1, 64)
    runner.step([Window(0, 0, text[:20], 0)])
    armed.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        runner.step([Window(0, 20, text[20:], 1)])
    assert runner.reusable(0, 20) == 0
    expected = model(torch.tensor([text]), use_cache=False).logits[0, -1:]
    torch.testing.assert_close(runner.step([Window(0, 20, text[20:], 1)]), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_finds_a_scan_that_ignores_the_state_and_a_rollback_that_leaves_a_trace(dtype, monkeypatch):
    healthy = GeneralRunner(model := zoo_model("mamba2").to(dtype)).traits
    assert healthy.drafts and healthy.copies_prefix
    forgetful = GeneralRunner(zoo_model("mamba").to(dtype)).traits
    assert forgetful.drafts and not forgetful.copies_prefix

    def crop_all_but_the_state(layer, count, crop=cache_utils.LinearAttentionLayer.crop):
        states = dict(layer.recurrent_states)
        crop(layer, count)
        layer.recurrent_states = states

    monkeypatch.setattr(cache_utils.LinearAttentionLayer, "crop", crop_all_but_the_state)
    assert "rejected drafts move" in GeneralRunner(model).why_no_drafts


@pytest.mark.both_envs
@pytest.mark.parametrize("family", ["mamba", "bloom", "rwkv", "recurrent_gemma"])
def test_a_model_that_would_read_its_padding_gets_its_own_answers_in_a_batch(tmp_path, family):
    sizes = {"num_hidden_layers": 3, "lru_width": 64} if family == "recurrent_gemma" else {}
    engine = gaudi_spec.load(tiny_checkpoint(tmp_path, family, **sizes), device="cpu")
    answers = engine.generate(PROMPTS, batch_size=3, prompt_lookup=True, **PLAIN)
    assert engine.runner_name == "general"
    assert [one.token_ids for one in answers] == [own_text(tiny_model(family, **sizes), ids, 8)[0] for ids in PROMPTS]


def test_longrope_switches_its_factors_as_the_text_grows(tmp_path):
    model = family_model("phi3-longrope")
    engine = gaudi_spec.load(zoo_checkpoint(tmp_path, model), tmp_path, runner="general", device="cpu")
    answer = engine.generate(list(range(5, 41)), max_new_tokens=12, ignore_eos=True, num_assistant_tokens=3)
    assert answer.token_ids == greedy_reference(model, answer.prompt_ids, 12)


@pytest.mark.both_envs
def test_a_model_that_cannot_be_rolled_back_decodes_plainly_and_says_so(tmp_path, tiny_target, caplog):
    folder = tiny_checkpoint(tmp_path, "rwkv")
    with caplog.at_level(logging.WARNING):
        engine = gaudi_spec.load(folder, tiny_target, device="cpu")
        assert gaudi_spec.load(tiny_target, folder, device="cpu").assistant is None
    assert "without drafts: its cache cannot be rolled back" in caplog.text and "is not used" in caplog.text
    answer = engine.generate([5, 6] * 9, num_assistant_tokens=3, **PLAIN)
    assert (answer.token_ids, answer.drafted) == (greedy_reference(tiny_model("rwkv"), [5, 6] * 9, 8), 0)
    with pytest.raises(InputError, match=r"gets no drafts.*Drop --compare"):
        prepare(folder, None, LoadOptions(device="cpu"), Demand(without_drafts="Drop --compare.")).load()
