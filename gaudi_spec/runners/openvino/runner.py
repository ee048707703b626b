"""From an exported folder to the fastest runner that proves it can roll back."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

import torch

from gaudi_spec.errors import GaudiSpecError, require
from gaudi_spec.host.memory import require_memory
from gaudi_spec.models.config import caps_attention, max_context, rope_switch, rope_type
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Runner, Window
from gaudi_spec.runners.checks import find_problem
from gaudi_spec.runners.openvino.devices import place
from gaudi_spec.runners.openvino.graph import Graph, cause
from gaudi_spec.runners.openvino.paged import PagedRunner
from gaudi_spec.runners.openvino.stateful import NpuRunner, StatefulRunner

_log = logging.getLogger(__name__)
_NPU_CONTEXT = 1024  # unless --max_context says otherwise: every step there pays for the whole capacity


def build(graph: Graph, config: Any, options: LoadOptions) -> Runner:
    placement, text = place(options, graph.quantized), config.get_text_config()
    require_memory(graph.weight_bytes, f"the weights of {graph.name}")
    require(
        not (caps_attention(text) and graph.fuses_attention),
        f"The export of {graph.name} leaves out {text.model_type}'s cap on attention scores, so its text would be "
        "wrong. Give the original model, which --runner openvino exports with the cap.",
    )
    context = _context(graph.name, text)
    kinds: list[type[PagedRunner | StatefulRunner]] = [PagedRunner, StatefulRunner]
    if placement.device.startswith("NPU"):
        kinds, context = [NpuRunner], min(context, options.max_context or _NPU_CONTEXT)
    runner: Runner

    def check(kind: type[PagedRunner | StatefulRunner]) -> str | None:
        nonlocal runner
        runner = kind(graph, placement, context)
        return None if _rolls_back(runner) else "Its logits change when its cache is rolled back."

    for kind in kinds:
        if not (reason := find_problem(partial(check, kind), explain=cause)):
            return runner
        _log.debug("No %s for %s: %s", kind.__name__, graph.name, reason)
    raise GaudiSpecError(
        f"OpenVINO cannot run {graph.name} on the {placement.device}: {reason} "
        "Try another --openvino_device, or the original model with --runner auto."
    )


def _context(name: str, text: Any) -> int:
    """An export takes its LongRoPE factors from the largest position in a call, which a draft or a chunk would sway."""
    context = max_context(text)
    if rope_type(text) == "longrope":
        context = rope_switch(text)
        _log.info("On OpenVINO, %s reads at most %d tokens: past that, its RoPE factors change.", name, context)
    return context


def _rolls_back(runner: Runner) -> bool:
    """A window must give the same logits after others have been read in its place and beyond it."""
    first, second, rejected = ([token % runner.vocab_size for token in range(n, n + 3)] for n in (11, 47, 83))
    runner.reserve(1, 9)
    runner.step([Window(0, 0, first, 0)])
    before = runner.step([Window(0, 3, second, 3)])
    runner.step([Window(0, 3, rejected * 2, 0)])
    after = runner.step([Window(0, 3, second, 3)])
    return bool(torch.linalg.norm(after - before) <= 1e-2 * torch.linalg.norm(before - before.mean(-1, keepdim=True)))
