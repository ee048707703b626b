"""How to have a process see the stand-in as its Gaudi."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
STANDIN = Path(__file__).parent / "standin"
UPSTREAM = STANDIN / "upstream"


def card_environment(upstream=False, **changes):
    """optimum-habana looks for the bridge with the `pip` on PATH, so this Python's folder is on it."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PT_HPU", "QUANT_CONFIG"))}
    path = [str(STANDIN / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    packages = [UPSTREAM, STANDIN, ROOT] if upstream else [STANDIN, ROOT]
    own = {"PATH": os.pathsep.join(path), "PYTHONPATH": os.pathsep.join(map(str, packages))}
    return inherited | own | {"DS_ACCELERATOR": "cpu"} | changes  # the stand-in has no streams for DeepSpeed


def insert_card(upstream=False):
    """Make the stand-in this process's Gaudi, for good: in lazy mode, or on upstream's torch in eager mode."""
    os.environ.update(card_environment(upstream, PT_HPU_LAZY_MODE="0" if upstream else "1"))
    sys.path[:0] = map(str, [UPSTREAM, STANDIN] if upstream else [STANDIN])
    import habana_frameworks

    habana_frameworks.autoload()
