"""The speed at which this machine reads memory, which bounds plain decoding."""

from time import perf_counter

from gaudi_spec.memory import available_memory, physical_cores
from gaudi_spec.runners.native.abi import SCAN_BLOCK
from gaudi_spec.runners.native.arena import allocate
from gaudi_spec.runners.native.build import load_library

_BYTES = 1 << 30  # more than any processor's caches hold
_LOOPS = [(streams, ahead) for streams in (1, 2, 4) for ahead in (128, 256, 512, 1024, 4096)]


def read_bandwidth(threads: int | None = None) -> float:
    """Bytes a second that a read loop reaches, at the best of several stream counts and prefetch distances."""
    library, threads = load_library(), threads or physical_cores()
    data = allocate(max(min(_BYTES, available_memory() // 2) // SCAN_BLOCK, 1) * SCAN_BLOCK)
    data.fill(1)  # untouched pages are all the same page of zeros
    best = 0.0
    for streams, ahead in 2 * _LOOPS:
        start = perf_counter()
        library.scan(data, threads, streams, ahead)
        best = max(best, data.nbytes / (perf_counter() - start))
    return best
