"""What one request can learn of another's text, from counts and from the work that is done for it."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaudi_spec.decoding.request import owner_of
from gaudi_spec.prefixes.matching import BLOCK, Marks, Scope
from tests.decoding.test_scheduler import END, OPENING, SYSTEM, engine_of, every_kind, finish, request

ANYONE = owner_of(None)
LEAD_IN = [*SYSTEM, *range(1, 31)]  # a whole message, a whole block, and 7 tokens more
SECRET = [4, 8, 2, 6, 1, 9]


def owned(engine, ids, owner=ANYONE, tokens=1, **changes):
    return replace(request(engine, ids, tokens, **changes), owner=owner)


def cached(engine, ids, owner=ANYONE, tokens=1):
    (token, *_) = engine.run([owned(engine, ids, owner, tokens)])
    assert token.completion.token_ids == engine.target.greedy(ids, tokens)
    return token.completion.cached_tokens


def observed(kind, secret, guess, steps, owner=ANYONE):
    """The count that a guess is told, and every window that either model reads for it."""
    engine = engine_of(kind)
    job = {"num_assistant_tokens": 2, "prompt_lookup": False, "past_answers": False}
    with engine.session(2, 256) as loop:
        loop.submit(owned(engine, [*LEAD_IN, *secret, END, *OPENING], tokens=60, **job))
        for _ in range(steps):
            loop.advance()
        before = [len(runner.steps) for runner in (engine.target, engine.assistant)]
        loop.submit(guessing := owned(engine, guess, owner, tokens=4, **job))
        count = finish(loop)[guessing].cached_tokens
    reads = [runner.steps[first:] for runner, first in zip((engine.target, engine.assistant), before, strict=True)]
    return count, [[(one.start, one.end) for step in own for one in step if one.row == 1] for own in reads]


@every_kind
@pytest.mark.parametrize("steps", [0, 2, 12, 99], ids=["queued", "prefilling", "streaming", "answered"])
def test_a_guess_that_is_partly_right_looks_like_one_that_is_wrong(kind, steps):
    guess = [*LEAD_IN, *SECRET[:5], 3, 3, 3]
    wrong = observed(kind, [7] * 6, guess, steps)
    assert observed(kind, SECRET, guess, steps) == wrong
    assert wrong[0] in (len(SYSTEM), BLOCK)


@every_kind
@pytest.mark.parametrize("steps", [0, 12])
@pytest.mark.parametrize("other", [owner_of("key"), owner_of(None, "salt"), None])
def test_another_owner_gets_nothing_even_of_the_same_prompt(kind, steps, other):
    count, reads = observed(kind, SECRET, [*LEAD_IN, *SECRET, END, *OPENING], steps, other)
    assert (count, [own[0][0] for own in reads]) == (0, [0, 0])


def test_whole_blocks_messages_answers_and_prompts_are_reused():
    engine, prompt = engine_of("ragged"), [*LEAD_IN, *SECRET, END, *OPENING]
    engine.reserve(1, 256)
    for later, expected in [
        (prompt, len(prompt) - 1),
        ([*prompt, 5], len(prompt)),
        (prompt[:-1], len(prompt) - len(OPENING)),
        ([*LEAD_IN, 5], BLOCK),
        ([*SYSTEM, 1, 2, 9], len(SYSTEM)),
        ([*SYSTEM[:-1], 9], 0),
    ]:
        cached(engine, prompt)
        assert cached(engine, later) == expected


@pytest.mark.parametrize(
    ("lengths", "blocks"),
    [pytest.param((500, 20), [0, 7], id="near its end"), pytest.param((200, 300), [0, 0, 3], id="where two parted")],
)
def test_new_questions_on_a_document_find_a_recurrent_state(lengths, blocks):
    engine, document = engine_of("recurrent"), [1 + at % 40 for at in range(lengths[0])]
    engine.reserve(2, 1024)
    for question, count in enumerate(blocks, 41):
        assert cached(engine, [*document, *[question] * lengths[1], END, *OPENING]) == count * BLOCK


def test_owners_differ_by_key_and_by_salt_and_hold_neither():
    owners = [owner_of(*pair) for pair in [(None, None), ("ab", "c"), ("a", "bc"), ("abc", None), (None, "abc")]]
    assert len(set(owners)) == len(owners)
    assert "open-sesame" not in owner_of("open-sesame", "open-sesame")


texts = st.lists(st.sampled_from([[END], [1], [2] * 30, [1] * 63]), max_size=8).map(lambda parts: sum(parts, []))  # noqa: RUF017


@given(texts, texts)
def test_two_texts_have_the_same_keys_as_far_as_they_match(first, second):
    scope = Scope(ANYONE, (END,))
    marks, theirs = Marks(scope, first), Marks(scope, second).keys
    assert max(end for end, key in marks.keys.items() if theirs.get(end) == key) == scope.shared(first, scope, second)
    marks.follow(second)
    assert marks.keys == theirs
