"""Times on a card what a projection must otherwise take from others. All times are in seconds."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from habana_frameworks.torch import hpu
from torch import Tensor

from gaudi_spec.card import graphs
from gaudi_spec.gaudi.compiling import CompiledLauncher
from gaudi_spec.runners.base import Pass, Window
from gaudi_spec.runners.queue import Queue
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.taped_step import pack

WIDTHS = (1, 2, 4, 8, 16, 32, 64)
_UNSEEN = 32  # no warm-up has this width without a tree, so its first step shows what a new graph takes
_REPEATS = 10


def time_card(target: TorchRunner, assistant: TorchRunner | None) -> dict[str, Any]:
    """Both have a cache of at least 64 slots, which this overwrites."""
    queue = target.queue
    assert queue
    unseen, memory = _step(target, _UNSEEN, _UNSEEN), hpu.memory_stats()["InUse"]
    graph_seconds = _seconds(unseen, 1)
    logits_bytes = 0 if _UNSEEN in queue.sizes else 4 * _UNSEEN * target.vocab_size
    return {
        "card": hpu.get_device_name(),
        "compiled": isinstance(queue, CompiledLauncher),
        "graph_seconds": graph_seconds,
        "graph_bytes": max(hpu.memory_stats()["InUse"] - memory - logits_bytes, 0),
        "launch": _steady(partial(queue.run, _increment, queue.send(np.zeros(1, np.float32))), 10 * _REPEATS),
        "top_k": [_top_k(queue, lines, target.vocab_size) for lines in (1, 16)],
        "target": _model(target, {width: width for width in WIDTHS}),
        "assistant": assistant and _model(assistant, {2: 1}),
    }


def _model(runner: TorchRunner, picks: dict[int, int]) -> dict[str, Any]:
    """What a step reads, and its time by width. It reads the embeddings only if they are the output layer."""
    model = runner.model
    table = model.get_input_embeddings().weight
    tied = table is getattr(model.get_output_embeddings(), "weight", None)
    read = [weight for weight in model.parameters() if tied or weight is not table]
    return {
        "family": model.config.model_type,
        "layers": model.config.get_text_config().num_hidden_layers,
        "weights": sum(weight.numel() for weight in read),
        "bytes": sum(weight.numel() * weight.element_size() for weight in read),
        "windows": {str(width): _steady(_step(runner, width, count)) for width, count in picks.items()},
    }


def _step(runner: TorchRunner, width: int, picks: int) -> Callable[[], object]:
    assert runner.queue
    windows = [Window(0, 0, [1] * width, picks)]
    shape = runner.plan([Window(0, 0, [1], 1)])[0].shape._replace(width=width, picks=picks)
    step = Pass(windows, picks, pack(windows, shape), shape)
    return partial(runner.launch, step, runner.queue.upload([step.inputs]), None)


def _top_k(queue: Queue, lines: int, width: int) -> dict[str, float]:
    scores = queue.send(np.random.default_rng(0).standard_normal((lines, width), np.float32))
    ways = {"flat": _flat, "two_levels": graphs.best}
    times = {name: _steady(partial(queue.run, way, scores, min(graphs.BEST, width))) for name, way in ways.items()}
    return {"elements": lines * width, **times}


def _flat(scores: Tensor, count: int) -> tuple[Tensor, ...]:
    return tuple(scores.topk(count))


def _increment(number: Tensor) -> Tensor:
    return number + 1


def _steady(work: Callable[[], object], repeats: int = _REPEATS) -> float:
    work()  # which may compile
    return _seconds(work, repeats)


def _seconds(work: Callable[[], object], repeats: int) -> float:
    hpu.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    hpu.synchronize()
    return (time.perf_counter() - began) / repeats
