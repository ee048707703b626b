"""What the target's steps cost on this machine, learned while decoding."""

from bisect import bisect_left
from collections import deque
from statistics import median_low

SAMPLES = 11
_PREFILL_DISCOUNT = 0.9  # prompts were timed at another moment, and a guess should err on the low side
_DOUBTED_AFTER = 8  # rounds
_STALE_AFTER = 400  # rounds; a size that was dear by accident then gets another try


class Costs:
    """Times in a unit of their own, which follows the machine's speed and the length of the text.

    A shared machine can slow down twofold from one second to the next. What the pacer needs is how sizes compare,
    and that must not be confused by having measured them at different moments.
    """

    def __init__(self, free_size: int = 0) -> None:
        """Until it is timed, a step of at most `free_size` positions is taken to cost no more than a smaller one."""
        self._free_size = free_size
        self.unit = 0.0  # seconds
        self._steps: dict[int, deque[float]] = {}
        self._last_seen: dict[int, int] = {}
        self._curve: dict[int, float] = {}
        self._estimates: dict[int, float] = {}
        self._prefills: deque[tuple[int, float]] = deque(maxlen=SAMPLES)  # (size, seconds)
        self._round = 0

    def knows(self, size: int) -> bool:
        return len(self._steps.get(size, ())) >= 2

    def step(self, size: int) -> float:
        """A step of the target over this many positions."""
        if size not in self._estimates:
            self._estimates[size] = self._curve.get(size) or self._guess(size)
        return self._estimates[size]

    def record_step(self, size: int, seconds: float) -> None:
        seconds = max(seconds, 1e-9)
        self.unit = self.unit or seconds
        self._round += 1
        samples = self._steps.setdefault(size, deque(maxlen=SAMPLES))
        measured = seconds / self.unit
        if samples:
            self.unit *= min(max(measured / median_low(samples), 0.5), 2) ** 0.3
        # While one size repeats, a change in its time says nothing of how it compares with the others.
        if len(samples) < 3 or self._last_seen[size] != self._round - 1:
            samples.append(measured)
        self._last_seen[size] = self._round
        for stale in [other for other, last in self._last_seen.items() if self._round - last > _STALE_AFTER]:
            del self._steps[stale], self._last_seen[stale]
        self._fit()

    def record_prefill(self, size: int, seconds: float) -> None:
        """A chunk of a prompt shows for free how wide a step can get before arithmetic bounds it."""
        self._prefills.append((size, seconds))

    def prefill_position(self, size: int) -> float:
        """The least that a position has cost the target in a chunk of at least this size; 0 if there was none."""
        return min((seconds / self.unit / width for width, seconds in self._prefills if width >= size), default=0)

    def _fit(self) -> None:
        """Noise only adds time, so no size costs more than its share of a smaller one, or than a larger one."""
        self._curve, self._estimates = {}, {}
        per_position = ceiling = float("inf")
        for size in sorted(self._steps):
            per_position = min(per_position, median_low(self._steps[size]) / size)
            self._curve[size] = per_position * size
        for size in reversed(self._curve):
            self._curve[size] = ceiling = min(ceiling, self._curve[size])
        # A size that sticks out above its neighbours is passed over, and so is never timed again to correct it.
        sizes = list(self._curve)
        for low, size, high in zip(sizes, sizes[1:], sizes[2:], strict=False):
            if self._round - self._last_seen[size] > _DOUBTED_AFTER:
                line = (self._curve[low] * (high - size) + self._curve[high] * (size - low)) / (high - low)
                self._curve[size] = min(self._curve[size], line)

    def _guess(self, size: int) -> float:
        """Hopeful, so that a size which might pay is tried; but no position comes cheaper than in a wider step."""
        sizes = list(self._curve)
        at = bisect_left(sizes, size)
        if at == 0:
            return self._curve[sizes[0]] if sizes else 1.0
        low = sizes[at - 1]
        if size <= self._free_size:
            return self._curve[low]
        hopeful = self._curve[low] * (size / low) ** 0.25
        if at < len(sizes):
            high = sizes[at]
            return min(max(hopeful, size * self._curve[high] / high), self._curve[high])
        proportional = size * self._curve[low] / low
        if size > 2 * low + 8:  # too far out to bet a round on
            return proportional
        slope = (self._curve[low] - self._curve[sizes[0]]) / max(low - sizes[0], 1)
        position = _PREFILL_DISCOUNT * self.prefill_position(size)
        if self._curve[low] < 2 * low * position:  # arithmetic is most of the step already, so none of it is idle
            slope = max(slope, position)
        floor = max(size * position, self._curve[low] + slope * (size - low))
        return min(max(hopeful, floor), proportional)
