"""The scheduler over a toy model and a make-believe clock."""

import sys
from contextlib import suppress
from itertools import count, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaudi_spec import Settings
from gaudi_spec.prefixes.matching import common_prefix
from tests.support.sessions import arrivals, come_and_go
from tests.support.toy import ToyRunner, table, toy_engine, toy_pair

END = 0  # of a message
SYSTEM = [*range(1, 41), END]
OPENING = [45, 46]  # the template's, before each answer
KINDS = {
    "ragged": {},
    "padded": {"ragged": False},
    "card": {
        "ragged": False,
        "accelerator": True,
        "tree_size": 0,
        "width_invariant": False,
    },
    "recurrent": {"checkpoints": True},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def engine_of(kind, noise=0.0, **traits):
    engine = toy_pair(noise=noise, eos=(END,))
    for runner in (engine.target, engine.assistant):
        runner.change(**KINDS[kind] | traits)
    engine.target.cost = lambda size: max(1, size / 4)
    return toy_engine(engine.target, engine.assistant, eos=(END,))


def request(engine, ids, tokens=8, sample=0, **changes):
    return engine.prompts.request(ids, Settings(max_new_tokens=tokens, ignore_eos=True, **changes), sample=sample)


def finish(loop):
    return {token.request: token.completion for _ in iter(lambda: loop.busy, False) for token in loop.advance()}


def times_read(runner, slot):
    return sum(window.start <= slot < window.end for step in runner.steps for window in step)


@every_kind
def test_a_decoding_row_waits_for_one_chunk_of_other_prompts_at_most(kind):
    engine = engine_of(kind)
    clock, chunk = engine.target.clock, engine.target.traits.chunk
    stream = request(engine, [7], 400, num_assistant_tokens=0)
    with engine.session(3, 512) as loop:
        loop.submit(stream)
        loop.advance()
        for first in (1, 2):
            loop.submit(request(engine, [first] * 400, 1))
        times = [clock.now for _ in iter(lambda: loop.busy, False) for one in loop.advance() if one.request is stream]
    longest = max(later - earlier for earlier, later in pairwise(times))
    assert 1 < longest <= engine.target.cost(chunk if kind == "card" else chunk // 2) + 1


@pytest.mark.parametrize(("kind", "length"), [("ragged", None), ("recurrent", 4), ("card", 4)])
def test_a_decoding_row_does_not_wait_for_the_assistant_to_prefill_a_whole_prompt(kind, length):
    engine, job = engine_of(kind), {"num_assistant_tokens": length, "prompt_lookup": False}
    engine.target.cost = lambda size: 1 + size / 50
    steps, read, answers = engine.assistant.steps, [], {}
    with engine.session(3, 1024) as loop:
        loop.submit(request(engine, [7], 300, **job))
        for sample in (0, 1):
            loop.submit(request(engine, [1] * 700, 150, sample, **job))
        while loop.busy:
            before = len(steps)
            answers |= {token.request: token.completion for token in loop.advance()}
            read.append(sum(len(window.tokens) for step in steps[before:] for window in step))
    assert max(read) < 250  # a twentieth of the target's size, it reads 160 in the time of half the target's chunk
    assert all(answer.accepted > 50 for answer in answers.values())
    assert times_read(engine.assistant, 500) == 1


def test_a_prompt_beside_a_stream_is_hardly_later_than_alone():
    def first_token_seconds(beside):
        engine = engine_of("ragged", chunk=64)
        long = request(engine, [1] * 1500)
        with engine.session(2, 2048) as loop:
            if beside:
                loop.submit(request(engine, [7], 2000))
                for _ in range(20):
                    loop.advance()
            loop.submit(long)
            return finish(loop)[long].first_token_seconds

    assert first_token_seconds(beside=True) < 1.1 * first_token_seconds(beside=False)


@every_kind
def test_short_prompts_pass_a_long_one_and_never_starve_it(kind):
    engine, steps, ended = engine_of(kind), 0, []
    long = request(engine, [1] * 300, 1)
    with engine.session(4, 512) as loop:
        loop.submit(long)
        while long not in ended:
            while loop.pending < 4:
                loop.submit(request(engine, [2 + steps % 40, loop.pending] * 3, 2))
            ended += [token.request for token in loop.advance() if token.finish_reason]
            steps += 1
    assert len(ended) > 10
    assert steps <= 2 * 300 / (engine.target.traits.chunk // 4)  # a quarter of a chunk in every other step


@every_kind
@pytest.mark.parametrize("reasoning", [0, 30], ids=["whole answers", "answers without their reasoning"])
def test_interleaved_conversations_each_reuse_all_their_history(kind, reasoning):
    engine = engine_of(kind)
    histories, unchanged = {user: list(SYSTEM) for user in (1, 2, 3)}, {}
    with engine.session(3, 512) as loop:
        for junk in (7, 8, 9):
            loop.submit(request(engine, [junk] * 200))
        finish(loop)
        for turn, user in enumerate([1, 2, 3, 2, 2, 1, 3, 3, 1, 2]):
            history = histories[user] = [*histories[user], user, 10 + turn, END]
            loop.submit(request(engine, [*history, *OPENING, *[47] * bool(reasoning)], 6 + reasoning))
            (answer,) = finish(loop).values()
            assert answer.token_ids == engine.target.greedy(answer.prompt_ids, 6 + reasoning)
            assert answer.cached_tokens >= unchanged.get(user, len(SYSTEM) if turn else 0)
            histories[user] = [*history, *OPENING, *answer.token_ids[reasoning:], END]
            # An answer's last token has not been read.
            unchanged[user] = len(history) if reasoning else len(histories[user]) - 2


@every_kind
@pytest.mark.parametrize("questions", [[[at, at, END] for at in range(1, 9)], [[]] * 8], ids=["system prompt", "n=8"])
def test_requests_that_arrive_together_read_their_common_prefix_once(kind, questions):
    engine = engine_of(kind)
    prompts = [[*SYSTEM, *question, *OPENING] for question in questions]
    job = {"max_new_tokens": 9, "ignore_eos": True, "num_assistant_tokens": 2, "prompt_lookup": False}
    answers = engine.generate(prompts, batch_size=8, **job)
    assert [answer.token_ids for answer in answers] == [engine.target.greedy(prompt, 9) for prompt in prompts]
    assert [answer.cached_tokens >= len(SYSTEM) for answer in answers] == [False] + [True] * 7
    assert engine.acceptance_by_depth() == [1, 1] and all(answer.accepted for answer in answers)
    assert times_read(engine.target, len(SYSTEM) - 1) == times_read(engine.assistant, 20) == 1


def test_a_new_conversation_in_a_batch_displaces_only_the_one_that_is_over():
    engine = engine_of("ragged")
    prompts = [[user] * 30 + [END] for user in (1, 2, 3, 4)]
    engine.generate(prompts, max_new_tokens=2, batch_size=4)
    answers = engine.generate([[9] * 30, *([*prompt, 5] for prompt in prompts[:3])], max_new_tokens=2, batch_size=4)
    assert [answer.cached_tokens >= 31 for answer in answers] == [False, True, True, True]


@pytest.mark.parametrize("steps", [1, 99], ids=["cancelled in its prefill", "answered"])
def test_a_prompt_that_is_sent_again_displaces_no_other_conversation(steps):
    engine, first, second = engine_of("ragged"), [1] * 60 + [END], [2] * 60 + [END]
    with engine.session(2, 128) as loop:
        for prompt, taken in [(first, 99), (second, steps), (second, 99)]:
            loop.submit(request(engine, prompt))
            for _ in range(taken):
                loop.advance()
            loop.cancel()
    assert engine.generate([*first, 5], max_new_tokens=1).cached_tokens >= len(first)


def test_a_recurrent_assistant_of_an_attention_target_reads_a_system_prompt_once():
    engine = engine_of("ragged")
    engine.assistant.change(checkpoints=True)
    for user in (1, 2):
        engine.generate([*SYSTEM, *[user] * 20, END, *OPENING], max_new_tokens=9, num_assistant_tokens=2)
    assert times_read(engine.assistant, 20) == 1


def test_ctrl_c_at_any_line_leaves_every_row_usable_and_no_false_prefix():
    def interrupt_once(frame, event, _):
        if not frame.f_code.co_filename.endswith(("/scheduler.py", "/placement.py", "/prefixes/cache.py")):
            return None
        line = frame.f_code, frame.f_lineno
        if event == "line" and (visit := next(visits.setdefault(line, count()))) < 2 and (line, visit) not in tried:
            tried.add((line, visit))
            raise KeyboardInterrupt
        return interrupt_once

    engine, tried, before = engine_of("ragged", rope_switch=33), set(), None
    prompts = [[1] * 30, [1] * 28 + [2], [3] * 5]
    expected = [engine.target.greedy(prompt, 6) for prompt in prompts]
    job = {"max_new_tokens": 6, "ignore_eos": True, "num_assistant_tokens": 2}
    tracer = sys.gettrace()
    while len(tried) != before:
        before, visits = len(tried), {}
        with suppress(KeyboardInterrupt):
            sys.settrace(interrupt_once)
            engine.generate(prompts[::-1], batch_size=2, **job)
        sys.settrace(tracer)
        assert [answer.token_ids for answer in engine.generate(prompts, batch_size=2, **job)] == expected
    assert len(tried) > 100


def test_a_runner_that_cannot_copy_reuses_only_a_rows_own_prefix():
    engine = engine_of("padded", copies_prefix=False)
    first = engine.generate([SYSTEM, SYSTEM], max_new_tokens=4, batch_size=2)
    later = [engine.generate(prompt, max_new_tokens=4) for prompt in ([*SYSTEM, 5], [9] * 30, [9] * 30)]
    assert [answer.cached_tokens for answer in (*first, *later)] == [0, 0, len(SYSTEM), 0, 29]


def test_a_row_that_waits_for_a_cancelled_one_reads_on_from_where_that_stopped():
    engine = engine_of("ragged")
    leader, follower = (request(engine, [3] * 100, sample=sample) for sample in (0, 1))
    with engine.session(2, 128) as loop:
        loop.submit(leader)
        loop.submit(follower)
        loop.advance()
        loop.cancel(leader)
        answer = finish(loop)[follower]
    assert (answer.cached_tokens, answer.token_ids) == (24, engine.target.greedy([3] * 100, 8))


def test_no_prefix_is_shared_across_the_rope_switch():
    engine = engine_of("ragged", rope_switch=60)
    short, long = engine.generate([SYSTEM, SYSTEM * 2], max_new_tokens=3, batch_size=2)
    assert short.cached_tokens == long.cached_tokens == 0


def test_a_card_prefills_all_its_prompts_in_the_same_steps():
    engine = engine_of("card")
    engine.generate([[first] * 48 for first in range(1, 5)], max_new_tokens=1, batch_size=4)
    assert [len(step) for step in engine.target.steps] == [4, 4]


@given(st.lists(st.integers(0, 1), max_size=20), st.lists(st.integers(0, 1), max_size=20))
def test_the_common_prefix_is_found(first, second):
    expected = max(length for length in range(min(len(first), len(second)) + 1) if first[:length] == second[:length])
    assert common_prefix(first, second) == common_prefix(first, second, expected // 2) == expected


parts = st.lists(st.sampled_from([SYSTEM, SYSTEM[:20], [1, END], [2, 3, END], OPENING]), min_size=1, max_size=4)


@every_kind
@given(data=st.data(), rows=st.integers(1, 4))
def test_rows_that_share_prefixes_and_come_and_go_equal_their_prompts_alone(kind, data, rows):
    engine, reference = engine_of(kind, noise=0.4), ToyRunner(table(50))

    def make(parts, length):
        return request(engine, [token for part in parts for token in part], 12, num_assistant_tokens=length)

    requests = st.builds(make, parts, st.none() | st.integers(0, 15))
    for one, tokens in come_and_go(engine, data.draw(arrivals(requests, 10)), rows, 256).items():
        assert [token.id for token in tokens] == reference.greedy(one.prompt_ids, len(tokens))
        assert [bool(token.finish_reason) for token in tokens] == [at == 11 for at in range(len(tokens))]
