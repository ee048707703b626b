"""An assistant reads the start and the recent end of a long text."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gaudi_spec.drafters.bridge import SameIds
from gaudi_spec.drafters.excerpt import Excerpt, Gap, excerpt_limit
from tests.support.toy import ToyRunner, table, toy_engine

VOCABULARY = 200


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def pair(context=8192, **shared):
    """The assistant is always right, if it has the last 8 tokens."""
    target = ToyRunner(table(VOCABULARY), memory=8, cost=lambda size: max(1, size / 4), **shared)
    assistant = ToyRunner(
        table(VOCABULARY), memory=8, max_context=context, cost=lambda size: 0.08 * max(1, size / 4), **shared
    )
    return toy_engine(target, assistant)


def tokens_read(runner):
    return sum(len(window.tokens) for step in runner.steps for window in step)


@pytest.mark.parametrize("asynchronous", [False, True], ids=["host", "device"])
@pytest.mark.parametrize("checkpoints", [False, True], ids=["attention", "recurrent"])
@pytest.mark.parametrize("length", [None, 4], ids=["paced", "fixed"])
def test_drafting_goes_on_past_the_assistants_context(length, checkpoints, asynchronous):
    engine, prompts = pair(context=300, asynchronous=asynchronous), [text(900), text(200, seed=1)]
    engine.assistant.change(checkpoints=checkpoints)
    answers = engine.generate(prompts, max_new_tokens=400, num_assistant_tokens=length, prompt_lookup=False)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.token_ids == engine.target.greedy(prompt, 400)
        assert answer.accepted > 0.9 * answer.drafted > 230


@pytest.mark.parametrize(("length", "most_seconds", "most_read"), [(10, 9, 0), (30, 22, 150)])
def test_a_short_answer_to_a_long_prompt_is_never_slower_than_plain(length, most_seconds, most_read):
    engine, prompt = pair(), text(2000)
    answer = engine.generate(prompt, eos_token_ids=engine.target.greedy(prompt, length)[-1:], prompt_lookup=False)
    assert len(answer.token_ids) == length and answer.decoding_seconds <= most_seconds
    assert tokens_read(engine.assistant) <= most_read
    assert not most_read or engine.assistant.cache[0][:32] == prompt[:32]


def test_the_whole_prompt_is_read_once_the_answer_has_repaid_that():
    engine, prompt = pair(), text(600)
    engine.generate(prompt, max_new_tokens=500, prompt_lookup=False)
    assert engine.assistant.cache[0][:600] == prompt


def test_a_conversations_next_turn_reads_only_what_is_new():
    engine, prompt = pair(context=400), text(900)
    engine.reserve(1, 1100)
    answer = engine.generate(prompt, max_new_tokens=30, num_assistant_tokens=4, prompt_lookup=False)
    engine.assistant.steps.clear()
    engine.generate([*prompt, *answer.token_ids, *text(20)], max_new_tokens=3, num_assistant_tokens=1)
    assert 20 < tokens_read(engine.assistant) < 30


def test_under_the_rejection_rule_a_seeds_text_does_not_depend_on_earlier_excerpts():
    job = {"do_sample": True, "acceptance": "rejection", "seed": 1, "num_assistant_tokens": 3, "max_new_tokens": 40}
    used, fresh, prompt = pair(context=400), pair(context=400), text(900)
    for engine in (used, fresh):
        engine.assistant.memory = None  # all that it has read counts
        engine.reserve(1, 1000)
    used.generate(prompt[:850], **job)
    assert used.generate(prompt, **job).token_ids == fresh.generate(prompt, **job).token_ids


def test_a_larger_target_lets_the_assistant_attend_to_more():
    assistant, target = ToyRunner(table(2)), ToyRunner(table(2))
    assistant.cache_bytes = lambda rows, capacity: 10**6 + 20_000 * capacity
    limits = []
    for target.weight_bytes in (10**9, 4 * 10**9, 10**11):
        limits.append(excerpt_limit(assistant, target))
    assert limits == [1536, 4000, 8192 - 16]


@settings(max_examples=60)
@given(length=st.integers(1, 3000), cached=st.integers(0, 3000), tokens=st.integers(48, 2000), more=st.integers(0, 9))
def test_an_excerpt_is_the_start_and_the_end_within_the_limit(length, cached, tokens, more):
    ids = list(range(length))
    excerpt = Excerpt(SameIds(ids, 10**6), limit=600)
    excerpt.update()
    excerpt.cut(excerpt.brief_gap(min(cached, length - 1), tokens), brief=True)
    assert not excerpt.too_long
    ids += range(length, length + more)
    excerpt.update()
    start, end = excerpt.gap
    assert excerpt.ids == ids[:start] + ids[end:] and excerpt.settled == len(excerpt.ids)
    assert excerpt.gap == Gap() or (32 <= start < end <= length - 16)


def test_lookup_drafts_what_an_assistant_cannot_see():
    target, blank = ToyRunner(table(VOCABULARY), memory=3), ToyRunner(0 * table(VOCABULARY), max_context=300)
    passage = [1, 2, 3, *target.greedy([1, 2, 3], 30)]
    prompt = [*text(400), *passage, *text(400, seed=1), 1, 2, 3]
    job = {"max_new_tokens": 30, "num_assistant_tokens": 5}
    assert toy_engine(target, blank).generate(prompt, **job).accepted > 20
