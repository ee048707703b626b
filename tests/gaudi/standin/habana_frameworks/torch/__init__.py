import threading

import torch
from torch.overrides import _pop_mode_temporarily

import habana_frameworks
from habana_frameworks import card, graph
from habana_frameworks.clock import clock

from . import core, fp8, hpu

__all__ = ["core", "fp8", "hpu"]
_compile, _start = torch.compile, threading.Thread.start


def _compile_for_card(function=None, *, backend="inductor", options=None, **keywords):
    """`hpu_backend`: dynamo really traces and guards, and the traced graph runs as it is."""
    if backend != "hpu_backend":
        return _compile(function, backend=backend, options=options, **keywords)
    if habana_frameworks.lazy:
        raise card.DeviceError("hpu_backend needs PT_HPU_LAZY_MODE=0")
    assert set(options or ()) <= {"force_static_compile", "keep_input_mutations"}

    compiled = _compile(function, backend=graph.compiled, **keywords)

    def call(*args, **kwargs):
        with clock, _pop_mode_temporarily():
            return card.place(compiled(*args, **kwargs))

    return call


def _start_with_card(thread):
    """A torch function mode holds in one thread, and a card in all of them."""
    run = thread.run

    def run_with_card():
        with card.Card():
            run()

    thread.run = run_with_card
    _start(thread)


threading.Thread.start = _start_with_card
torch.compile = _compile_for_card
torch._register_device_module("hpu", hpu)
card.Card().__enter__()
