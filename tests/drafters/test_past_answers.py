import pytest

from gaudi_spec import Settings
from gaudi_spec.cli import serve
from gaudi_spec.cli.parser import Parser
from gaudi_spec.decoding.request import Choice
from gaudi_spec.drafters import lookup
from tests.support.toy import ToyRunner, table, toy_engine
from tests.support.trees import follow, row_of

OPENING = [90, 91, 92, 93]


def answered(answer, owner=None):
    row = row_of((answer[-1] if answer else 0, *OPENING), owner)
    for token in answer:
        row.commit(Choice(token), "target")
    return row


def remembering(*answers, owner=None):
    drafter = lookup.PastAnswers(lookup.SuffixLookup(by_default=True))
    for answer in answers:
        drafter.end(answered(answer, owner))
    return drafter


def test_boilerplate_is_drafted_with_confidence_and_what_varies_is_not():
    tokens, confidences = follow(remembering(*([1, 2, value, 3] for value in range(10, 18))), answered([]), 9)
    assert tokens[:2] == [1, 2] and tokens[3:] == [3]  # and nothing past an answer's end
    assert min(confidences[:2]) > 0.7 > 0.2 > confidences[2]


def test_the_oldest_answers_are_forgotten(monkeypatch):
    monkeypatch.setattr(lookup, "_CAPACITY", 40)
    drafter = remembering([50, 51, 52], *[[1, 2, 3]] * 5)
    assert not follow(drafter, answered([50]), 2)[0] and follow(drafter, answered([1]), 2)[0] == [2, 3]


def test_one_owners_answers_never_draft_for_another():
    drafter = remembering([1, 2, 3], owner="ann")
    assert not drafter.room(answered([], "bob"))
    drafter.end(answered([4], "bob"))
    assert follow(drafter, answered([], "bob"), 3)[0] == [4] and follow(drafter, answered([], "ann"), 3)[0] == [1, 2, 3]


@pytest.mark.parametrize(
    ("first", "second", "drafts"),
    [
        ({"prompt_lookup": True}, {"prompt_lookup": True}, True),
        ({"past_answers": True}, {"past_answers": True}, True),
        ({"prompt_lookup": True, "past_answers": False}, {"past_answers": True}, False),
        ({"past_answers": True}, {"prompt_lookup": True, "past_answers": False}, False),
        ({}, {}, False),
    ],
)
def test_an_answer_is_drafted_from_only_if_both_requests_allow_it(first, second, drafts):
    engine = toy_engine(ToyRunner(table(900), memory=3))
    earlier = engine.generate([5, 6, 7, 8], max_new_tokens=20, **first)
    answer = engine.generate([*range(200), 6, 7, 8], max_new_tokens=20, **second)  # which also grows the cache
    assert answer.token_ids == earlier.token_ids
    assert (answer.accepted > 10) == drafts
    engine.reset()
    assert engine.generate([9, 6, 7, 8], max_new_tokens=20, **second).accepted < 3


@pytest.mark.parametrize(("flags", "wanted"), [([], False), (["--prompt_lookup"], False), (["--past_answers"], True)])
def test_a_server_uses_them_only_when_asked(flags, wanted):
    serve.add_arguments(parser := Parser())
    assert serve.read_options(parser.parse_args(["--model", "any", *flags])).drafting.past_answers is wanted


def assisted():
    """The assistant is right about half of the time, and wide windows are cheap."""
    target = ToyRunner(table(900), memory=3, cost=lambda size: 1 + size / 50)
    return toy_engine(target, ToyRunner(table(900, noise=0.4), memory=3, cost=lambda size: 0.05))


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.01, "seed": 0}])
def test_they_mend_an_assistants_drafts_and_save_its_steps(sampling):
    engine, job = assisted(), Settings(max_new_tokens=60, num_assistant_tokens=6, **sampling)
    first, *_ = engine.generate([[5, 6, 7, 8]] * 4, job)
    engine.assistant.steps.clear()
    again = engine.generate([5, 6, 7, 8], job)
    assert again.token_ids == first.token_ids
    assert first.accepted < 40 and again.accepted > 45
    assert len(engine.assistant.steps) < 15


def test_an_assistant_drafts_on_from_where_past_answers_end():
    engine = assisted()
    engine.assistant.logits = engine.target.logits
    engine.generate([1, 2, 3], max_new_tokens=200, past_answers=False)  # so that the costs are known
    engine.generate([[5, 6, 7, 8]] * 8, max_new_tokens=9)
    engine.assistant.steps.clear()
    first_round = [token for token in engine.stream([5, 6, 7, 8], max_new_tokens=17) if token.completion.rounds == 1]
    assert len(first_round) > 9 and first_round[-2].origin == "assistant"
    assert engine.assistant.steps[0][0].wanted >= 9
