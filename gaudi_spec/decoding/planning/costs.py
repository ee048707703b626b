"""What steps cost on this machine, the target's and a drafter's, learned while decoding."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median_low

from gaudi_spec.decoding.drafter import ModelDrafter
from gaudi_spec.runners.base import Runner, lanes_for

_SAMPLES = 11
_PREFILL_DISCOUNT = 0.9  # prompts were timed at another moment, and a guess should err on the low side
_DOUBTED_AFTER = 8  # rounds
_STALE_AFTER = 400  # rounds; a size that was dear by accident then gets another try
_FREE_ON_A_CARD = 64  # positions whose arithmetic hides behind reading the weights, until they have been timed
_WIDE = 16  # tokens; a prefill of this many shows what each one costs
_SMALL_MODEL_OVERHEAD = 1.5  # for each weight, a small model prefills this much slower than a large one
_FIRST_TIMED, _TIMED_EVERY = 4, 64  # runs on a device. Two in a row are timed, as the first may have begun ahead


class Costs:
    """The target's, in a unit of their own, which follows the machine's speed and the length of the text.

    A shared machine can slow down twofold from one second to the next. What the planner needs is how sizes compare,
    and that must not be confused by having measured them at different moments.
    """

    def __init__(self, target: Runner) -> None:
        self._target = target
        self.unit = 0.0  # seconds
        self._curves: dict[int, _Curve] = {}
        self._prefills: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)  # (size, seconds)
        self._round = 0

    def knows(self, rows: int) -> bool:
        """Whether a plain step has been timed."""
        return len(self._curve(rows).samples.get(self._target.size([1] * max(rows, 1)), ())) >= 2

    def plain(self, rows: int) -> float:
        return self.of_windows([1] * rows)

    def alone(self, rows: int) -> float:
        """A plain step for one row. Until one is timed, it follows from what a further position costs this batch."""
        if self.knows(1) or self._target.size([1]) == self._target.size([1] * rows):
            return self.plain(1)
        return self.plain(rows) - (rows - 1) / rows * (self.of_windows([2] * rows) - self.plain(rows))

    def of_windows(self, widths: Sequence[int]) -> float:
        return self._curve(len(widths)).at(self._target.size(widths))

    def record_step(self, widths: Sequence[int], seconds: float) -> None:
        curve, size, seconds = self._curve(len(widths)), self._target.size(widths), max(seconds, 1e-9)
        self.unit = self.unit or seconds
        self._round += 1
        measured, sizes = seconds / self.unit, curve.samples.keys()
        if size in sizes:
            self.unit *= min(max(measured / median_low(curve.samples[size]), 0.5), 2) ** 0.6
        elif sizes and min(sizes) < size <= 2 * max(sizes) + 2:
            # A guess is hopeful, so a time far below it says that the machine has sped up. Were that put down to the
            # size, it would be chosen from now on, and never be compared with another again.
            measured = max(measured, 0.9 * curve.at(size))
            self.unit = max(seconds / measured, self.unit / 2)
        curve.add(size, measured, self._round)

    def record_prefill(self, widths: Sequence[int], seconds: float) -> None:
        """A chunk of a prompt shows for free how wide a step can get before arithmetic bounds it."""
        self._prefills.append((self._target.size(widths), seconds))

    def prefill_position(self, size: int) -> float:
        """The least that a position has cost the target in a chunk of at least this size; 0 if there was none."""
        return min((seconds / self.unit / width for width, seconds in self._prefills if width >= size), default=0)

    def _curve(self, rows: int) -> "_Curve":
        """A card has one for each number of lanes: at the same size, more rows bring more cache and more Python."""
        on_card = self._target.traits.accelerator
        if (lanes := lanes_for(max(rows, 1), self._target.rows) if on_card else 0) not in self._curves:
            self._curves[lanes] = _Curve(on_card, self.prefill_position)
        return self._curves[lanes]


class _Curve:
    """A step's cost by its size, which is its number of positions."""

    def __init__(self, on_card: bool, prefill_position: Callable[[int], float]) -> None:
        self._on_card, self._prefill_position = on_card, prefill_position
        self.samples: dict[int, deque[float]] = {}
        self._last_seen: dict[int, int] = {}  # the round
        self._fitted: dict[int, float] = {}
        self._estimates: dict[int, float] = {}

    def at(self, size: int) -> float:
        if size not in self._estimates:
            self._estimates[size] = self._fitted.get(size) or self._guess(size)
        return self._estimates[size]

    def add(self, size: int, measured: float, now: int) -> None:
        samples = self.samples.setdefault(size, deque(maxlen=_SAMPLES))
        # While one size repeats, a change in its time says nothing of how it compares with the others.
        if len(samples) < 3 or self._last_seen[size] != now - 1:
            samples.append(measured)
        self._last_seen[size] = now
        oldest = now - _STALE_AFTER * (10 if self._on_card else 1)  # a card is not shared
        for stale in [other for other, last in self._last_seen.items() if last < oldest]:
            del self.samples[stale], self._last_seen[stale]
        self._fit(now)

    def _fit(self, now: int) -> None:
        """Noise only adds time, so no size costs more than its share of a smaller one, or than a larger one."""
        self._fitted, self._estimates = {}, {}
        per_position = ceiling = float("inf")
        for size in sorted(self.samples):
            per_position = min(per_position, median_low(self.samples[size]) / size)
            self._fitted[size] = per_position * size
        for size in reversed(self._fitted):
            self._fitted[size] = ceiling = min(ceiling, self._fitted[size])
        # A size that sticks out above its neighbours is passed over, and so is never timed again to correct it.
        sizes = list(self._fitted)
        for low, size, high in zip(sizes, sizes[1:], sizes[2:], strict=False):
            if now - self._last_seen[size] > _DOUBTED_AFTER:
                line = (self._fitted[low] * (high - size) + self._fitted[high] * (size - low)) / (high - low)
                self._fitted[size] = min(self._fitted[size], line)

    def _guess(self, size: int) -> float:
        """Hopeful, so that a size which might pay is tried; but no position comes cheaper than in a wider step."""
        sizes = list(self._fitted)
        at = bisect_left(sizes, size)
        if at == 0:
            return self._fitted[sizes[0]] if sizes else 1.0
        low = sizes[at - 1]
        arithmetic = size * _PREFILL_DISCOUNT * self._prefill_position(size)
        if self._on_card and (size <= _FREE_ON_A_CARD or (arithmetic and at == len(sizes))):
            dear = max(size - max(low, _FREE_ON_A_CARD), 0) / size / 2  # hopeful; the slope so far is the host's
            return max(self._fitted[low] + dear * arithmetic, arithmetic)
        if at < len(sizes):
            high = sizes[at]
            hopeful = self._fitted[low] + (self._fitted[high] - self._fitted[low]) * ((size - low) / (high - low)) ** 2
            return max(hopeful, size * self._fitted[high] / high)
        proportional = size * self._fitted[low] / low
        if size > 2 * low + 2:  # too far out to bet a round on
            return proportional
        # It goes on as it began, until it meets the arithmetic that a prompt has shown.
        slope = (self._fitted[low] - self._fitted[sizes[0]]) / max(low - sizes[0], 1)
        return min(max(self._fitted[low] + slope * (size - low), arithmetic), proportional)


