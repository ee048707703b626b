"""What a round of three drafts asks of the host. This is measured, on this machine.

Each case is decoded twice. The second time, the card's answers are played back from the first, so the thread's CPU
time is our own Python's, with numpy. It leaves out the tokenizer's time and the bridge's, which only a card can show.
"""

import statistics
import time
from contextlib import ExitStack
from unittest import mock

from habana_frameworks.clock import clock
from torch.overrides import _pop_mode_temporarily

import gaudi_spec
from gaudi_spec.engine.prompts import PromptEncoder
from tests.gaudi import pricing

ROUNDS = 31
DECODING = {"greedy": {}, "top-p": {"do_sample": True, "temperature": 0.7, "top_p": 0.9}}


class Playback:
    """The results of the functions that it wraps: noted until `rewind`, and from then on given back."""

    def __init__(self):
        self._results = []
        self._replay = None

    def rewind(self):
        self._replay = iter(self._results).__next__

    def wrap(self, function):
        def call(*arguments):
            if self._replay:
                return self._replay()
            self._results.append(result := function(*arguments))
            return result

        return call

    def wrap_fetch(self, fetch):
        return self.wrap(lambda tensor: fetch(tensor)().copy)


def host_times(loaded):
    common = {"ignore_eos": True, "prompt_lookup": False, "seed": 0, "num_assistant_tokens": 3}
    for batch in (1, 32):
        loaded.reserve(batch, 256)
        for name, sampling in DECODING.items():
            seconds = _median_round(loaded, batch, gaudi_spec.Settings(250, **common, **sampling))
            yield f"batch {batch}, {name}: {1000 * seconds:.2f} ms a round, measured on this machine"


def _median_round(loaded, batch, settings):
    playback, prompts = Playback(), PromptEncoder(None, 8192, (0,))

    def decode():
        engine = gaudi_spec.Engine(loaded.target, prompts, loaded.assistant, clock=playback.wrap(clock.now))
        with engine.session(batch, 256) as loop:
            for ids in pricing.prompts(batch, 3):
                loop.submit(prompts.request(ids, settings))
            times = []
            for _ in range(10 + ROUNDS):
                began = time.thread_time()
                loop.advance()
                times.append(time.thread_time() - began)
        return statistics.median(times[-ROUNDS:])

    with ExitStack() as patches:
        for queue in (loaded.target.queue, loaded.assistant.queue):
            for name in ("send", "run", "fetch", "compilations"):
                wrap = playback.wrap_fetch if name == "fetch" else playback.wrap
                patches.enter_context(mock.patch.object(queue, name, wrap(getattr(queue, name))))
        decode()
        playback.rewind()
        with _pop_mode_temporarily():  # the stand-in's own
            return decode()
