"""A strict stand-in for Intel's PyTorch bridge. It computes on the CPU; `card.py` says what it enforces.

The metadata beside this package makes torch pass for Intel's fork. With `upstream/` earlier on the path, torch is
upstream's, which has no lazy mode.
"""

import ctypes
import importlib.metadata
import os
import signal

lazy = False


def autoload():
    """torch calls this as it is imported, which is when the real bridge settles its mode and takes the signals."""
    global lazy
    lazy = os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"
    version = importlib.metadata.version("torch")
    assert not lazy or "git" in version, f"torch {version} is upstream's, which has no lazy mode"
    take_signals()


def take_signals():
    """In C, where Python's `signal` module cannot see it. The process exits with the signal's number.

    That is what the bridge does on SIGINT. After SIGPIPE the real process lives on, but its card refuses all work.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGPIPE, libc._exit)
    if os.environ.get("PT_HPU_ERROR_HANDLER", "1").lower() not in ("0", "false"):
        libc.signal(signal.SIGINT, libc._exit)
