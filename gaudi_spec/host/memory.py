"""The memory and the cores that this process may use, container limits included."""

import ctypes
import gc
import math
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from gaudi_spec.errors import TooLittleMemoryError

_CGROUP = Path("/sys/fs/cgroup")
_TOPOLOGY = Path("/sys/devices/system/cpu")


def available_memory() -> int:
    """Bytes that can be taken without swapping or being killed."""
    free = [int(psutil.virtual_memory().available)]
    versions = (("", "memory.max", "memory.current"), ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"))
    for controller, limit_file, used_file in versions:
        for group in _groups(controller):
            limit, used = _numbers(group / limit_file), _numbers(group / used_file)
            if limit and used:
                free.append(limit[0] - used[0] + _page_cache(group))
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            free.append(address_space - process.memory_info().vms)
    return max(min(free), 0)


def require_memory(nbytes: int, what: str, remedy: str = "use --quantize int8 or a smaller model") -> None:
    """Refuse an allocation that would end with the process being killed."""
    free = available_memory()
    if nbytes > free:
        raise TooLittleMemoryError(
            f"Too little memory for {what}: {nbytes / 1e9:.1f} GB needed, {free / 1e9:.1f} GB available. "
            f"Free some memory, or {remedy}."
        )


def give_back_memory() -> None:
    """glibc keeps small pieces that were freed, unless it is asked."""
    with suppress(AttributeError, OSError, TypeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)


def yield_to_other_threads() -> None:
    """Lower the priority of this thread, and of the processes that it starts. Only Linux has one for each thread."""
    if sys.platform == "linux":
        os.nice(5)


def avoid_huge_pages(memory: mmap.mmap) -> None:
    """Each head of each row of a cache would take one for its first token."""
    with suppress(AttributeError, OSError):  # only Linux has them, and not every build of it
        memory.madvise(mmap.MADV_NOHUGEPAGE)


def allowed_cores() -> list[list[int]]:
    """The logical CPUs that the process may run on, by core. Empty on a system that does not tell."""
    cores: dict[object, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        cores.setdefault(_read(_TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list") or cpu, []).append(cpu)
    return list(cores.values())


def physical_cores() -> int:
    """The cores that the process may run on, counting hyper-threads once."""
    cores = len(allowed_cores()) or psutil.cpu_count(logical=False) or 1
    quotas = [_numbers(group / "cpu.max") for group in _groups("")]
    quotas += [_numbers(g / "cpu.cfs_quota_us") + _numbers(g / "cpu.cfs_period_us") for g in _groups("cpu")]
    return max(1, min([cores, *(math.floor(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)]))


def _groups(controller: str) -> list[Path]:
    """The process's control group and its ancestors. Version 2 has the empty controller name."""
    root = _CGROUP / controller
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            return [root / group for group in (own, *own.parents)]
    return []


def _page_cache(group: Path) -> int:
    """Cached file pages count as used, but are given up on demand."""
    stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    return sum(int(stats.get(f"total_{kind}", stats.get(kind, 0))) for kind in ("inactive_file", "active_file"))


def _numbers(path: Path) -> list[int]:
    """The file's whole numbers. No limit is written as "max" or -1, which are left out."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


@contextmanager
def importing() -> Iterator[None]:
    """Surrounds the import of torch and transformers, whose objects all last: looking for cycles there is wasted."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # make them old at once, or they are searched in the middle of the first answer
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()
