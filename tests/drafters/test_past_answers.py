import pytest

from gaudi_spec import Settings
from gaudi_spec.cli import serve
from gaudi_spec.cli.parser import Parser
from gaudi_spec.decoding.request import Choice, Request
from gaudi_spec.decoding.row import Row
from gaudi_spec.drafters import past_answers
from gaudi_spec.drafters.lookup import SuffixLookup
from tests.support.toy import ToyRunner, table, toy_engine

OPENING = [90, 91, 92, 93]


def row_of(answer):
    row = Row(Request((answer[-1] if answer else 0, *OPENING), Settings()), 0, None, 100, lambda: 0.0)
    for token in answer:
        row.commit(Choice(token), "target")
    return row


def remembering(*answers):
    drafter = past_answers.PastAnswers(SuffixLookup(by_default=True))
    for answer in answers:
        drafter.end(row_of(answer))
    return drafter


def test_boilerplate_is_drafted_with_confidence_and_what_varies_is_not():
    draft = remembering(*([1, 2, value, 3] for value in range(10, 18))).guess(row_of([]), 9)
    assert draft.tokens[:2] == [1, 2] and draft.tokens[3:] == [3]  # and nothing past an answer's end
    assert min(draft.evidence[:2]) > 0.8 > 0.2 > draft.evidence[2]


def test_the_oldest_answers_are_forgotten(monkeypatch):
    monkeypatch.setattr(past_answers, "_CAPACITY", 40)
    drafter = remembering([50, 51, 52], *[[1, 2, 3]] * 5)
    assert not drafter.guess(row_of([50]), 2).tokens and drafter.guess(row_of([1]), 2).tokens == [2, 3]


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
def test_their_votes_mend_an_assistants_drafts_and_their_hints_save_its_steps(sampling, monkeypatch):
    monkeypatch.setattr("gaudi_spec.decoding.pacing.bidder._SURE", 2)  # or their own drafts would be taken
    engine, job = assisted(), Settings(max_new_tokens=60, num_assistant_tokens=6, **sampling)
    first, *_ = engine.generate([[5, 6, 7, 8]] * 4, job)
    engine.assistant.steps.clear()
    tokens = list(engine.stream([5, 6, 7, 8], job))
    assert [token.id for token in tokens] == first.token_ids
    assert first.accepted < 40 and sum(token.origin == "assistant" for token in tokens) >= 50
    assert len(engine.assistant.steps) < 15


def test_an_assistant_drafts_on_from_where_past_answers_end():
    engine = assisted()
    engine.assistant.logits = engine.target.logits
    engine.generate([1, 2, 3], max_new_tokens=200, past_answers=False)  # so that the costs are known
    engine.generate([[5, 6, 7, 8]] * 8, max_new_tokens=9)
    engine.assistant.steps.clear()
    first_round = [token for token in engine.stream([5, 6, 7, 8], max_new_tokens=17) if token.completion.rounds == 1]
    assert sum(token.origin == "assistant" for token in first_round) > 8
    assert engine.assistant.steps[0][0].wanted == 9
