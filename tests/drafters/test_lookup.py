import pytest

from gaudi_spec.decoding.tree import Tree
from gaudi_spec.drafters.lookup import SuffixLookup
from tests.support.trees import follow, row_of


def begun(ids):
    lookup, row = SuffixLookup(by_default=True), row_of(ids)
    lookup.begin(row)
    return lookup, row


@pytest.mark.parametrize(
    ("ids", "tokens"),
    [
        ([1, 2, 3, 4], []),
        ([7], []),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4]),
        ([1, 2, 7, 6, 5, 2, 8, 8, 8, 1, 2], [7, 6, 5]),  # the longest match, not the latest
        ([9, 1, 2, 1, 2], [1, 2, 1]),  # a repetition goes on past the end of the text
        ([*range(1, 9), 50, *range(1, 7)], [7, 8, 50]),
    ],
)
def test_the_best_guess_is_what_followed_the_best_match(ids, tokens):
    assert follow(*begun(ids), 3)[0] == tokens


def test_confidence_grows_with_the_match():
    confidences = follow(*begun([*range(1, 30), 1]), 15)[1]
    assert confidences == sorted(confidences) and confidences[0] < 0.3 and confidences[-1] > 0.7


def test_matches_that_part_make_branches():
    lookup, row = begun([1, 5, 6, 1, 7, 8, 1, 7, 9, 1])
    lookup.grow([root := Tree(row, 3, 9).root], 1)
    assert root.children.keys() == {5, 7} and root.children[7].evidence[lookup] > root.children[5].evidence[lookup]


def test_the_answer_is_searched_as_it_grows():
    lookup, row = begun([1, 2])
    assert not follow(lookup, row, 2)[0]
    row.ids += [3, 4, 5, 3]
    assert follow(lookup, row, 2)[0] == [4, 5]
