"""What an HPU says about itself. On a CPU there is nothing to say."""

from __future__ import annotations

import os
import threading
import time
from itertools import pairwise

from gaudi_spec.gaudi.detect import card_count, hl_smi
from gaudi_spec.host import launch

_GB = 2**30  # as optimum-habana counts
_SAMPLING_SECONDS = 0.25


def synchronize(device: str) -> None:
    """Wait for the device, as one must before reading a clock."""
    if device == "hpu":
        from habana_frameworks.torch import hpu

        hpu.synchronize()


def device_statistics(device: str) -> dict[str, float]:
    """`graphs` counts what the graph compiler built, as optimum-habana's script does; one HPU graph holds several."""
    if device != "hpu":
        return {}
    from habana_frameworks.torch import hpu
    from habana_frameworks.torch.hpu.metrics import metric_global

    memory = hpu.memory_stats()
    figures = {
        "memory_allocated_gb": memory["InUse"] / _GB,
        "max_memory_allocated_gb": memory["MaxInUse"] / _GB,
        "total_memory_available_gb": memory["Limit"] / _GB,
    }
    if metric := metric_global("graph_compilation"):
        compiled = dict(metric.stats())
        figures |= {"graphs": compiled["TotalNumber"], "compilation_seconds": compiled["TotalTime"] / 1e6}
    return figures


def cpu_fallbacks() -> dict[str, int] | None:
    """How often the bridge has silently run each operation on the CPU; None if it keeps no count."""
    from habana_frameworks.torch.hpu.metrics import metric_global

    metric = metric_global("cpu_fallback")
    return dict(dict(metric.stats())["FallbackOps"]) if metric else None


class EnergyMeter:
    """Integrates the power of this job's cards on this machine. `joules` is None where there is no reading."""

    def __init__(self, device: str) -> None:
        self.joules: float | None = None
        self._active = device == "hpu"
        self._readings: list[tuple[float, float]] = []  # seconds, watts
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> EnergyMeter:
        self._began = time.perf_counter()
        if self._active:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._active:
            return
        ended = time.perf_counter()
        self._done.set()
        self._thread.join()
        if self._readings:
            inside = [reading for reading in self._readings if reading[0] < ended]
            points = [(self._began, self._readings[0][1]), *inside, (ended, self._readings[-1][1])]
            self.joules = sum((t1 - t0) * (w0 + w1) / 2 for (t0, w0), (t1, w1) in pairwise(points))

    def _sample(self) -> None:
        while (watts := _watts()) is not None:
            self._readings.append((time.perf_counter(), watts))
            if self._done.wait(_SAMPLING_SECONDS):
                return


def _watts() -> float | None:
    """None unless it is certain which cards are ours: the others may be someone else's."""
    try:
        power = {module: float(watts) for module, watts in hl_smi("module_id", "power.draw")}
    except ValueError:  # N/A
        return None
    count = launch.local_world_size()
    visible = [module.strip() for module in os.environ.get("HABANA_VISIBLE_MODULES", "").split(",") if module.strip()]
    if count == card_count():
        ours = list(power)
    elif count == 1 and "HLS_MODULE_ID" in os.environ:
        ours = [os.environ["HLS_MODULE_ID"]]
    elif count == len(visible):
        ours = visible
    else:
        return None
    return sum(power[module] for module in ours) if ours and power.keys() >= set(ours) else None
