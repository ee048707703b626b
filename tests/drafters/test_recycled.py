"""Tokens recycled from the target's own logits, on a model whose next token follows from its last."""

import pytest

from gaudi_spec import Settings
from gaudi_spec.decoding.request import Request
from gaudi_spec.drafters import recycled
from tests.support.toy import ToyRunner, table, toy_engine

SAMPLED = {"do_sample": True, "seed": 1, "prompt_lookup": True}


def alone(vocab_size=30):
    return toy_engine(ToyRunner(table(vocab_size, scale=3), memory=1, cost=lambda size: max(1, size / 16)))


def test_they_add_to_what_lookup_finds(monkeypatch):
    answer = alone().generate([1], max_new_tokens=150, **SAMPLED)
    monkeypatch.setattr(recycled.RecycledTokens, "room", lambda *_: 0)
    lookup_alone = alone().generate([1], max_new_tokens=150, **SAMPLED)
    assert answer.token_ids == lookup_alone.token_ids
    assert answer.rounds < 0.85 * lookup_alone.rounds


def test_they_are_off_where_lookup_is():
    assert alone().generate([1], do_sample=True, seed=1).drafted == 0


@pytest.mark.parametrize(
    ("past_answers", "owner", "learns"), [(True, "ann", True), (False, "ann", False), (True, "bob", False)]
)
def test_a_request_learns_from_another_only_with_past_answers_and_one_owner(past_answers, owner, learns, monkeypatch):
    monkeypatch.setattr("gaudi_spec.drafters.lookup.PastAnswers.room", lambda *_: 0)
    engine, job = alone(900), Settings(8, prompt_lookup=True, past_answers=past_answers)
    *_, first = engine.run([Request((1,), job, owner="ann")])
    *_, second = engine.run([Request((1,), job, owner=owner)])
    assert len(set(first.completion.token_ids)) == 8 and first.completion.drafted == 0
    assert (second.completion.drafted > 0) == learns


def test_a_table_is_bounded(monkeypatch):
    monkeypatch.setattr(recycled, "_CAPACITY", 50)
    engine = alone(900)
    engine.generate([1], max_new_tokens=200, **SAMPLED)
    assert 0 < len(engine.recycled.shared) <= 50
