"""Settings that only matter on an HPU. This module imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GaudiOptions:
    """Fields are named after the flags of optimum-habana's `run_generation.py`."""

    use_hpu_graphs: bool = False
