"""Measures how far ahead the kernels should prefetch. The best distance differs fourfold between processors."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import median
from time import perf_counter

import numpy as np

from gaudi_spec.host.files import cache_dir, write_text
from gaudi_spec.host.memory import available_memory
from gaudi_spec.runners.native.abi import GROUP, GROUP_BYTES, PAGE, PANEL, Format, KernelPass, Kind, Op
from gaudi_spec.runners.native.arena import address, allocate
from gaudi_spec.runners.native.library import Library

logger = logging.getLogger(__name__)

_BYTES = 1 << 29  # more than caches hold. A smaller model is not worth the measurement's seconds
_FOR_WEIGHTS = (256, 512, 1024, 2048)
_FOR_PAST = (1024, 2048, 4096, 8192)
_WIDTHS = (1, 6)  # a plain step and a usual window
_TURNS = 5
_INPUTS, _HEADS, _HEAD = 2048, 32, 64


def tune(library: Library, threads: int, model_bytes: int, clock: Callable[[], float] = perf_counter) -> None:
    """Give the library the distances that suit this machine. They are measured once, and change no result."""
    path = cache_dir() / "kernels" / f"{library.name}-prefetch-{threads}.txt"
    with suppress(OSError, ValueError):
        weights, past = map(int, path.read_text().split())
        if weights in _FOR_WEIGHTS and past in _FOR_PAST:
            return library.set_prefetch(weights, past)
    if model_bytes < _BYTES or available_memory() < 2 * _BYTES:
        return None
    logger.info("Measuring how far ahead to prefetch. This happens once.")
    trial = _Trial(library, threads, clock)
    weights, past = trial.fastest(trial.product, _FOR_WEIGHTS), trial.fastest(trial.attention, _FOR_PAST)
    with suppress(OSError):  # the kernels' build has warned of a cache that cannot be written
        write_text(path, f"{weights} {past}\n")
    return library.set_prefetch(weights, past)


class _Trial:
    """One stretch of memory, read as an int8 matrix or as a long text's keys and values."""

    def __init__(self, library: Library, threads: int, clock: Callable[[], float]) -> None:
        self._library, self._threads, self._clock = library, threads, clock
        outputs = _BYTES // library.matrix_bytes(Format.INT8, PANEL, _INPUTS) * PANEL
        pages, widest = _BYTES // (_HEADS * PAGE * _HEAD * 4), max(_WIDTHS)
        self._memory = allocate(_BYTES)
        self._memory.fill(0x3C)  # an ordinary number, as a level, an f16 and a float
        self._x, self._y = np.ones((widest, _INPUTS), np.float32), np.ones((widest, max(outputs, _INPUTS)), np.float32)
        self._groups = np.zeros(widest * _INPUTS // GROUP * GROUP_BYTES, np.uint8)
        self._tokens = np.array([(0, 0, (pages - 1) * PAGE + t, 0, 0, 0) for t in range(widest)], np.int32)
        shared = {"source": address(self._x), "out": address(self._y), "scale": 1}
        shared |= {"in_stride": _INPUTS, "out_stride": self._y.shape[1]}
        matrix = {"weights": address(self._memory), "format": Format.INT8, "inputs": _INPUTS, "outputs": outputs}
        self.product = Op(kind=Kind.MATMUL, **matrix, **shared)
        cache = {"cache": address(self._memory), "format": Format.F16, "inputs": _HEAD, "ring": pages}
        self.attention = Op(kind=Kind.ATTEND, heads=_HEADS, kv_heads=_HEADS, **cache, **shared)

    def fastest(self, op: Op, distances: Sequence[int]) -> int:
        """They take turns, and each is judged beside the others of its turn, since a machine's speed swings."""
        turns = [{distance: self._seconds(op, distance) for distance in distances} for _ in range(_TURNS)]
        return min(distances, key=lambda distance: median(turn[distance] / sum(turn.values()) for turn in turns))

    def _seconds(self, op: Op, distance: int) -> float:
        self._library.set_prefetch(distance, distance)
        start = self._clock()
        for width in _WIDTHS:
            work = KernelPass(
                address(self._tokens), address(self._groups), count=width, threads=self._threads, grain=1 << 16
            )
            self._library.replay((Op * 1)(op), work)
        return self._clock() - start
