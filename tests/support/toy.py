"""A model that is a table, on a runner with a real slot cache and a make-believe clock."""

from dataclasses import replace

import numpy as np
import torch

from gaudi_spec.engine.engine import Engine
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.runners import tape as tapes
from gaudi_spec.runners.base import MAX_TREE_SIZE, Pass, Runner, Traits, power_of_two
from gaudi_spec.runners.queue import Queue

_STATES = 997


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def table(vocab_size, seed=0, noise=0.0, scale=2.0):
    """Logits [state, vocabulary]. With `noise`, a partly right guess at that seed's table."""
    shape = (_STATES, vocab_size)
    blur = noise * np.random.default_rng(seed + 1000).normal(size=shape)
    return (scale * (np.random.default_rng(seed).normal(size=shape) + blur)).astype(np.float32)


class ToyRunner(Runner):
    """Its logits follow from a hash of the last `memory` tokens in the cache, so a stale slot changes the text."""

    name = description = "toy"

    def __init__(self, logits, *, memory=None, max_context=8192, chunk=24, asynchronous=False, clock=None, cost=None):
        self.logits, self.memory = logits, memory
        self.vocab_size, self.max_context = logits.shape[1], max_context
        exact = dict.fromkeys(("ragged", "width_invariant"), not asynchronous)
        self.traits = Traits(chunk, accelerator=asynchronous, tree_size=63 if asynchronous else MAX_TREE_SIZE, **exact)
        self._queue = Queue()
        self.clock, self.cost = clock, cost or (lambda size: 1.0)
        self.weight_bytes = round(1e6 * self.cost(1))
        self.steps = []

    @property
    def queue(self):
        return self._queue if self.traits.accelerator else None

    def change(self, **traits):
        self.traits = replace(self.traits, **traits)

    def next_logits(self, ids):
        return self.logits[hash(tuple(ids[-self.memory :] if self.memory else ids)) % _STATES]

    def greedy(self, prompt, count):
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(self.next_logits(ids).argmax()))
        return ids[len(prompt) :]

    def cache_bytes(self, rows, capacity):
        return rows * capacity

    def _allocate(self, rows, capacity):
        self._queue.rows = rows
        self.cache = [[-1] * capacity for _ in range(rows)]
        self.open = [range(1)] * rows  # where each row's next window may start
        self.saved = [set() for _ in range(rows)]

    def reusable(self, row, length):
        if not self.traits.checkpoints or length in self.open[row]:
            return length
        return max((saved for saved in self.saved[row] if saved <= length), default=0)

    def _copy_prefix(self, source, row, length):
        self.cache[row] = self.cache[source][:length] + [-1] * (self.capacity - length)
        self.open[row], self.saved[row] = range(length, length + 1), {at for at in self.saved[source] if at <= length}

    def _keep(self, paths):
        for row, start, drafts in paths:
            assert start == self.open[row].start and start + drafts[-1] + 1 in self.open[row]
            self.cache[row][start : start + len(drafts)] = [self.cache[row][start + at] for at in drafts]
            self.open[row] = range(start, start + len(drafts) + 1)

    def _hold_to_the_contract(self, window):
        assert window.start == 0 or window.start in self.open[window.row], (window, self.open[window.row])
        assert window.start == 0 or window.kept >= min(self.open[window.row].start, window.start), window
        self.open[window.row] = range(window.kept, window.end + 1)
        self.saved[window.row] = {at for at in self.saved[window.row] if at <= window.start}
        self.saved[window.row] |= {window.end} if window.checkpoint else set()

    def _passes(self, windows):
        return [Pass(windows, power_of_two(max(sum(window.wanted for window in windows), 1)), np.empty(0))]

    def launch(self, step, tape, drafted):
        record = tapes.record(tape) if drafted is None else tapes.merged_record(tape, drafted)

        def resolved(numbers, least):
            return [int(record[least - 1 - one]) + least if one < least else one for one in numbers]

        logits = self._step(
            [one._replace(tokens=resolved(one.tokens, 0), parents=resolved(one.parents, -1)) for one in step.windows]
        )
        padded = torch.nn.functional.pad(logits, (0, 0, 0, step.positions - len(logits)))
        return padded, tapes.advance(tape, 0, record)

    def _step(self, windows):
        self.steps.append(list(windows))
        if self.clock:
            self.clock.now += self.cost(sum(len(window.tokens) for window in windows))
        wanted = []
        for window in windows:
            self._hold_to_the_contract(window)
            cache, kept = self.cache[window.row], window.kept
            cache[window.start : window.end] = window.tokens
            for slot, bits in list(enumerate(window.branches(), window.start))[len(window.tokens) - window.wanted :]:
                branch = [cache[kept + at] for at in range(bits.bit_length()) if bits >> at & 1]
                wanted.append(self.next_logits(cache[:kept] + branch if bits else cache[: slot + 1]))
        return torch.tensor(np.array(wanted, np.float32).reshape(-1, self.vocab_size))


def toy_engine(target, assistant=None, tokenizer=None, assistant_tokenizer=None, eos=()):
    prompts = PromptEncoder(tokenizer, target.max_context, eos)
    if target.clock is None:  # so that the planner sees the runners' costs
        target.clock = Clock()
        if assistant:
            assistant.clock = target.clock
    return Engine(target, prompts, assistant, assistant_tokenizer, clock=target.clock)


def toy_pair(vocab_size=50, noise=0.4, tokenizer=None, eos=(), **runner):
    """An engine whose assistant is perfect at `noise=0`, partly right by default and useless at 100."""
    target = ToyRunner(table(vocab_size), **runner)
    assistant = ToyRunner(table(vocab_size, noise=noise), cost=lambda size: 0.05, **runner)
    return toy_engine(target, assistant, tokenizer, eos=eos)
