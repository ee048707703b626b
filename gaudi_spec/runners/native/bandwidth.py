"""The speed at which this machine reads memory, which bounds plain decoding."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

from gaudi_spec.host.memory import available_memory, physical_cores
from gaudi_spec.runners.native.abi import SCAN_BLOCK
from gaudi_spec.runners.native.arena import allocate
from gaudi_spec.runners.native.build import load_library

_BYTES = 1 << 30  # more than any processor's caches hold
_LOOPS = [(streams, ahead) for streams in (1, 2, 4) for ahead in (0, 256, 1024, 4096)]


def fastest_reader(threads: int | None = None, clock: Callable[[], float] = perf_counter) -> Callable[[], float]:
    """A read loop at the best of several stream counts and prefetch distances. Each call gives its bytes a second."""
    library, threads = load_library(), threads or physical_cores()
    data = allocate(max(min(_BYTES, available_memory() // 2) // SCAN_BLOCK, 1) * SCAN_BLOCK)
    data.fill(1)  # untouched pages are all the same page of zeros

    def read(streams: int, ahead: int) -> float:
        start = clock()
        library.scan(data, threads, streams, ahead)
        return data.nbytes / (clock() - start)

    sweeps = [{loop: read(*loop) for loop in _LOOPS} for _ in range(3)]
    return partial(read, *max(_LOOPS, key=lambda loop: sum(sweep[loop] for sweep in sweeps)))
