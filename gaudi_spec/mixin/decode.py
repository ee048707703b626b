"""One `generate` call on an engine, from its requests to transformers' kind of result."""

import logging
import time
from contextlib import closing
from functools import partial
from typing import Any

import torch
from transformers import StoppingCriteriaList, generation

from gaudi_spec.decoding.request import Request, number_samples
from gaudi_spec.engine.engine import Engine
from gaudi_spec.mixin import habana
from gaudi_spec.mixin.call import GenerateCall
from gaudi_spec.mixin.columns import Columns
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
    tokens: Any = engine.run(list(rows), batch_size=min(call.batch_size, len(rows)))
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
