"""Rows that advance at their own pace, regrouped into the steps that transformers' callers expect."""

from collections.abc import Callable

import torch

from gaudi_spec.mixin.batch import PaddedPrompts


class Columns:
    """A column is one new position of every row. Each is shown once and in order, as soon as it is whole.

    So a stopping criterion sees exactly what it sees in transformers, whatever state it keeps. A row that has
    run ahead of the column at which it is stopped loses the surplus.
    """

    def __init__(self, batch: PaddedPrompts, on_column: Callable[["Columns"], torch.Tensor | None]) -> None:
        """`on_column` returns the rows to stop, [rows] of bool, or None."""
        self.answers: list[list[int]] = [[] for _ in range(len(batch))]
        self.count = 0  # of columns shown
        self._batch = batch
        self._on_column = on_column
        self._ended = [False] * len(batch)
        self._awaited = set(range(len(batch)))  # the rows that the next column still lacks

    def add(self, row: int, position: int, token: int, last: bool = False) -> bool:
        """Record a new token, unless it is known already, and return whether its row has ended."""
        if not self._ended[row]:
            if position == len(self.answers[row]):
                self.answers[row].append(token)
            self._ended[row] = last and position + 1 == len(self.answers[row])
            if self._ended[row] or len(self.answers[row]) > self.count:
                self._awaited.discard(row)
            while not self._awaited and any(len(answer) > self.count for answer in self.answers):
                self._show_next()
        return self._ended[row]

    def latest(self) -> torch.Tensor:
        """The column shown last, [rows]."""
        position, pad = self.count - 1, self._batch.pad
        return torch.tensor([answer[position] if position < len(answer) else pad for answer in self.answers])

    def sequences(self) -> torch.Tensor:
        """The prompts and the columns shown, [rows, width + count]."""
        return self._batch.extended(self.answers, self.count)

    def _show_next(self) -> None:
        self.count += 1
        stops = self._on_column(self)
        for row, stop in enumerate(() if stops is None else stops.tolist()):
            if stop:
                del self.answers[row][self.count :]
                self._ended[row] = True
        self._awaited = {
            row for row, ended in enumerate(self._ended) if not ended and len(self.answers[row]) <= self.count
        }
