"""Where the threads run and the weights lie, on a machine with many cores. It changes the speed alone."""

from __future__ import annotations

import logging
import mmap
from contextlib import suppress
from pathlib import Path

import numpy as np

from gaudi_spec.host.memory import allowed_cores
from gaudi_spec.runners.native.arena import HUGE_PAGE, address
from gaudi_spec.runners.native.library import Library

logger = logging.getLogger(__name__)

_CPUS = Path("/sys/devices/system/cpu")
_POLICIES = Path("/proc/self/numa_maps")
_SEGMENT = 32 * HUGE_PAGE  # Python sees Ctrl-C between segments


def pin_threads(library: Library, threads: int) -> None:
    """Only a pool with a thread for every core. Two smaller ones, in two processes, would take the same cores."""
    cores = allowed_cores()
    if len(cores) == threads > 1:
        library.pin(cores)


def spread_weights(library: Library, weights: np.ndarray) -> None:
    """Deal them out to the NUMA nodes. They lie on whichever read them first, and its memory alone would serve all."""
    nodes = np.array(_nodes(), np.int32)
    if len(nodes) < 2 or _has_policy():
        return
    start, end = address(weights), address(weights) + weights.nbytes
    for first in range(start, end, _SEGMENT):
        pages = np.arange(first, min(first + _SEGMENT, end), mmap.PAGESIZE, dtype=np.int64)
        if not library.move_to_nodes(pages, nodes[(pages - start) // HUGE_PAGE % len(nodes)]):
            logger.info("The system does not let the weights be spread over the %d NUMA nodes.", len(nodes))
            return


def _nodes() -> list[int]:
    """Those that the process has cores on."""
    links = (link for core in allowed_cores() for link in (_CPUS / f"cpu{core[0]}").glob("node[0-9]*"))
    return sorted({int(link.name.removeprefix("node")) for link in links})


def _has_policy() -> bool:
    """Whether the user has placed the memory, as with numactl."""
    with suppress(OSError, IndexError), _POLICIES.open() as file:
        return file.readline().split()[1] != "default"
    return False
