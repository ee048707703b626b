"""The planner under a make-believe clock, in which a plain step takes one second."""

import random

import pytest

from gaudi_spec import Statistics
from gaudi_spec.decoding.planning.chances import Chances
from tests.support.toy import Clock, ToyRunner, table, toy_engine

PROMPTS = [[seed + 1, *range(30)] for seed in range(6)]


def flat(size):
    return 1 + 0.03 * (size - 1)


def steep(size):
    """Bound by memory up to three positions, and by arithmetic past them."""
    return max(1, size / 3)


def pair(noise, step=0.05, verify=flat, asynchronous=False, memory=None, vocab_size=200, chunk=24):
    clock = Clock()
    shared = {"clock": clock, "asynchronous": asynchronous, "memory": memory, "chunk": chunk}
    target = ToyRunner(table(vocab_size, scale=6), cost=verify, **shared)
    guesses = table(vocab_size, seed=0 if noise < 100 else 1, noise=noise % 100, scale=6)
    free = 3 if asynchronous else 1  # a card reads a beam in the time of one token
    return toy_engine(target, ToyRunner(guesses, cost=lambda size: step * steep(size / free), **shared))


@pytest.fixture
def whole_texts(monkeypatch):
    """The assistant takes no excerpts, as a trained drafter takes none."""
    monkeypatch.setattr("gaudi_spec.engine.engine.excerpt_limit", lambda *_: None)


def speed(engine, **changes):
    engine.generate(PROMPTS, **{"max_new_tokens": 100, "prompt_lookup": False} | changes)
    return engine.statistics.tokens_per_second


@pytest.mark.parametrize("asynchronous", [False, True], ids=["host", "device"])
@pytest.mark.parametrize("verify", [flat, steep])
def test_pacing_is_about_as_fast_as_the_best_fixed_length(verify, asynchronous):
    def make():
        return pair(0.2, verify=verify, asynchronous=asynchronous)

    best = max(speed(make(), num_assistant_tokens=length) for length in (2, 4, 6))
    assert best > 1.5
    assert speed(make()) > 0.95 * best


@pytest.mark.parametrize("asynchronous", [False, True], ids=["host", "device"])
@pytest.mark.parametrize(
    ("noise", "step", "reason"), [(100, 0.08, "guesses only"), (0, 1.0, "Try a smaller")], ids=["wrong", "slow"]
)
def test_a_useless_assistant_costs_almost_nothing(noise, step, reason, asynchronous):
    engine = pair(noise, step, steep, asynchronous)
    assert speed(engine) > 0.97
    assert reason in engine.advice()


def test_a_few_unlucky_guesses_are_not_blamed_on_the_assistants_family():
    engine = pair(100, 0.15, steep)
    speed(engine)
    ((model, admission),) = engine._planner._admissions.items()
    chances = Chances()

    def advice_after(misses):
        chances._first_choices[model].add(0, misses, 1)
        return admission.advice(chances.acceptance(model), chances.doubt(model), 1)

    assert "bad luck" in advice_after(3) and "own family" in advice_after(10)


def test_an_assistant_that_is_slower_than_its_size_suggests_is_dropped():
    engine = pair(0, step=0.05)
    engine.assistant.cost = lambda size: 1.2
    assert speed(engine) > 0.96


@pytest.mark.parametrize("length", [1, 8, 40])
def test_a_cold_first_step_does_not_leave_the_assistant_idle(length):
    engine = pair(0)
    warm, delays = engine.assistant.cost, [3]
    engine.assistant.cost = lambda size: warm(size) + (delays.pop() if delays else 0)
    engine.generate(list(range(length)), max_new_tokens=8, prompt_lookup=False)
    assert not delays
    assert engine.generate(PROMPTS[0], prompt_lookup=False).accepted > 80


def test_an_idle_assistant_is_taken_back_once_it_is_right():
    engine = pair(100)
    speed(engine)
    engine.assistant.logits = engine.target.logits
    answers = engine.generate(PROMPTS * 3, prompt_lookup=False)
    assert answers[-1].accepted > 70
    assert engine.advice() is None


def test_a_wide_batch_leaves_no_room_for_drafts():
    def elapsed(**changes):
        engine = pair(0.2, verify=steep)
        speed(engine, batch_size=6, **changes)
        return engine.target.clock.now

    assert elapsed(num_assistant_tokens=0) / elapsed() > 0.98