class DrafterCosts:
    """A model's, in the same unit: a step for some rows, and each further token that it reads in that step."""

    def __init__(self, costs: Costs, target: Runner, model: ModelDrafter) -> None:
        self.target, self._model, runner = costs, model, model.runner
        self._on_device = runner.traits.accelerator
        # Until they are measured: its step as a share of the target's, and a token of prefill as a share of its step.
        self._step_share = runner.step_bytes / target.step_bytes
        self._prefill_share = 2 / runner.traits.chunk if self._on_device else 0.35
        # A CPU prefills in a time that goes with the weights, so the target's own prefill is a better guide.
        self._bound_by_arithmetic = not (target.traits.accelerator or self._on_device)
        # What it prefills in the time of half a chunk of the target's, the most that a decoding row should wait.
        self.chunk = max(int(target.traits.chunk / 2 / (_SMALL_MODEL_OVERHEAD * self._step_share)), runner.traits.chunk)
        self._steps: dict[int, deque[float]] = {}  # by the number of rows
        self._prefills: deque[float] = deque(maxlen=_SAMPLES)
        self._runs = 0

    @property
    def measured(self) -> bool:
        return bool(self._steps)

    def of_steps(self, rows: int, nodes: float) -> tuple[float, float]:
        """Of opening these nodes, and of each further level below them."""
        cost = self._step(rows) + (nodes - rows) * self.token()
        return cost, 0 if self._model.drafts_blocks else cost

    def of_probe(self, backlog: int) -> float:
        """One draft for one row. It also leaves a device idle for as long again."""
        return (self._step(1) + (backlog - 1) * self.prefill()) * (1 + self._on_device)

    def token(self) -> float:
        """A further node in a step."""
        return self.prefill() / max(self._model.prefill_share, 0.1)

    def prefill(self) -> float:
        """A token of its backlog."""
        if self._prefills:
            return median_low(self._prefills)
        guess = self._prefill_share * self._step(1)
        if self._bound_by_arithmetic and self.target.unit and (targets := self.target.prefill_position(_WIDE)):
            guess = min(guess, _SMALL_MODEL_OVERHEAD * self._step_share * targets)
        return guess * self._model.prefill_share

    def is_due(self, rows: int, backlog: int) -> bool:
        """Whether to time the run that has just been asked for. On a device that means waiting for it."""
        self._runs += 1
        seldom = self._runs <= _FIRST_TIMED or self._runs % _TIMED_EVERY < 2 or self.prefills(rows, backlog)
        return seldom or not self._on_device

    def prefills(self, rows: int, backlog: int) -> bool:
        """Whether a run's time is mostly that of its backlog."""
        return backlog >= _WIDE * rows

    def record(self, rows: int, nodes: int, steps: int, backlog: int, seconds: float) -> None:
        # The first step pages the weights in and can take ten times as long, which would leave it idle for good.
        if not self.target.unit or self._runs == 1:
            return
        measured = seconds / self.target.unit
        if self.prefills(rows, backlog):
            self._prefills.append(max(measured - steps * self.of_steps(rows, nodes)[0], 0) / backlog)
        else:
            tokens = min(backlog * self.prefill() + (nodes - rows) * self.token(), measured / 2)
            self._steps.setdefault(rows, deque(maxlen=_SAMPLES)).append((measured - tokens) / steps)

    def _step(self, rows: int) -> float:
        if not self._steps:
            return self._step_share * self.target.plain(rows)
        return median_low(self._steps[min(self._steps, key=lambda measured: abs(measured - rows))])
