"""How to start a process that sees the stand-in as its Gaudi."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
STANDIN = Path(__file__).parent / "standin"


def card_environment(**changes):
    """optimum-habana looks for the bridge with the `pip` on PATH, so this Python's folder is on it."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PT_HPU", "QUANT_CONFIG"))}
    path = [str(STANDIN / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    own = {"PATH": os.pathsep.join(path), "PYTHONPATH": f"{STANDIN}{os.pathsep}{ROOT}"}
    return inherited | own | {"DS_ACCELERATOR": "cpu"} | changes  # the stand-in has no streams for DeepSpeed
