"""Trees that grow on a card, on toy runners that resolve placeholders as a card does."""

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from gaudi_spec import Settings
from gaudi_spec.card.drafting import CardTrees
from gaudi_spec.decoding.request import Request
from tests.support.sessions import arrivals, come_and_go
from tests.support.toy import ToyRunner, table, toy_engine

PROMPT = list(range(40))


def pair(memory=None, nodes=63, assistant=True):
    shared = {"memory": memory, "asynchronous": True, "chunk": 64}
    target = ToyRunner(table(50), cost=lambda size: 1 + size / 300, **shared)
    target.change(tree_size=nodes)
    helper = ToyRunner(table(50, noise=0.4), cost=lambda size: 0.1, **shared)
    return toy_engine(target, helper if assistant else None)


def windows(runner):
    return [window for step in runner.steps for window in step]


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "top_p": 0.9, "seed": 0}], ids=["greedy", "top-p"])
def test_a_tree_gives_a_chains_text_in_less_time(sampling):
    engines = pair(), pair(nodes=0)
    tree, chain = (one.generate(PROMPT, max_new_tokens=200, prompt_lookup=False, **sampling) for one in engines)
    assert tree.token_ids == chain.token_ids
    assert tree.decoding_seconds < 0.8 * chain.decoding_seconds
    assert [max(window.drafts for window in windows(one.target)) > 15 for one in engines] == [True, False]


def test_lookup_adds_its_nodes_to_those_that_the_host_has_not_seen():
    engines = pair(memory=1), pair(memory=1)
    alone, both = (
        one.generate(PROMPT, max_new_tokens=200, prompt_lookup=lookup, num_assistant_tokens=6, tree_size=7)
        for one, lookup in zip(engines, (False, True), strict=True)
    )
    assert both.token_ids == alone.token_ids and both.rounds < alone.rounds


def test_a_card_hands_over_its_guesses_for_recycling():
    engine = pair(memory=1, assistant=False)
    answer = engine.generate([1], max_new_tokens=60, prompt_lookup=True, do_sample=True, seed=0)
    assert answer.token_ids == engine.generate([1], answer.request.settings, num_assistant_tokens=0).token_ids
    token = answer.token_ids[20]
    guesses = engine.recycled.shared[None, token]
    assert max(guesses, key=guesses.get) == engine.target.greedy([token], 1)[0]


@examples(max_examples=15)
@given(
    jobs=arrivals(
        st.builds(
            Request,
            st.lists(st.integers(0, 49), min_size=1, max_size=30).map(tuple),
            st.builds(
                Settings,
                max_new_tokens=st.integers(10, 30),
                min_new_tokens=st.sampled_from([0, 8]),
                do_sample=st.booleans(),
                seed=st.integers(0, 99),
                repetition_penalty=st.sampled_from([1.0, 1.0, 1.3]),
                eos_token_ids=st.lists(st.integers(0, 49), max_size=1),
                num_assistant_tokens=st.sampled_from([None, None, 4]),
                tree_size=st.sampled_from([None, 2, 31]),
            ),
        ),
        most=4,
    ),
    rows=st.sampled_from([1, 3, 12]),
    memory=st.sampled_from([None, 2]),
)
def test_rows_that_come_and_go_get_the_hosts_plain_text(jobs, rows, memory):
    plain = toy_engine(ToyRunner(table(50), memory=memory))
    for request, tokens in come_and_go(pair(memory), jobs, rows, 64).items():
        expected = plain.generate(list(request.prompt_ids), request.settings, num_assistant_tokens=0).token_ids
        assert [token.id for token in tokens] == expected[: len(tokens)]


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "top_p": 0.9, "seed": 0}], ids=["greedy", "top-p"])
@pytest.mark.parametrize(
    ("rows", "tree_size", "lookup"), [(1, 31, False), (1, None, False), (1, 9, True), (3, 7, False), (12, 3, False)]
)
def test_reading_ahead_gives_the_same_drafts_in_no_more_steps(sampling, rows, tree_size, lookup, monkeypatch):
    def decode():
        engine, prompts = pair(memory=3), [PROMPT[at:] for at in range(rows)]
        job = {"num_assistant_tokens": 3, "tree_size": tree_size, "prompt_lookup": lookup, "max_new_tokens": 40}
        answers = engine.generate(prompts, batch_size=rows, **job, **sampling)
        ahead = sum(step[0].wanted > 1 and not step[0].parents for step in engine.assistant.steps)
        return [(one.token_ids, one.rounds, one.accepted) for one in answers], len(engine.assistant.steps), ahead

    answers, steps, ahead = decode()
    monkeypatch.setattr(CardTrees, "read_ahead", lambda *_: None)
    expected, usual, _ = decode()
    assert answers == expected
    assert ahead > 2 and steps <= usual + rows


def test_windows_narrow_where_the_runners_up_are_never_right():
    def width(guesses):
        target = ToyRunner(table(50), cost=lambda size: 1 + size / 300, asynchronous=True, chunk=64)
        engine = toy_engine(target, ToyRunner(guesses, cost=lambda size: 0.1, asynchronous=True))
        engine.generate(PROMPT, max_new_tokens=200, prompt_lookup=False)
        return sum(window.wanted for window in windows(target)[-25:-5])

    all_or_nothing = table(50)
    all_or_nothing[::3] *= -1
    assert width(all_or_nothing) < 0.5 * width(table(50, noise=0.4))


def test_a_plain_round_that_is_short_after_a_stall_does_not_make_drafts_look_dear():
    engine, stalls = pair(), iter([0, 0, 0.95, -0.95])
    engine.target.cost = lambda size: 1 + size / 300 + next(stalls, 0)
    assert engine.generate(PROMPT, max_new_tokens=100, prompt_lookup=False).rounds < 40
