"""Ctrl-C and termination, under a launcher.

Ctrl-C reaches every rank and the launcher, which answers at once by terminating the ranks. Left alone, that would
kill rank 0 before it had shown the text so far.
"""

import logging
import os
import signal
import socket
import threading
import time
from types import FrameType

from gaudi_spec.host import launch

log = logging.getLogger(__name__)

_GRACE_SECONDS = 20  # DeepSpeed's launcher waits 30 for each rank


def install() -> None:
    """Leaves alone a program that handles these signals itself."""
    defaults = {signal.SIGINT: (signal.default_int_handler, signal.SIG_IGN), signal.SIGTERM: (signal.SIG_DFL,)}
    untouched = all(signal.getsignal(number) in handlers for number, handlers in defaults.items())
    if not untouched or threading.current_thread() is not threading.main_thread():
        return
    if not launch.is_leader():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 ends the others
        return
    for number in defaults:
        signal.signal(number, _interrupt)
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=(reader,), name="termination", daemon=True).start()


def _interrupt(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    if number == signal.SIGTERM:
        log.warning("The job was terminated, or another rank has stopped.")
    raise KeyboardInterrupt


def _watch(signals: socket.socket) -> None:
    """Python runs no handler while a collective waits for a dead rank, but it does write the signal to this socket."""
    while signal.SIGTERM not in signals.recv(64):
        pass
    time.sleep(_GRACE_SECONDS)
    log.error("Rank 0 was told to stop %d seconds ago, and now stops without finishing.", _GRACE_SECONDS)
    os._exit(128 + signal.SIGTERM)
