"""Compiles a grammar in a process of its own first.

llguidance cannot be interrupted, takes minutes over some short schemas, and overflows its stack on a long chain of
rules, which would end a server with all its requests.
"""

import signal
import subprocess
import sys

from gaudi_spec.errors import GaudiSpecError

MAX_SECONDS = 1  # of processor time, so that a busy machine refuses no more than an idle one
_PATIENCE_SECONDS = 30  # by the clock, for systems that have no such timer
# The stack is a quarter of the usual, as the grammar is later walked from deeper calls.
_PROGRAM = f"""
import signal, sys, threading
sys.path[:] = sys.argv[1:]
from llguidance import LLMatcher
grammar = sys.stdin.buffer.read().decode()
threading.stack_size(2 << 20)
if hasattr(signal, "setitimer"):
    signal.setitimer(signal.ITIMER_PROF, {MAX_SECONDS})
threading.Thread(target=LLMatcher.validate_grammar, args=[grammar]).start()
"""
_SLOW = f"it takes over {MAX_SECONDS} s to compile"


def danger(grammar: str) -> str | None:
    """Why this process must not compile the grammar, if it must not. Ordinary faults are not looked for."""
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *sys.path]
    try:
        # In a session of its own, Ctrl-C does not reach it while a server drains.
        ended = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=_PATIENCE_SECONDS, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        return _SLOW
    if ended.returncode == 1:  # Python's own failure
        raise GaudiSpecError(f"{sys.executable} cannot run llguidance: {ended.stderr.decode(errors='replace')[-300:]}")
    if -ended.returncode == getattr(signal, "SIGPROF", None):
        return _SLOW
    return "its rules or references are nested too deeply" if ended.returncode else None
