"""Which text each row of a runner's cache holds, so that a prefix is copied and not read again."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from gaudi_spec.prefixes.matching import Marks, Scope
from gaudi_spec.prefixes.store import PrefixStore
from gaudi_spec.runners.base import Runner
from gaudi_spec.runners.trained import TrainedRunner

WORTH_A_STEP = 16  # where shapes are padded, a shorter prefix is read again sooner than waited for
_CANDIDATES = 8  # the rows that a text is compared with, so that its admission costs the same beside any number


@dataclass
class _Claim:
    """A request's hold on a row."""

    scope: Scope = field(default_factory=Scope)
    prompt: int = 0  # its length


@dataclass
class _Held:
    claim: _Claim = field(default_factory=_Claim)  # under which it was read
    text: list[int] = field(default_factory=list)
    read: int | None = None  # how much of the text is in the cache, if not all

    @property
    def length(self) -> int:
        return len(self.text) if self.read is None else self.read


class PrefixCache:
    """The index of marks only names rows to try. What they share is decided by their tokens."""

    def __init__(self, runner: Runner, store: PrefixStore | None = None) -> None:
        """A trained drafter has no use for the store: what it reads is kept with its target's blocks."""
        self._runner = runner
        self._shelf = store.shelf(runner) if store and not isinstance(runner, TrainedRunner) else None
        self._asked = Marks(Scope())  # of the latest text that was looked for, which is often the next one too
        self._claims: defaultdict[int, _Claim] = defaultdict(_Claim)
        self._held: defaultdict[int, _Held] = defaultdict(_Held)
        self._marks: dict[int, Marks] = {}
        self._holders: dict[bytes, dict[int, None]] = {}  # the rows that have each mark, the latest last
        self._changed: dict[int, None] = {}  # rows whose marks may be out of date

    def claim(self, row: int, scope: Scope, prompt: int = 0) -> None:
        """A request with a prompt of this length takes the row, which keeps its text until that is replaced."""
        self._claims[row] = _Claim(scope, prompt)
        if self._shelf:
            self._shelf.requests += 1

    def tokens(self, row: int) -> list[int]:
        """The list itself, which its owner may extend as the runner reads on."""
        self._changed[row] = None
        return self._held[row].text

    def record(self, row: int, text: list[int], read: int | None = None) -> None:
        """The row holds the text, or only the first `read` tokens of it."""
        held, claim = self._held[row], self._claims[row]
        if not (held.text is text and held.claim is claim and held.read == read):  # as for a row that only waits
            self._changed[row] = None
            self._held[row] = _Held(claim, text, read)

    def matches(self, scope: Scope, text: list[int], row: int | None = None) -> dict[int, int]:
        """The rows whose texts, read or not, go furthest with this one, and how far. `row` is tried first."""
        self._index()
        keys = reversed(self._marks_of(scope, text).keys.values())
        candidates = dict.fromkeys([] if row is None else [row])
        for source in chain.from_iterable(islice(reversed(self._holders.get(key, {})), _CANDIDATES) for key in keys):
            if len(candidates) > _CANDIDATES:
                break
            candidates[source] = None
        found = {}
        for source in candidates:
            held = self._held[source]
            mine = source == row and held.claim is self._claims[row]
            ours, theirs = (Scope(), Scope()) if mine else (scope, held.claim.scope)
            if shared := ours.shared(text, theirs, held.text, held.claim.prompt):
                found[source] = shared
        return found

    def stored(self, row: int, text: list[int]) -> int:
        """How far the store knows this text, whether or not reading can go on from there."""
        return self._shelf.known(self._marks_of(self._claims[row].scope, text)) if self._shelf else 0

    def find(self, row: int, text: list[int]) -> tuple[int | None, int]:
        """The row that has the longest prefix of `text` to give to `row`, or None for the store; and its length.

        The text's last token is left out, since it must be read for its logits.
        """
        source, length = self._find_in_rows(row, text)
        reach = self._shelf.reach(self._marks_of(self._claims[row].scope, text), len(text) - 1) if self._shelf else 0
        return (None, reach) if reach > length else (source, length)

    def restore(self, row: int, text: list[int]) -> int:
        """Make `row` hold the longest prefix of `text` that it may have, and return its length."""
        source, length = self.find(row, text)
        scope = self._claims[row].scope
        own = min(self.matches(scope, text, row).get(row, 0), self._held[row].length) if source is None else 0
        self.record(row, [])  # in case the copy is interrupted
        if source is None:
            if not (self._shelf and self._shelf.load(row, self._marks_of(scope, text), length, own)):
                return self.restore(row, text)  # without the part that was lost
        elif length:
            self._runner.copy_prefix(source, row, length)
        self.record(row, text[:length])
        return length

    def save(self, row: int, checkpoints: Sequence[int] = ()) -> None:
        """Give the store what the row holds for its present request."""
        if self._shelf and (held := self._held[row]).claim is self._claims[row]:
            self._index()
            self._shelf.save(row, self._marks[row], held.length, checkpoints)

    def _find_in_rows(self, row: int, text: list[int]) -> tuple[int, int]:
        best, longest = row, 0
        for source, shared in self.matches(self._claims[row].scope, text, row).items():
            shared = min(shared, self._held[source].length, len(text) - 1)
            if shared > longest and (source == row or self._runner.traits.copies_prefix):
                length = self._runner.reusable(source, shared)
                best, longest = (source, length) if length > longest else (best, longest)
        return best, longest

    def _marks_of(self, scope: Scope, text: list[int]) -> Marks:
        if self._asked.scope != scope:
            self._asked = Marks(scope)
        self._asked.follow(text)
        return self._asked

    def _index(self) -> None:
        for row in self._changed:
            held, marks = self._held[row], self._marks.get(row)
            if marks and marks.scope == held.claim.scope:
                went, came = marks.follow(held.text)
            else:
                self._marks[row] = Marks(held.claim.scope, held.text)
                went, came = [*marks.keys.values()] if marks else [], [*self._marks[row].keys.values()]
            for key in went:
                self._holders.setdefault(key, {}).pop(row, None)
                if not self._holders[key]:
                    del self._holders[key]
            for key in came:
                self._holders.setdefault(key, {})[row] = None
        self._changed.clear()


def chunk_end(start: int, end: int, checkpoints: Sequence[int]) -> int:
    """Where a chunk from `start` ends: at `end`, or at the first checkpoint before it."""
    return min([end, *(checkpoint for checkpoint in checkpoints if checkpoint > start)])
