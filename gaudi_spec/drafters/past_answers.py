"""Drafts from the answers that this engine has given before, for repetitive work such as agents and extraction."""

from collections.abc import Sequence

from gaudi_spec.decoding.draft import Draft, Vote
from gaudi_spec.decoding.drafter import CONFIDENCE
from gaudi_spec.decoding.row import Row
from gaudi_spec.drafters.guesser import Guesser
from gaudi_spec.drafters.lookup import SuffixLookup
from gaudi_spec.drafters.suffix_index import LONGEST_MATCH, SuffixIndex

_CAPACITY = 1 << 16  # tokens; past this, the older half is forgotten
_LEAD_IN = 8  # tokens of each prompt's end, by which the start of its answer is found
_END = -1
_SURE = 0.7
_MOST_HINTS = 8
_TOP_VOTE = 0.9  # an assistant that is certain of another token is sometimes right


class PastAnswers(Guesser):
    """The places that match vote on each token, so the evidence is high for boilerplate and low for what varies."""

    calibration = CONFIDENCE

    def __init__(self, lookup: SuffixLookup) -> None:
        """Unless a request says otherwise, it drafts where `lookup` does."""
        self._lookup = lookup
        self.forget()

    def forget(self) -> None:
        self._index = SuffixIndex([])

    def end(self, row: Row) -> None:
        if self._is_wanted(row) and row.completion.token_ids:
            ids = self._index.ids
            ids += [*row.ids[-len(row.completion.token_ids) - _LEAD_IN :], _END]
            if len(ids) > _CAPACITY:
                self._index = SuffixIndex(ids[-_CAPACITY // 2 :])

    def room(self, row: Row) -> int:
        # Under the rejection rule, the text for a seed would come to depend on the earlier requests.
        return row.remaining if self._index.ids and self._is_wanted(row) and not row.uses_rejection else 0

    def guess(self, row: Row, limit: int, after: Sequence[int] = ()) -> Draft:
        return self._follow(row, limit, after, least=0)

    def hint(self, row: Row, limit: int, after: Sequence[int], spare_width: int) -> list[int]:
        """Boilerplate is worth even positions that are not free, since each costs less than the step that it saves."""
        return self._follow(row, min(limit, _MOST_HINTS), after, _SURE).tokens

    def vote(self, row: Row, after: Sequence[int], excerpted: bool) -> Vote | None:
        draft = self._follow(row, 1, after, least=0)
        return Vote(draft.tokens[0], _TOP_VOTE * draft.evidence[0] ** 2) if draft.tokens else None

    def _follow(self, row: Row, limit: int, after: Sequence[int], least: float) -> Draft:
        """The votes' winners, for as long as they have this share."""
        draft, ids = Draft("lookup"), self._index.ids
        matches = self._index.matches([*row.ids[-LONGEST_MATCH:], *after])
        for depth in range(limit):
            votes: dict[int, int] = {}
            for length, end in matches:
                token = ids[end + depth]
                votes[token] = votes.get(token, 0) + length + depth  # a longer match is a better witness
            if not votes or (token := max(votes, key=votes.__getitem__)) == _END:
                break
            if (share := votes[token] / (sum(votes.values()) + 6)) < least:  # a few short matches prove little
                break
            draft.tokens.append(token)
            draft.evidence.append(share)
            matches = [(length, end) for length, end in matches if ids[end + depth] == token]
        return draft

    def _is_wanted(self, row: Row) -> bool:
        wanted = row.settings.past_answers
        return self._lookup.serves(row) if wanted is None else wanted
