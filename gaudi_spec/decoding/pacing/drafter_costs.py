"""What a drafter's steps and its prefill cost, in the unit of the target's `Costs`."""

from collections import deque
from statistics import median_low

from gaudi_spec.decoding.pacing.costs import SAMPLES, Costs
from gaudi_spec.runners.base import Runner

_IDLE_SHARE = 0.4  # of a step's time that may go into arithmetic before it shows
_WIDE = 16  # tokens; a prefill of this many shows what each one costs
_SMALL_MODEL_OVERHEAD = 1.5  # for each weight, a small model prefills this much slower than a large one


class DrafterCosts:
    def __init__(self, costs: Costs, target: Runner, runner: Runner, weights_prefilled: float = 1.0) -> None:
        """`weights_prefilled` is `Drafter.prefill_share`."""
        self._costs, self._weights_prefilled = costs, weights_prefilled
        # Until they are measured: its step as a share of the target's, and a token of prefill as a share of its step.
        self._step_share = runner.step_bytes / target.step_bytes
        self._prefill_share = 2 / runner.traits.chunk if runner.traits.accelerator else 0.35
        # A CPU prefills in a time that goes with the weights, so the target's own prefill is a better guide.
        self._bound_by_arithmetic = not (target.traits.accelerator or runner.traits.accelerator)
        # What it prefills in the time of half a chunk of the target's, the most that a decoding row should wait.
        self.chunk = max(int(target.traits.chunk / 2 / (_SMALL_MODEL_OVERHEAD * self._step_share)), runner.traits.chunk)
        self._steps: dict[int, deque[float]] = {}  # by the number of rows
        self._prefills: deque[float] = deque(maxlen=SAMPLES)
        self._warm = False

    @property
    def measured(self) -> bool:
        return bool(self._steps)

    def step(self, rows: int, plain: float) -> float:
        """One step. `plain` is the target's for as many rows."""
        if not self._steps:
            return self._step_share * plain
        return median_low(self._steps[min(self._steps, key=lambda measured: abs(measured - rows))])

    def prefill(self) -> float:
        """One token of its backlog."""
        if self._prefills:
            return median_low(self._prefills)
        guess = self._prefill_share * self.step(1, self._costs.step(1))
        if self._bound_by_arithmetic and self._costs.unit and (targets := self._costs.prefill_position(_WIDE)):
            guess = min(guess, _SMALL_MODEL_OVERHEAD * self._step_share * targets)
        return guess * self._weights_prefilled

    def spare_width(self) -> int:
        """The further tokens that a step reads for next to nothing, while it waits for memory."""
        return int(_IDLE_SHARE * self.step(1, self._costs.step(1)) / max(self.prefill(), 1e-9))

    def is_prefill(self, rows: int, backlog: int) -> bool:
        return backlog >= _WIDE * rows

    def record(self, rows: int, steps: int, backlog: int, seconds: float, plain: float) -> None:
        # The first step pages the weights in and can take ten times as long, which would leave it idle for good.
        warm, self._warm = self._warm, True
        if not (self._costs.unit and warm and steps):
            return
        measured = seconds / self._costs.unit
        if backlog <= 2 * rows:
            self._steps.setdefault(rows, deque(maxlen=SAMPLES)).append(measured / steps)
        elif backlog < _WIDE * rows and rows not in self._steps:  # rough, but nearer than a guess
            self._steps[rows] = deque([measured / (steps + self._prefill_share * backlog / rows)], maxlen=SAMPLES)
        elif self.is_prefill(rows, backlog):
            self._prefills.append(max(measured - steps * self.step(rows, plain), 0) / backlog)
