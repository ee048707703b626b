"""A simulated clock: the host queues work at its own pace, and the card runs it in order.

docs/gaudi-round.md gives the source of each figure.
"""

import time
from dataclasses import dataclass


@dataclass
class Prices:
    """In seconds, on a Gaudi 2 in bf16."""

    launch: float = 37e-6  # of the host, to queue a recipe or a transfer
    node: float = 2.2e-6  # of the card, for the smallest operation of a recipe
    memory: float = 2.46e12  # bytes a second, for such operations
    bandwidth: float = 2.375e12  # for a layer's weights and cache
    head_bandwidth: float = 2.25e12  # for the output layer's weights
    fp8_bandwidth: float = 1.71e12
    fp8_head_bandwidth: float = 2.15e12
    layer: float = 44e-6  # besides reading memory
    flops: float = 270e12
    ranking: float = 55e-6  # for a `topk` or a sort, besides its elements
    top_k_element: float = 0.69e-9
    sort_element: float = 0.8e-9
    all_reduce: float = 29e-6  # of the card
    recipes: float = 0.4  # to compile those of one shape in lazy mode
    capture: float = 0.3
    tracing: float = 0.62  # with torch.compile, for each layer in a graph

    # Nobody has published these. `bench gaudi --assumed` scales them.
    operation: float = 10e-6  # of the host, to hand the bridge an operation outside a graph
    transfer: float = 25e-6  # until a small transfer has arrived
    unhidden: float = 0.2  # of a product's arithmetic or its reading, the share that the longer one does not hide
    message: float = 250e-6  # for rank 0 to tell the other ranks of a step, and for its card to share the tokens
    small_graph: float = 1.0  # the warm-up of a graph without a layer, as a share of one with a layer


prices = Prices()


class Clock:
    """The host's time is the thread's CPU time outside the stand-in, and what the bridge is said to take.

    `with clock:` surrounds the stand-in's own work, which is left out.
    """

    thread_time = time.thread_time  # a system call before and after each operation, so most tests stop it

    def __init__(self):
        self.python = 0.0  # measured
        self.waited = 0.0  # simulated: in the bridge, or waiting for the card
        self.card_free = 0.0  # when the card's queue is empty
        self.card_busy = 0.0
        self._depth, self._resumed = 0, time.thread_time()

    def __enter__(self):
        if not self._depth:
            self.python += max(self.thread_time() - self._resumed, 0)  # another thread has another count
        self._depth += 1

    def __exit__(self, *_):
        self._depth -= 1
        if not self._depth:
            self._resumed = self.thread_time()

    def now(self):
        with self:
            return self.python + self.waited

    def spend(self, seconds):
        self.waited += seconds

    def queue(self, seconds):
        self.spend(prices.launch)
        self.card_free = max(self.card_free, self.now()) + seconds
        self.card_busy += seconds

    def wait_until(self, moment):
        self.spend(max(moment - self.now(), 0) + prices.transfer)


clock = Clock()
