"""A strict stand-in for Intel's PyTorch bridge. It computes on the CPU; `card.py` says what it enforces."""

import os

lazy = False


def autoload():
    """torch calls this as it is imported, which is when the real bridge settles its mode."""
    global lazy
    lazy = os.environ.get("PT_HPU_LAZY_MODE", "0") == "1"
