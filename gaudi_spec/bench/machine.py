"""What bounds the speed-up on this machine: the cost of a wider window, the memory's bandwidth and the arithmetic."""

from __future__ import annotations

import platform
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from gaudi_spec.engine.engine import Engine
from gaudi_spec.errors import UnsupportedError
from gaudi_spec.gaudi.statistics import device_statistics
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Runner, Window
from gaudi_spec.runners.trained import TrainedRunner

_WIDEST = 16
_WIDTHS = (1, 2, 3, 4, 6, 8, _WIDEST)
_CONTEXT = 128
_SWEEPS = 7


def describe(engine: Engine, options: LoadOptions) -> dict[str, Any]:
    target = engine.target
    memory = {
        "weight_bytes": target.weight_bytes,
        "cache_bytes": target.cache_bytes(target.rows, target.capacity),
        "resident_bytes": psutil.Process().memory_info().rss,
    }
    steps = step_seconds(target)
    bandwidth, share = _bandwidth(target, options)
    peak, peak_share = _arithmetic(target)
    return {
        "processor": _processor(),
        "runner": f"{target.name} ({target.description})",
        "memory": memory | device_statistics(options.device),
        "step_seconds": steps,
        "bandwidth": bandwidth,
        "bandwidth_share": share,
        "arithmetic": peak,
        "arithmetic_share": peak_share,
    }


def step_seconds(runner: Runner) -> dict[int, float]:
    """The median time of a step at each window width, from sweeps over all the widths."""
    timer, times = StepTimer(runner), defaultdict(list)
    for width in [width for width in _WIDTHS if width <= min(runner.capacity, runner.traits.chunk)] * _SWEEPS:
        times[width].append(timer.step(width))
    return {width: median(seconds) for width, seconds in times.items()}


def wake(engine: Engine) -> None:
    """One step of each model, since the system may have paged its weights out. This empties the caches."""
    for runner in filter(None, (engine.target, engine.assistant)):
        if not isinstance(runner, TrainedRunner):  # it cannot step without a text
            StepTimer(runner, context=0).step(1)


class StepTimer:
    """Times rounds as the loop makes them: a window is one token and its drafts, which are all rejected."""

    def __init__(self, runner: Runner, context: int = _CONTEXT) -> None:
        runner.last_user = None  # this overwrites the cache
        self._runner = runner
        self._context = max(min(context, runner.capacity - 2 * _WIDEST), 0)
        self._slot = self._prefill()

    def step(self, width: int) -> float:
        if self._slot + width > self._runner.capacity:
            self._slot = self._prefill()
        tokens = [slot % self._runner.vocab_size for slot in range(self._slot, self._slot + width)]
        window = Window(0, self._slot, tokens, width, drafts=width - 1)  # equal tokens would share their experts
        self._slot = window.kept
        began = time.perf_counter()
        self._runner.step([window])[0, 0].item()  # reading a value waits for the device
        return time.perf_counter() - began

    def _prefill(self) -> int:
        chunk = self._runner.traits.chunk
        for start in range(0, self._context, chunk):
            self._runner.step([Window(0, start, [0] * min(chunk, self._context - start), 0)])
        return self._context


def _bandwidth(runner: Runner, options: LoadOptions) -> tuple[float | None, float | None]:
    """A read loop's bytes a second, and a plain step's share of that. They take turns, as the figure swings."""
    from gaudi_spec.runners.native.bandwidth import fastest_reader

    if options.device == "cpu":
        with suppress(UnsupportedError):  # the read loop needs a compiler
            read, timer = fastest_reader(options.threads), StepTimer(runner)
            return _rate_and_share([(read(), runner.step_bytes / timer.step(1)) for _ in range(2 * _SWEEPS)])
    return None, None


def _arithmetic(runner: Runner) -> tuple[float | None, float | None]:
    """A register-only loop's multiplications a second, and the widest window's share of that, in turns likewise."""
    from gaudi_spec.runners.native.runner import NativeRunner

    if not isinstance(runner, NativeRunner) or runner.capacity < _WIDEST:
        return None, None
    timer, pairs = StepTimer(runner), []
    for _ in range(2 * _SWEEPS):
        began = time.perf_counter()
        loop = runner.multiply_in_registers() / (time.perf_counter() - began)
        pairs.append((loop, _WIDEST * runner.step_multiplications / timer.step(_WIDEST)))
    return _rate_and_share(pairs)


def _rate_and_share(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    return median(loop for loop, _ in pairs), median(step / loop for loop, step in pairs)


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
