"""What goes into the positions that a step has to spare: runner-ups in the target's, and hints in the assistant's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaudi_spec import Settings
from tests.support.toy import ToyRunner, table, toy_engine

PROMPT = list(range(40))


def pair(noise=0.4, memory=None, vocab_size=50, free_width=8):
    def cost(size):
        return max(1, size / free_width)

    target = ToyRunner(table(vocab_size), cost=cost, memory=memory)
    return toy_engine(
        target, ToyRunner(table(vocab_size, noise=noise), cost=lambda size: 0.08 * cost(size), memory=memory)
    )


def windows(runner):
    return [window for step in runner.steps for window in step]


def test_runner_ups_give_the_same_text_in_less_time():
    engine, without = pair(), pair()
    without.target.change(runner_ups=False)
    answers = [one.generate(PROMPT, max_new_tokens=400, prompt_lookup=False) for one in (engine, without)]
    assert answers[0].token_ids == answers[1].token_ids == engine.target.greedy(PROMPT, 400)
    assert answers[0].decoding_seconds < 0.9 * answers[1].decoding_seconds
    assert not any(window.runner_ups for window in windows(without.target))


def test_runner_ups_are_left_out_where_width_is_dear():
    engine = pair(free_width=2)
    answer = engine.generate(PROMPT, max_new_tokens=400, prompt_lookup=False)
    assert sum(len(window.runner_ups) for window in windows(engine.target)) < 0.1 * answer.rounds


@pytest.mark.parametrize("changes", [{"num_assistant_tokens": 3}, {"do_sample": True, "acceptance": "rejection"}])
def test_no_runner_ups_at_a_fixed_length_or_under_the_rejection_rule(changes):
    engine = pair()
    assert engine.generate(PROMPT, seed=0, **changes).accepted > 10
    assert not any(window.runner_ups for window in windows(engine.target))


@given(
    settings=st.builds(
        Settings,
        max_new_tokens=st.integers(30, 90),
        min_new_tokens=st.integers(0, 30),
        do_sample=st.booleans(),
        seed=st.integers(0, 99),
        repetition_penalty=st.sampled_from([1.0, 1.3]),
        eos_token_ids=st.lists(st.integers(0, 49), max_size=3),
        logprobs=st.just(1),
    ),
    memory=st.sampled_from([None, 2]),
)
def test_a_conversation_is_as_plain_whatever_follows_a_runner_up(settings, memory):
    engine, plain, ids = pair(memory=memory), pair(memory=memory), list(PROMPT)
    engine.reserve(1, 400)
    for _ in range(3):  # each turn reuses the cache, which lacks an accepted runner-up
        answer, expected = engine.generate(ids, settings), plain.generate(ids, settings, num_assistant_tokens=0)
        assert (answer.token_ids, answer.logprobs) == (expected.token_ids, expected.logprobs)
        ids += [*answer.token_ids, 7]


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "seed": 1}], ids=["greedy", "sampled"])
def test_hints_save_steps_of_the_assistant_and_change_no_draft(sampling, monkeypatch):
    engine, without = (pair(memory=1, vocab_size=400) for _ in range(2))
    without.assistant.change(width_invariant=False)
    job = Settings(max_new_tokens=300, num_assistant_tokens=5, temperature=0.3, **sampling)
    monkeypatch.setattr("gaudi_spec.decoding.pacing.bidder._SURE", 2)  # or lookup's drafts would be taken
    assert engine.generate(PROMPT, job).token_ids == without.generate(PROMPT, job).token_ids
    assert engine.target.steps == without.target.steps
    assert len(engine.assistant.steps) < 0.9 * len(without.assistant.steps)