def test_the_first_token_never_waits_for_the_assistant():
    engine = pair(0)
    next(stream := engine.stream(PROMPTS[0], num_assistant_tokens=5))
    assert not engine.assistant.steps
    next(stream)
    assert engine.assistant.steps


def test_a_backlog_that_the_answer_cannot_repay_is_not_read(whole_texts):
    engine = pair(0)
    engine.generate(list(range(200)) * 10, max_new_tokens=40, prompt_lookup=False)
    assert not engine.assistant.steps
    assert "reading the prompt" in engine.advice()


def test_an_answer_that_ends_early_has_not_paid_for_a_long_prompt(whole_texts):
    engine, prompt = pair(0.2, step=0.09, verify=steep), [*range(200), *range(200)]
    end = engine.target.greedy(prompt, 10)[-1]
    engine.generate(prompt, max_new_tokens=128, eos_token_ids=[end], prompt_lookup=False)
    assert engine.statistics.tokens_per_second > 0.97


def test_the_targets_reading_tells_how_soon_the_assistant_can_catch_up(whole_texts):
    engine = pair(0, step=0.08, verify=lambda size: max(1, size / 10))
    engine.assistant.cost = lambda size: 0.08 * max(1, size / 10)
    origins = [token.origin for token in engine.stream(list(range(70)), prompt_lookup=False)]
    assert origins.index("assistant") < 5


def test_a_prompt_that_costs_it_over_a_step_waits_until_the_answer_is_not_a_short_one(whole_texts):
    engine = pair(0, step=0.08, verify=lambda size: max(1, size / 10))
    engine.assistant.cost = lambda size: 0.08 * max(1, size / 10)
    origins = [token.origin for token in engine.stream(list(range(130)), prompt_lookup=False)]
    assert 10 <= origins.index("assistant") < 13


def test_a_device_reads_a_long_prompt_cheaply_and_so_drafts_at_once():
    engine = pair(0, step=0.1, asynchronous=True, chunk=256)
    engine.assistant.cost = lambda size: 0.1
    origins = [token.origin for token in engine.stream(list(range(200)) * 5, max_new_tokens=30, prompt_lookup=False)]
    assert origins.index("assistant") < 8


def test_a_long_answer_repays_a_long_backlog():
    assert (
        pair(0).generate(list(range(200)) * 10, max_new_tokens=400, ignore_eos=True, prompt_lookup=False).accepted > 330
    )


def test_a_text_past_the_assistants_context_is_reported():
    engine = pair(0)
    engine.assistant.max_context = 20
    engine.generate(PROMPTS[0], max_new_tokens=40, prompt_lookup=False)
    assert "longer than its context" in engine.advice()


def test_a_slow_assistant_is_dropped_though_one_row_of_the_batch_cannot_draft():
    engine = pair(0)
    engine.assistant.cost, engine.assistant.max_context = lambda size: 1.5, 200
    engine.generate([*PROMPTS[:3], list(range(200))], max_new_tokens=150, batch_size=4, prompt_lookup=False)
    assert len(engine.assistant.steps) < 30


def test_time_spent_without_the_assistant_buys_no_probes():
    engine = pair(100, 0.15, steep)
    engine.generate(PROMPTS * 4, num_assistant_tokens=0)
    engine.statistics = Statistics()
    assert speed(engine) > 0.97


def test_lookup_takes_over_when_the_text_repeats():
    engine = pair(0.3, memory=1, vocab_size=20)
    origins = [token.origin for token in engine.stream([1], max_new_tokens=200)]
    assert origins.count("lookup") > 150


def test_a_step_that_compiled_does_not_count():
    engine, seen = pair(0), set()

    def compiling(size):
        engine.target.compilations += size not in seen
        return flat(size) if size in seen else seen.add(size) or 30.0

    engine.target.cost = compiling
    speed(engine)
    assert engine.statistics.tokens_per_round > 8


def test_a_machine_whose_speed_swings_is_paced_as_a_steady_one():
    engine, swings = pair(0.2, verify=steep), random.Random(0)
    slowdown, work = [1.0], [0.0]

    def swinging(cost):
        def timed(size):
            slowdown[0] = 3 - slowdown[0] if swings.random() < 0.02 else slowdown[0]
            work[0] += cost(size)
            return cost(size) * slowdown[0] * swings.uniform(1, 1.1)

        return timed

    engine.target.cost, engine.assistant.cost = swinging(engine.target.cost), swinging(engine.assistant.cost)
    speed(engine)
    speed(steady := pair(0.2, verify=steep))
    assert work[0] < 1.05 * steady.target.clock.now
