"""Energy, where it can be read: a Gaudi's power draw, or the counters of a CPU's packages (RAPL)."""

from __future__ import annotations

from pathlib import Path

from gaudi_spec.gaudi.statistics import EnergyMeter

_POWERCAP = Path("/sys/class/powercap")


class _PackageMeter:
    """Counts whole packages, other programs included. Linux lets only root read them."""

    joules: float | None = None

    def __enter__(self) -> _PackageMeter:
        self._before = _counters()
        return self

    def __exit__(self, *_: object) -> None:
        after = _counters()
        if after and after.keys() == self._before.keys():
            self.joules = sum((now - self._before[zone][0]) % wrap for zone, (now, wrap) in after.items()) / 1e6


def measuring_energy(device: str) -> EnergyMeter | _PackageMeter:
    return EnergyMeter(device) if device == "hpu" else _PackageMeter()


def _counters() -> dict[Path, tuple[int, int]]:
    """Each package's microjoules, and the count at which they wrap round."""
    try:
        zones = [zone for zone in _POWERCAP.glob("intel-rapl:*") if (zone / "name").read_text().startswith("package")]
        return {
            zone: (int((zone / "energy_uj").read_text()), int((zone / "max_energy_range_uj").read_text()))
            for zone in zones
        }
    except (OSError, ValueError):
        return {}
