import pytest

from gaudi_spec import Settings
from gaudi_spec.decoding.request import Request
from gaudi_spec.decoding.row import Row
from gaudi_spec.drafters.lookup import SuffixLookup


def begun(ids):
    lookup, row = SuffixLookup(by_default=True), Row(Request(tuple(ids), Settings()), 0, None, 100, lambda: 0.0)
    lookup.begin(row)
    return lookup, row


@pytest.mark.parametrize(
    ("ids", "tokens", "match"),
    [
        ([1, 2, 3, 4], [], None),
        ([7], [], None),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4], 1),
        ([1, 2, 7, 7, 7, 2, 8, 8, 8, 1, 2], [7, 7, 7], 2),  # the longest match, not the latest
        ([1, 5, 6, 7, 1, 7, 8, 9, 1], [7, 8, 9], 1),  # the latest of equals
        ([9, 1, 2, 1, 2], [1, 2, 1], 2),  # a repetition goes on past the end of the text
        ([*range(1, 9), 50, *range(1, 7)], [7, 8, 50], 6),
    ],
)
def test_draft_is_what_followed_the_best_match(ids, tokens, match):
    lookup, row = begun(ids)
    draft = lookup.guess(row, 3)
    assert (draft.tokens, next(iter(draft.evidence), None)) == (tokens, match)


def test_the_answer_is_searched_as_it_grows():
    lookup, row = begun([1, 2])
    assert not lookup.guess(row, 2).tokens
    row.ids += [3, 4, 5, 3]
    assert lookup.guess(row, 2).tokens == [4, 5]


def test_a_match_may_end_in_tokens_that_are_not_committed():
    lookup, row = begun([1, 2, 3, 4, 9, 3, 7, 1])
    draft = lookup.guess(row, 2, after=[2, 3])
    assert (draft.tokens, draft.evidence) == ([4, 9], [3, 4])
