"""Slow grammars beside other clients, by a make-believe clock."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from gaudi_spec import Settings
from gaudi_spec.decoding import constraint
from gaudi_spec.decoding.request import owner_of
from gaudi_spec.engine import vocabulary
from gaudi_spec.errors import InputError
from tests.decoding.test_constraint import PROMPT, pair

STEP = 0.001  # seconds
DIGITS = Settings(regex="[0-9]{60}", max_new_tokens=70, num_assistant_tokens=3)


@pytest.fixture
def slowed(monkeypatch):
    """An engine, whose masks take the seconds that its `mask_seconds` gives."""
    engine, bits = pair(), constraint._bits
    clock = engine.target.clock
    engine.target.cost, engine.assistant.cost, engine.mask_seconds = lambda _: STEP, lambda _: 0, lambda: 0

    def slow_bits(matcher):
        clock.now += engine.mask_seconds()
        return bits(matcher)

    monkeypatch.setattr(constraint, "time", SimpleNamespace(thread_time=clock, perf_counter=clock))
    monkeypatch.setattr(constraint, "_bits", slow_bits)
    return engine


def served(engine, settings, owner=owner_of("key")):  # noqa: B008
    return replace(engine.prompts.request(PROMPT, settings), owner=owner)


@pytest.mark.parametrize("asks", [1, 3])
@pytest.mark.parametrize("seconds", [0.002, 0.008, 0.02])
def test_slow_grammars_sit_out_steps_for_another_client_and_keep_their_answers(slowed, seconds, asks):
    expected, clock = slowed.generate(PROMPT, DIGITS).token_ids, slowed.target.clock
    slow = [served(slowed, DIGITS) for _ in range(asks)]
    other = served(slowed, Settings(max_new_tokens=100, ignore_eos=True, num_assistant_tokens=0))
    slowed.mask_seconds, ended = lambda: seconds, {}
    with slowed.session(4, 128) as loop:
        for request in slow:
            loop.submit(request)
        for _ in range(3):
            loop.advance()
        began = clock.now
        loop.submit(other)
        while loop.busy:
            ended |= {token.request: (clock.now, token.completion) for token in loop.advance()}
    assert ended[other][0] - began < 2.5 * 100 * STEP
    assert [ended[request][1].token_ids for request in slow] == [expected] * asks


def test_a_slow_grammar_that_is_sent_again_and_again_inherits_its_debt(slowed):
    short, clock = Settings(regex="[0-9]{9}", max_new_tokens=1), slowed.target.clock
    slow = [served(slowed, short, owner_of("key", str(salt))) for salt in range(100)]
    other = served(slowed, Settings(max_new_tokens=100, ignore_eos=True, num_assistant_tokens=0))
    slowed.mask_seconds, began = lambda: 0.02, clock.now
    tokens = slowed.run([other, *slow], batch_size=2)
    ended = [clock.now for token in tokens if token.request is other and token.finish_reason]
    assert ended[0] - began < 2 * 100 * STEP


def test_a_long_forced_text_is_kept_to_the_end(monkeypatch):
    monkeypatch.setattr(vocabulary, "_READ_BYTES", 17)
    assert pair().generate(PROMPT, regex="(the é){12}", max_new_tokens=100).text == "the é" * 12


def test_masks_that_stay_over_the_budget_end_a_clients_answer_but_one_pause_does_not(slowed):
    plain = replace(DIGITS, num_assistant_tokens=0)
    requests = [served(slowed, plain), served(slowed, plain), served(slowed, plain, owner=None)]
    pauses = iter([0, 0, 5.0])
    answers = []
    for request, slowed.mask_seconds in zip(requests, [lambda: next(pauses, 0), *[lambda: 0.03] * 2], strict=True):
        answers.append(list(slowed.run([request]))[-1].completion)
    assert [answer.finish_reason for answer in answers] == ["eos", "error", "eos"]
    assert "at new token 4: its masks take over 25 ms" in answers[1].error


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a clock for each thread")
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_mask_that_goes_on_and_on_is_given_up(monkeypatch, drafts):
    engine, bits, release = pair(), constraint._bits, threading.Event()
    settings = replace(DIGITS, num_assistant_tokens=drafts)
    requests = [served(engine, one) for one in (settings, settings, Settings(max_new_tokens=5, ignore_eos=True))]

    def endless(matcher):
        assert threading.current_thread() is not threading.main_thread()
        while not release.is_set():
            pass
        return bits(matcher)

    monkeypatch.setattr(constraint, "_bits", endless)
    try:
        answers = {token.request: token.completion for token in engine.run(requests)}
        monkeypatch.undo()
        later = ThreadPoolExecutor(1).submit(lambda: (served(engine, settings), release.is_set()))
        assert not wait([later], 0.05).done
    finally:
        release.set()
    assert [answers[one].finish_reason for one in requests] == ["error", "error", "length"]
    assert "masks take over" in answers[requests[1]].error
    request, waited = later.result()
    assert waited and list(engine.run([request]))[-1].finish_reason == "eos"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a clock for each thread")
@pytest.mark.parametrize(("drafts", "failures"), [(0, 1), (3, 0)], ids=["another answer's", "a draft's"])
def test_an_answer_outlives_a_mask_that_was_not_its_own(monkeypatch, drafts, failures):
    engine, bits, release, calls = pair(), constraint._bits, threading.Event(), count()
    settings = replace(DIGITS, num_assistant_tokens=drafts)
    expected = engine.generate(PROMPT, settings).token_ids
    requests = [served(engine, settings) for _ in range(2)]

    def endless_once(matcher):
        if matcher in chosen and next(calls) == 2:
            while not release.is_set():
                pass
        return bits(matcher)

    def note_matcher(self, matcher, *tokens):
        chosen[:] = [matcher] * (matcher is (self._lookahead if drafts else self._matcher))
        return compute(self, matcher, *tokens)

    chosen, compute = [], constraint.Constraint._compute
    monkeypatch.setattr(constraint.Constraint, "_compute", note_matcher)
    monkeypatch.setattr(constraint, "_bits", endless_once)
    try:
        answers = [token.completion for token in engine.run(requests, batch_size=2) if token.finish_reason]
    finally:
        release.set()
    assert requests[0].matcher.abandoned
    assert [answer.token_ids for answer in answers if not answer.error] == [expected] * (2 - failures)


def test_a_grammar_whose_first_mask_is_over_the_budget_is_refused(slowed):
    slowed.mask_seconds = lambda: 0.03
    with pytest.raises(InputError, match="masks take too long"):
        slowed.generate(PROMPT, regex="[0-9]{61}")


def test_a_grammar_is_shared_while_it_is_used_and_then_let_go():
    engine, settings = pair(), Settings(regex="[a-f]{5}")
    first, second = (engine.prompts.request(PROMPT, settings) for _ in range(2))
    assert first.matcher is second.matcher
    list(engine.run([first]))
    matcher = weakref.ref(first.matcher)
    del first, second
    engine.generate(PROMPT, max_new_tokens=4)
    gc.collect()
    assert matcher() is None


def test_a_request_does_not_inherit_tables_that_another_has_filled():
    engine, settings = pair(), Settings(regex="[0-9]{3}a{300000}", num_assistant_tokens=0)
    answers = [engine.generate(PROMPT, settings) for _ in range(2)]
    assert answers[0].finish_reason == "error" and len(answers[0].token_ids) > 1
    assert (answers[1].token_ids, answers[1].error) == (answers[0].token_ids, answers[0].error)
