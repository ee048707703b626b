"""What a tree gains over a chain, and where a chain is kept."""

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from gaudi_spec import Settings
from gaudi_spec.drafters.assistant import AssistantModel
from tests.support.toy import ToyRunner, table, toy_engine

PROMPT = list(range(40))


def pair(memory=None, free_width=16, target_nodes=31, assistant_nodes=31):
    def cost(size):
        return max(1, size / free_width)

    target = ToyRunner(table(50), cost=cost, memory=memory)
    assistant = ToyRunner(table(50, noise=0.4), cost=lambda size: 0.08 * cost(size), memory=memory)
    target.change(tree_size=target_nodes)
    assistant.change(tree_size=assistant_nodes)
    return toy_engine(target, assistant)


def windows(runner):
    return [window for step in runner.steps for window in step]


@pytest.mark.parametrize("assistant_branches", [True, False])
def test_a_tree_gives_the_same_text_in_less_time(assistant_branches):
    engine, chains = pair(assistant_nodes=31 * assistant_branches), pair(target_nodes=0)
    answers = [one.generate(PROMPT, max_new_tokens=400, prompt_lookup=False) for one in (engine, chains)]
    assert answers[0].token_ids == answers[1].token_ids == engine.target.greedy(PROMPT, 400)
    assert answers[0].decoding_seconds < (0.8 if assistant_branches else 0.9) * answers[1].decoding_seconds
    assert any(window.parents for window in windows(engine.assistant)) == assistant_branches
    assert not any(window.parents for window in windows(chains.target) + windows(chains.assistant))


@pytest.mark.parametrize(("free_width", "least", "most"), [(2, 1, 3), (16, 12, 17)])
def test_a_window_is_as_wide_as_is_free(free_width, least, most):
    engine = pair(free_width=free_width)
    answer = engine.generate(PROMPT, max_new_tokens=400, prompt_lookup=False)
    assert least < sum(window.wanted for window in windows(engine.target)) / answer.rounds < most


@pytest.mark.parametrize(
    "changes", [{"num_assistant_tokens": 3}, {"do_sample": True, "acceptance": "rejection", "tree_size": 9}]
)
def test_a_fixed_length_alone_and_the_rejection_rule_keep_chains(changes):
    engine = pair()
    assert engine.generate(PROMPT, seed=0, **changes).accepted > 10
    assert not any(window.parents for window in windows(engine.target))


def test_a_fixed_tree_has_its_size_and_its_depth_and_a_level_counts_as_one_draft():
    engine, job = pair(), {"max_new_tokens": 200, "num_assistant_tokens": 4, "prompt_lookup": False}
    chain, tree = pair().generate(PROMPT, **job), engine.generate(PROMPT, tree_size=12, **job)
    assert tree.token_ids == chain.token_ids and tree.rounds < 0.8 * chain.rounds
    verified = [window for window in windows(engine.target) if window.drafts]
    assert {window.drafts for window in verified[:-3]} == {12}
    depths = [max(window.positions()) - window.start for window in verified]
    assert max(depths) == 4 and tree.accepted < tree.drafted == sum(depths)
    assert len(engine.assistant.steps) <= 4 * tree.rounds + 1


def test_a_size_alone_bounds_a_paced_tree():
    engine = pair()
    engine.generate(PROMPT, tree_size=5)
    assert max(window.drafts for window in windows(engine.target)) == 5


def test_an_assistant_keeps_the_path_that_it_has_read():
    engine = pair()
    answer = engine.generate(PROMPT, max_new_tokens=200, num_assistant_tokens=4, tree_size=12, prompt_lookup=False)
    text_read = sum(max(window.kept - window.start, 0) for window in windows(engine.assistant))
    assert text_read - len(PROMPT) < 2 * answer.rounds < 200


@examples(max_examples=20)
@given(
    settings=st.builds(
        Settings,
        max_new_tokens=st.integers(30, 60),
        min_new_tokens=st.integers(0, 30),
        do_sample=st.booleans(),
        seed=st.integers(0, 99),
        repetition_penalty=st.sampled_from([1.0, 1.3]),
        eos_token_ids=st.lists(st.integers(0, 49), max_size=3),
        logprobs=st.just(1),
        num_assistant_tokens=st.sampled_from([None, 3]),
        tree_size=st.sampled_from([None, 2, 31]),
    ),
    memory=st.sampled_from([None, 2]),
)
def test_a_conversation_is_as_plain_whichever_paths_are_kept(settings, memory):
    engine, plain, ids = pair(memory=memory), pair(memory=memory), list(PROMPT)
    engine.reserve(1, 400)
    for _ in range(3):  # each turn reuses the cache
        answer, expected = engine.generate(ids, settings), plain.generate(ids, settings, num_assistant_tokens=0)
        assert (answer.token_ids, answer.logprobs) == (expected.token_ids, expected.logprobs)
        ids += [*answer.token_ids, 7]


def test_an_assistant_reads_on_from_a_token_that_it_lacks_under_a_penalty():
    engine = toy_engine(ToyRunner(table(50)), ToyRunner(table(50)[:, :48], cost=lambda size: 0.05))
    prompt, job = [1, 49, 2] * 6 + [1, 49], {"max_new_tokens": 20, "repetition_penalty": 1.1, "logit_bias": {2: 20}}
    drafted, plain = (engine.generate(prompt, num_assistant_tokens=length, **job) for length in (4, 0))
    assert drafted.token_ids == plain.token_ids


def test_under_the_rejection_rule_a_seed_repeats_though_the_assistant_has_less_room_than_is_asked(monkeypatch):
    room = AssistantModel.room
    monkeypatch.setattr(AssistantModel, "room", lambda drafter, row: min(room(drafter, row), 3))
    engine, job = pair(memory=1), {"do_sample": True, "acceptance": "rejection", "seed": 0, "num_assistant_tokens": 6}
    assert len({tuple(engine.generate(PROMPT, **job).token_ids) for _ in range(4)}) == 1


@pytest.mark.parametrize(
    ("nodes", "changes", "reason"),
    [(0, {}, "this runner"), (31, {"do_sample": True, "acceptance": "rejection"}, "rejection rule"), (31, {}, None)],
)
def test_a_size_that_makes_no_tree_is_reported(nodes, changes, reason, caplog):
    pair(target_nodes=nodes).generate(PROMPT, max_new_tokens=3, tree_size=9, **changes)
    assert reason in caplog.text if reason else not caplog.text
