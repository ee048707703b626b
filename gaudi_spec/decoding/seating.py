"""Which request holds which row, and what the free rows still have in their cache."""

from collections.abc import Sequence

from gaudi_spec.decoding.row import Row


class Seating:
    def __init__(self, rows: int) -> None:
        self.taken: list[Row] = []  # in order of arrival
        self._free: dict[int, tuple[list[int], bool]] = {index: ([], False) for index in range(rows)}

    def best_row(self, prompt_ids: Sequence[int]) -> int:
        """The free row whose whole text the prompt extends, as a conversation does, or else the longest unused."""
        continued = {
            index: shared
            for index, (cached, _) in self._free.items()
            if 2 * (shared := common_prefix(cached, prompt_ids)) > len(cached)
        }
        return max(continued, key=continued.__getitem__, default=next(iter(self._free)))

    def take(self, row: Row) -> None:
        cached, row.long = self._free.pop(row.index)
        # The prompt's last token is always read, for its logits.
        row.read = row.completion.cached_tokens = min(common_prefix(cached, row.ids), len(row.ids) - 1)
        self.taken.append(row)

    def leave(self, row: Row) -> None:
        self.taken.remove(row)
        self._free[row.index] = (row.ids[: row.read], row.long)


def common_prefix(first: Sequence[int], second: Sequence[int], start: int = 0) -> int:
    """The length of the shared beginning, given that the first `start` tokens agree."""
    end = min(len(first), len(second))
    return next((at for at in range(start, end) if first[at] != second[at]), end)
