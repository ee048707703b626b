"""A simulated clock: the host queues work at its own pace, and the card runs it in order.

docs/gaudi-round.md gives the source of each figure.
"""

import time

LAUNCH = 37e-6  # of the host, to queue a recipe or a transfer
OPERATION = 10e-6  # of the host, to hand the bridge an operation outside a graph
TRANSFER = 25e-6  # until a small transfer has arrived


class Clock:
    """The host's time is the thread's CPU time outside the stand-in, and what the bridge is said to take.

    `with clock:` surrounds the stand-in's own work, which is left out.
    """

    def __init__(self):
        self.python = 0.0  # measured
        self.waited = 0.0  # simulated: in the bridge, or waiting for the card
        self.card_free = 0.0  # when the card's queue is empty
        self.card_busy = 0.0
        self._depth, self._resumed = 0, time.thread_time()

    def __enter__(self):
        if not self._depth:
            self.python += max(time.thread_time() - self._resumed, 0)  # another thread has another count
        self._depth += 1

    def __exit__(self, *_):
        self._depth -= 1
        if not self._depth:
            self._resumed = time.thread_time()

    def now(self):
        with self:
            return self.python + self.waited

    def spend(self, seconds):
        self.waited += seconds

    def queue(self, seconds):
        self.spend(LAUNCH)
        self.card_free = max(self.card_free, self.now()) + seconds
        self.card_busy += seconds

    def wait_until(self, moment):
        self.spend(max(moment - self.now(), 0) + TRANSFER)


clock = Clock()
