"""One `generate` call on an engine, from its requests to transformers' kind of result."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from transformers import StoppingCriteriaList, generation

from gaudi_spec.decoding.request import Request, number_samples
from gaudi_spec.engine.engine import Engine
from gaudi_spec.mixin import habana
from gaudi_spec.mixin.batch import PaddedPrompts
from gaudi_spec.mixin.call import GenerateCall
from gaudi_spec.mixin.processors import stack_column
from gaudi_spec.parallel.engine import ShardedEngine

log = logging.getLogger(__name__)


def decode(engine: Engine, call: GenerateCall) -> Any:
    try:
        if not isinstance(engine, ShardedEngine):
            return _to(call.batch.device, _decode(engine, call))
        return _to(call.batch.device, engine.together(lambda: _to("cpu", _decode(engine, call))))
    finally:
        if call.listeners.streamer is not None:
            call.listeners.streamer.end()  # also after an error, or a reader on another thread would wait for ever


def _to(device: torch.device | str, result: Any) -> Any:
    if isinstance(result, dict):  # a `GenerateDecoderOnlyOutput`, whose module is slow to import
        return type(result)(**{name: _to(device, value) for name, value in result.items()})
    return tuple(tensor.to(device) for tensor in result) if isinstance(result, tuple) else result.to(device)


def _decode(engine: Engine, call: GenerateCall) -> Any:
    steps = _Steps(call)
    columns = Columns(call.batch, steps.take)
    rows = {request: row for row, request in enumerate(_requests(engine, call, columns))}
    positions = [0] * len(rows)
    on_token, streamer, profiler = call.listeners.on_token, call.listeners.streamer, call.listeners.profiler
    if streamer is not None:
        streamer.put(call.batch.ids)
    if profiler is not None:
        profiler.start()
    tokens = engine.run(list(rows), batch_size=min(call.batch_size, len(rows)))
    try:
        with closing(tokens):
            for token in tokens:
                row = rows[token.request]
                if on_token is not None:
                    on_token(row, token)
                columns.add(row, positions[row], token.id, last=token.finish_reason is not None)
                positions[row] += 1
                if call.config and token.finish_reason == "length" and positions[row] < call.settings.max_new_tokens:
                    log.warning("Row %d stopped after %d new tokens: the model's context is full.", row, positions[row])
    finally:
        if profiler is not None:
            profiler.stop()
    # optimum-habana returns the full length under static shapes, however early the rows end.
    static = getattr(call.config, "static_shapes", False)
    sequences = call.batch.extended(columns.answers, call.settings.max_new_tokens if static else columns.count)
    if getattr(call.config, "return_dict_in_generate", False):
        return generation.GenerateDecoderOnlyOutput(
            sequences=sequences, scores=steps.scores or None, logits=steps.logits or None
        )
    return sequences


def _requests(engine: Engine, call: GenerateCall, columns: Columns) -> list[Request]:
    def should_stop(row: int, prompt_length: int, ids: list[int]) -> bool:
        if call.batch_size < len(call.batch):  # columns come too late, and the only criteria here go row by row
            return bool(_stops(call, torch.tensor([ids])))
        return columns.add(row, len(ids) - prompt_length - 1, ids[-1])

    requests = []
    for row in range(len(call.batch)):
        prompt = call.batch.prompt(row)
        request = engine.prompts.request(
            prompt,
            call.settings,
            processor=call.processors[row] if call.processors else None,
            should_stop=partial(should_stop, row, len(prompt)) if call.criteria else None,
        )
        requests.append(request)
    return number_samples(requests)


class _Steps:
    """What the parent does at the end of each of its steps."""

    def __init__(self, call: GenerateCall) -> None:
        self.scores: tuple[torch.Tensor, ...] = ()
        self.logits: tuple[torch.Tensor, ...] = ()
        self._call = call
        self._time = time.perf_counter()

    def take(self, columns: Columns) -> torch.Tensor | None:
        call, listeners = self._call, self._call.listeners
        if call.processors and call.processors[0].scores:
            self.scores += (stack_column([row.scores for row in call.processors], columns.count - 1),)
        if call.processors and call.processors[0].logits:
            self.logits += (stack_column([row.logits for row in call.processors], columns.count - 1),)
        if listeners.streamer is not None:
            listeners.streamer.put(columns.latest())
        if listeners.iteration_times is not None:
            before, self._time = self._time, time.perf_counter()
            listeners.iteration_times.append(self._time - before)
        if listeners.profiler is not None:
            listeners.profiler.step()
        in_step = call.criteria and call.batch_size >= len(call.batch)
        return _stops(call, columns.sequences(), self.scores or None) if in_step else None


def _stops(call: GenerateCall, sequences: torch.Tensor, scores: Any = None) -> torch.Tensor:
    # optimum-habana's criteria answer row by row only when told that rows may end at an end-of-text token.
    habana_arguments = {"token_idx": sequences.shape[1], "ignore_eos": False, "eos_token_id": call.batch.pad}
    criteria = StoppingCriteriaList(call.criteria)
    return criteria(sequences, scores, **(habana_arguments if habana.is_patched() else {})).bool()


class Columns:
    """Rows that advance at their own pace, regrouped into the steps that transformers' callers expect.

    A column is one new position of every row. Each is shown once and in order, as soon as it is whole. So a stopping
    criterion sees exactly what it sees in transformers, whatever state it keeps. A row that has run ahead of the
    column at which it is stopped loses the surplus.
    """

    def __init__(self, batch: PaddedPrompts, on_column: Callable[[Columns], torch.Tensor | None]) -> None:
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
