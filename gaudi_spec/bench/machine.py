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

from gaudi_spec.engine import Engine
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
    bandwidth = _bandwidth(options)
    return {
        "processor": _processor(),
        "runner": f"{target.name} ({target.description})",
        "memory": memory | device_statistics(options.device),
        "step_seconds": steps,
        "bandwidth": bandwidth,
        "bandwidth_share": bandwidth and target.weight_bytes / steps[1] / bandwidth,
    }


def step_seconds(runner: Runner) -> dict[int, float]:
    """The median time of a step at each window width, from sweeps over all the widths."""
    runner.last_user = None  # this overwrites the cache
    start = max(min(_CONTEXT, runner.capacity - max(_WIDTHS)), 0)
    for at in range(0, start, runner.chunk):
        runner.step([Window(0, at, [0] * min(runner.chunk, start - at), 0)])
    times = defaultdict(list)
    for width in [width for width in _WIDTHS if start + width <= runner.capacity] * _SWEEPS:
        began = time.perf_counter()
        runner.step([Window(0, start, [0] * width, width)])[0, 0].item()  # reading a value waits for the device
        times[width].append(time.perf_counter() - began)
    return {width: median(seconds) for width, seconds in times.items()}


def _bandwidth(options: LoadOptions) -> float | None:
    from gaudi_spec.runners.native import read_bandwidth

    with suppress(UnsupportedError):  # the read loop needs a compiler
        return read_bandwidth(options.threads) if options.device == "cpu" else None
    return None


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
