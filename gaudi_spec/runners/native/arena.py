"""Memory for the kernels."""

import mmap
from contextlib import suppress

import numpy as np

from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.host.memory import avoid_huge_pages

HUGE_PAGE = 2 << 20


def allocate(nbytes: int, sparse: bool = False) -> np.ndarray:
    """Zeroed bytes, which take no memory until they are touched. Unless `sparse`, that is a huge page at a time."""
    try:
        memory = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise GaudiSpecError(f"Cannot allocate {nbytes / 1e9:.1f} GB: {error}. Free some memory.") from None
    if sparse:
        avoid_huge_pages(memory)
    elif nbytes >= HUGE_PAGE:
        prefer_huge_pages(memory)
    data = np.frombuffer(memory, np.uint8)
    return data[-address(data) % HUGE_PAGE :][:nbytes]


def prefer_huge_pages(memory: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):  # only Linux has them, and not every build of it
        memory.madvise(mmap.MADV_HUGEPAGE)


def address(array: np.ndarray) -> int:
    return array.ctypes.data
