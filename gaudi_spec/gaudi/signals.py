"""Keeps Ctrl-C and closed connections away from the handlers that Intel's libraries install as torch is imported.

The bridge answers SIGINT by exiting with 2, so the text so far is lost. The runtime's logger takes SIGPIPE for a
device failure, after which the card refuses all work.
"""

import os
import signal
import threading


def shield() -> None:
    """Before the libraries load and threads start, which inherit the mask. A write then fails with EPIPE, as usual."""
    os.environ.setdefault("PT_HPU_ERROR_HANDLER", "0")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])


def reclaim() -> None:
    """For a program that imported torch first. Python still has its handlers on record, and installs them again."""
    if threading.current_thread() is not threading.main_thread():  # the only one that may
        return
    for number in (signal.SIGINT, signal.SIGPIPE):
        if (handler := signal.getsignal(number)) is not None:
            signal.signal(number, handler)
