"""The compiled kernels, behind ctypes, which releases the GIL for each call."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from gaudi_spec.runners.native.abi import GROUP, PANEL, SCAN_BLOCK, Coding, Format, KernelPass, Op, Packing, round_up
from gaudi_spec.runners.native.arena import address
from gaudi_spec.runners.native.levels import Levels

FORMATS = {torch.float32: Format.F32, torch.float16: Format.F16, torch.bfloat16: Format.BF16}
_SEGMENT_SECONDS = 0.05  # Python sees Ctrl-C between segments
_SEGMENT_WEIGHTS = 1 << 21  # packed by each thread in one

# The pool serves one caller at a time. A fork waits its turn too, so that the child inherits no half-done step.
pool_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=pool_lock.acquire, after_in_parent=pool_lock.release, after_in_child=pool_lock.release)


class Guide(NamedTuple):
    """How a matrix is best rounded to int4, given what it multiplies. Inputs are padded to whole groups."""

    importance: torch.Tensor  # float32 [inputs]
    order: torch.Tensor | None = None  # int32 [inputs]: for each span of inputs, its own from 0 on
    shares: torch.Tensor | None = None  # float32: for each span, [its inputs, its inputs]
    span: int = 0


class Tally(NamedTuple):
    """Of the jobs that threads have shared since the last one was taken."""

    joins: int
    fewest_pieces: int


def packing(matrix: torch.Tensor, format: Format, packed: np.ndarray, guide: Guide | None = None) -> Packing:
    """A job for all the panels."""
    (outputs, inputs), (*arrays, span) = matrix.shape, guide or (None, None, None, 0)
    pointers = matrix.data_ptr(), address(packed), *(None if array is None else array.data_ptr() for array in arrays)
    panels = round_up(outputs, PANEL) // PANEL
    return Packing(*pointers, *matrix.stride(), FORMATS[matrix.dtype], format, inputs, outputs, 0, panels, span)


class Library:
    def __init__(self, path: Path, instructions: str) -> None:
        self.instructions, self.name = instructions, path.stem
        self._c = ctypes.CDLL(str(path))
        number = ctypes.c_int
        self._c.replay.argtypes = [ctypes.POINTER(Op), number, number, ctypes.POINTER(KernelPass), ctypes.c_double]
        self._c.pack.argtypes, self._c.pack.restype = [ctypes.POINTER(Packing), number], None
        self._c.pack_codes.argtypes, self._c.pack_codes.restype = [ctypes.POINTER(Coding), number], None
        self._c.matrix_bytes.restype = ctypes.c_size_t
        self._c.scan.argtypes, self._c.scan.restype = [ctypes.c_void_p, *[number] * 4], ctypes.c_uint64
        self._c.peak.restype, self._c.set_prefetch.restype = ctypes.c_double, None
        self._c.guard.argtypes, self._c.guard.restype = [ctypes.c_void_p, ctypes.c_size_t], None

    def replay(self, ops: ctypes.Array[Op], tokens: KernelPass) -> None:
        done = 0
        with pool_lock:
            while done < len(ops):
                done = self._c.replay(ops, done, len(ops), tokens, _SEGMENT_SECONDS)

    def matrix_bytes(self, format: Format, outputs: int, inputs: int) -> int:
        return self._c.matrix_bytes(format, outputs, inputs)

    def pack(
        self, matrix: torch.Tensor, format: Format, packed: np.ndarray, threads: int, guide: Guide | None = None
    ) -> Iterator[int]:
        """Pack a matrix of [outputs, inputs], with any strides. Yields the bytes done, a moment's work at a time."""
        (outputs, inputs), own = matrix.shape, FORMATS[matrix.dtype]
        if packed.nbytes != self.matrix_bytes(format, outputs, inputs) or format not in (own, Format.INT8, Format.INT4):
            raise ValueError(f"{packed.nbytes} bytes of {format.name} cannot hold {outputs} by {inputs} of {own.name}")
        job = packing(matrix, format, packed, guide)
        panels, batch = job.last, threads * (_SEGMENT_WEIGHTS // (PANEL * inputs) + 1)
        for first in range(0, panels, batch):
            job.first, job.last = first, min(first + batch, panels)
            with pool_lock:
                self._c.pack(job, threads)
            yield self.matrix_bytes(format, PANEL * (job.last - first), inputs)

    def pack_levels(self, levels: Levels, packed: np.ndarray, threads: int) -> None:
        (outputs, inputs), arrays = levels.codes.shape, levels.whole()
        if packed.nbytes != self.matrix_bytes(levels.format, outputs, inputs):
            raise ValueError(f"{packed.nbytes} bytes cannot hold {outputs} by {inputs} of {levels.format.name}")
        pointers = (None if array is None else array.data_ptr() for array in arrays)
        job = Coding(*pointers, address(packed), levels.format, round_up(inputs, GROUP), round_up(outputs, PANEL))
        with pool_lock:
            self._c.pack_codes(job, threads)

    def guard(self, start: int, nbytes: int) -> None:
        """Until `unguard`, survive reading a mapped file that has been cut short. The caller holds `pool_lock`."""
        self._c.guard(start, nbytes)

    def unguard(self) -> bool:
        """Whether that happened. The whole mapping then holds zeros, for good."""
        return bool(self._c.unguard())

    def pin(self, cores: Sequence[Sequence[int]]) -> None:
        """Keep a worker on each of these cores but the caller's. A core is its logical CPUs. Linux only."""
        core_of = np.full(max(map(max, cores)) + 1, -1, np.int32)
        for core, cpus in enumerate(cores):
            core_of[list(cpus)] = core
        with pool_lock:
            self._c.pin(core_of.ctypes, len(core_of), len(cores))

    def move_to_nodes(self, pages: np.ndarray, nodes: np.ndarray) -> bool:
        """Move each page, by its int64 address, to its int32 NUMA node. Returns whether that is allowed. Linux only."""
        status = np.empty_like(nodes)
        return bool(self._c.move_to_nodes(pages.ctypes, nodes.ctypes, status.ctypes, len(pages)))

    def take_tally(self) -> Tally:
        counts = (ctypes.c_int64 * 2)()
        with pool_lock:
            self._c.take_tally(counts)
        return Tally(*counts)

    def set_prefetch(self, weights: int, past: int) -> None:
        with pool_lock:
            self._c.set_prefetch(weights, past)

    def multiply_in_registers(self, quantized: bool, threads: int) -> float:
        """Keep every thread at it for some tens of milliseconds. Returns how many multiplications they did."""
        with pool_lock:
            return self._c.peak(quantized, 512 * threads, threads)

    def scan(self, data: np.ndarray, threads: int, streams: int = 4, ahead: int = 256) -> int:
        """Read the data's whole blocks as 1, 2 or 4 streams, and return a checksum, which depends on `streams`."""
        with pool_lock:
            return self._c.scan(address(data), data.nbytes // SCAN_BLOCK, streams, ahead, threads)
