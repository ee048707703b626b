"""What bounds the speed-up on this machine: the cost of a wider window, and the memory's bandwidth."""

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

_WIDTHS = (1, 2, 3, 4, 6, 8, 16)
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
    return {
        "processor": _processor(),
        "runner": f"{target.name} ({target.description})",
        "memory": memory | device_statistics(options.device),
        "step_seconds": steps,
        "bandwidth": bandwidth,
        "bandwidth_share": share,
    }


def step_seconds(runner: Runner) -> dict[int, float]:
    """The median time of a step at each window width, from sweeps over all the widths."""
    runner.last_user = None  # this overwrites the cache
    start = _first_slot(runner)
    for at in range(0, start, runner.traits.chunk):
        runner.step([Window(0, at, [0] * min(runner.traits.chunk, start - at), 0)])
    times = defaultdict(list)
    for width in [width for width in _WIDTHS if start + width <= runner.capacity] * _SWEEPS:
        times[width].append(time_step(runner, start, width))
    return {width: median(seconds) for width, seconds in times.items()}


def _bandwidth(runner: Runner, options: LoadOptions) -> tuple[float | None, float | None]:
    """A read loop's bytes a second, and a plain step's share of that. They take turns, as the figure swings."""
    from gaudi_spec.runners.native import fastest_reader

    if options.device == "cpu":
        with suppress(UnsupportedError):  # the read loop needs a compiler
            read, start = fastest_reader(options.threads), _first_slot(runner)
            pairs = [(read(), runner.weight_bytes / time_step(runner, start, 1)) for _ in range(2 * _SWEEPS)]
            return median(loop for loop, _ in pairs), median(step / loop for loop, step in pairs)
    return None, None


def _first_slot(runner: Runner) -> int:
    return max(min(_CONTEXT, runner.capacity - max(_WIDTHS)), 0)


def time_step(runner: Runner, start: int, width: int) -> float:
    began = time.perf_counter()
    runner.step([Window(0, start, [0] * width, width)])[0, 0].item()  # reading a value waits for the device
    return time.perf_counter() - began


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
