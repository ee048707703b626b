"""Drafts from the answers that this engine has given before, for repetitive work such as agents and extraction."""

from collections import Counter
from collections.abc import Sequence

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.drafter import CONFIDENCE
from gaudi_spec.decoding.row import Row
from gaudi_spec.drafters.guesser import Guesser
from gaudi_spec.drafters.lookup import SuffixLookup
from gaudi_spec.drafters.suffix_index import LONGEST_MATCH, SuffixIndex

_CAPACITY = 1 << 16  # tokens; past this, the older half is forgotten
_LEAD_IN = 8  # tokens of each prompt's end, by which the start of its answer is found
_END = -1
_SURE = 0.7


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
        draft, ids = Draft("lookup"), self._index.ids
        matches = self._index.matches([*row.ids[-LONGEST_MATCH:], *after])
        for depth in range(limit):
            votes: Counter[int] = Counter()
            for length, end in matches:
                votes[ids[end + depth]] += length + depth  # a longer match is a better witness
            if not votes or (token := max(votes, key=votes.__getitem__)) == _END:
                break
            draft.tokens.append(token)
            draft.evidence.append(votes[token] / (votes.total() + 6))  # a few short matches prove little
            matches = [(length, end) for length, end in matches if ids[end + depth] == token]
        return draft

    def hint(self, row: Row, limit: int, after: Sequence[int], spare_width: int) -> list[int]:
        draft = self.guess(row, min(limit, spare_width), after)
        return draft.tokens[: next((at for at, share in enumerate(draft.evidence) if share < _SURE), None)]

    def _is_wanted(self, row: Row) -> bool:
        wanted = row.settings.past_answers
        return self._lookup.serves(row) if wanted is None else wanted
