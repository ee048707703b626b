"""How to have a process see the stand-in as its Gaudi."""

import importlib.metadata
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
STANDIN = Path(__file__).parent / "standin"
UPSTREAM = STANDIN / "upstream"


def _packages(upstream):
    """transformers 5 would take the empty torchvision for the real one, so only optimum-habana is given it."""
    for_optimum = [STANDIN / "for_optimum"] if any(importlib.metadata.distributions(name="optimum-habana")) else []
    return [*([UPSTREAM] if upstream else []), STANDIN, *for_optimum]


def card_environment(upstream=False, **changes):
    """optimum-habana looks for the bridge with the `pip` on PATH, so this Python's folder is on it."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PT_HPU", "QUANT_CONFIG"))}
    path = [str(STANDIN / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    packages = [*_packages(upstream), ROOT]
    own = {"PATH": os.pathsep.join(path), "PYTHONPATH": os.pathsep.join(map(str, packages))}
    return inherited | own | {"DS_ACCELERATOR": "cpu"} | changes  # the stand-in has no streams for DeepSpeed


def insert_card(upstream=False):
    """Make the stand-in this process's Gaudi, for good: in lazy mode, or on upstream's torch in eager mode."""
    os.environ.update(card_environment(upstream, PT_HPU_LAZY_MODE="0" if upstream else "1"))
    sys.path[:0] = map(str, _packages(upstream))
    import habana_frameworks

    habana_frameworks.autoload()
