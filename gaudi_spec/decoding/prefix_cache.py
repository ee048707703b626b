"""Which tokens each row of a runner's cache holds, so that a text's prefix is copied and not read again."""

from collections import defaultdict
from collections.abc import Sequence

from gaudi_spec.runners.base import Runner

WORTH_A_STEP = 16  # where shapes are padded, a shorter prefix is read again sooner than waited for
_BY_ITEM = 8


class PrefixCache:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._tokens: defaultdict[int, list[int]] = defaultdict(list)
        self._long: dict[int, bool] = {}  # keys that were rotated by other RoPE factors are of no use

    def tokens(self, row: int) -> list[int]:
        """The list itself, which its owner may extend as the runner reads on."""
        return self._tokens[row]

    def record(self, row: int, tokens: list[int], long: bool = False) -> None:
        self._tokens[row], self._long[row] = tokens, long

    def find(self, row: int, text: list[int], long: bool = False) -> tuple[int, int]:
        """The row that has the longest prefix of `text` to give to `row`, and its length.

        The text's last token is left out, since it must be read for its logits.
        """
        best, longest, usable = row, 0, text[:-1]
        for source in dict.fromkeys([row, *self._tokens] if self._runner.traits.copies_prefix else [row]):
            shared = common_prefix(self._tokens[source], usable)
            if shared > longest and self._long.get(source, False) == long:
                length = self._runner.reusable(source, shared)
                best, longest = (source, length) if length > longest else (best, longest)
        return best, longest

    def restore(self, row: int, text: list[int], long: bool = False) -> int:
        """Make `row` hold the longest prefix of `text` that any row has, and return its length."""
        source, length = self.find(row, text, long)
        self.record(row, [], long)  # in case the copy is interrupted
        if length:
            self._runner.copy_prefix(source, row, length)
        self.record(row, text[:length], long)
        return length


def common_prefix(first: list[int], second: list[int], start: int = 0) -> int:
    """The length of the shared beginning, given that the first `start` tokens agree."""
    end = len(first) if len(first) < len(second) else len(second)
    for at in range(start, start + _BY_ITEM):  # most texts part early
        if at >= end or first[at] != second[at]:
            return at if at < end else end
    start += _BY_ITEM
    while start < end:  # by slices, which compare much faster than items; short ones first
        middle = min((start + end + 1) // 2, 2 * start + 4)
        start, end = (middle, end) if first[start:middle] == second[start:middle] else (start, middle - 1)
    return end


def chunk_end(start: int, end: int, checkpoints: Sequence[int]) -> int:
    """Where a chunk from `start` ends: at `end`, or at the first checkpoint before it."""
    return min([end, *(checkpoint for checkpoint in checkpoints if checkpoint > start)])
