"""Keeps one answer inside a grammar, with llguidance."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from gaudi_spec.host.worker import BoundedWorker
from gaudi_spec.prefixes.matching import common_prefix

if TYPE_CHECKING:
    from llguidance import LLMatcher

_Method = TypeVar("_Method", bound=Callable[..., Any])

# llguidance's own limits bound its memory but hardly its time, and it cannot be interrupted. These are processor time.
_SLOW_SECONDS = 0.025  # for a mask of up to `_VOCABULARY` tokens: ten times what a usual grammar takes at worst
_VOCABULARY = 50_000
_DRAFTING_SHARE = 0.2  # of that: a grammar with slower masks gets no drafts, each of which needs one more
_STRIKES, _FORGIVEN = 4, 0.1  # slow masks end an answer, but a pause of the machine's must not
_GIVEN_UP = 2  # times the budget: the loop waits no longer for one mask
_RENEWAL = 10  # times the budget, once in an answer: for compiling its grammar anew and reading the answer so far

_FREE_SECONDS = 0.001  # by the clock, in each step
_OTHERS_SHARE = 3  # of what a grammar takes beyond that


class SharedMatcher:
    """At the start of an answer. Despite their name, copies share its tables, which grow until the last is dropped."""

    def __init__(self, compile: Callable[[], LLMatcher]) -> None:
        self.compile, self._start = compile, compile()
        self.mask = _bits(self._start)
        self.error = self._start.get_error()  # a grammar that no text meets fails only at its first mask
        self.failed = False  # a copy has met a limit, which may have spoilt the tables for good
        self.abandoned = False  # a mask was given up, and holds the tables' lock until it is done: touch no copy

    def deep_copy(self) -> LLMatcher:
        return self._start if self.abandoned else self._start.deep_copy()

    def is_slow(self) -> bool:
        """Whether its first mask is over the budget, even with the tables made."""
        for _ in range(_STRIKES):
            began = time.thread_time()
            _bits(self.deep_copy())
            if time.thread_time() - began < _budget(self.mask):
                return False
        return True


def _timed(method: _Method) -> _Method:
    @wraps(method)
    def timed(self: Constraint, *arguments: Any) -> Any:
        began = time.perf_counter()
        result = method(self, *arguments)
        self.seconds += time.perf_counter() - began
        return result

    return cast(_Method, timed)


class Constraint:
    """Masks are bits, uint8 [vocabulary / 8], the lowest first: those of the tokens that may come next.

    A matcher that meets a limit fails for good. So drafts are tried on a second one, and cannot end the answer.
    """

    def __init__(self, start: SharedMatcher, end_tokens: Sequence[int], budgeted: bool = False) -> None:
        """It is `budgeted` where it could hold up other clients."""
        self.budgeted = budgeted
        self.seconds = 0.0  # for which it has held the loop, since `Turns` last looked
        self._strikes, self._slow, self._renewed = 0.0, False, False
        self._answer: list[int] = []
        self._matcher, self._lookahead = start.deep_copy(), start.deep_copy()
        self._start, self._ends = start, end_tokens
        self._drafts: list[int] = []  # what the second matcher has read past the committed text
        self._mask = start.mask
        self._masks: dict[tuple[int, ...], np.ndarray | None] = {}  # after each path of drafts
        self._worker = BoundedWorker() if budgeted else None

    @_timed
    def commit(self, token: int) -> str | None:
        """Returns why the answer cannot go on, if it cannot."""
        if not self._mask[token >> 3] >> (token & 7) & 1:
            return "the other settings forbid every token that it allows"
        if token in self._ends:
            return None
        if self._start.abandoned:
            self._renew()
        self._answer.append(token)
        followed = not self._slow and self._seek(self._drafts if self._drafts[:1] == [token] else [token])
        self._masks.clear()
        mask, seconds = self._compute(self._matcher, token)
        if mask is None or (self.budgeted and self._is_out(seconds)):
            budget = _budget(self._mask) * 1000
            return f"its masks take over {budget:.0f} ms each. Make it less ambiguous, or its repetitions shorter"
        self._mask = mask
        if followed:
            del self._drafts[0]
        else:
            self._restart()
        self._start.failed |= self._matcher.is_error()
        return self._matcher.get_error().strip().partition("\n")[0] or None

    @_timed
    def mask(self, drafts: Sequence[int] = ()) -> np.ndarray | None:
        """For the position after these drafts. None if the answer cannot get there."""
        return self._mask_after(tuple(drafts))

    @_timed
    def allowed(self, drafts: Sequence[int]) -> int:
        """How many of the drafts the grammar allows."""
        return self._lookahead.validate_tokens(list(drafts)) if drafts and self._drafting and self._seek(()) else 0

    @_timed
    def forced(self, drafts: Sequence[int] = ()) -> list[int]:
        """The tokens that must follow the text and these drafts."""
        if not self._drafting:
            return []
        # Forcing may take as long as a mask, but cannot be given up. A mask does that work first.
        if (self.budgeted and self._mask_after(tuple(drafts)) is None) or not self._seek(drafts):
            return []
        return list(self._ends[:1]) if self._lookahead.is_stopped() else self._lookahead.compute_ff_tokens()

    @property
    def _drafting(self) -> bool:
        return not (self.budgeted and (self._slow or self._renewed or self.seconds > _budget(self._mask)))

    def _renew(self) -> None:
        """A draft's mask, or another answer's, was given up. This answer goes on with its own tables and no drafts."""
        compile, answer = self._start.compile, self._answer[:]

        def work() -> tuple[SharedMatcher, LLMatcher]:
            start = SharedMatcher(compile)
            matcher = start.deep_copy()
            matcher.consume_tokens(answer)
            return start, matcher

        self._worker, self._renewed = BoundedWorker(), True
        with suppress(TimeoutError):
            self._start, self._matcher = self._worker.run(work, _RENEWAL * _budget(self._mask))
            self._lookahead, self._drafts = self._matcher.deep_copy(), []

    def _mask_after(self, drafts: tuple[int, ...]) -> np.ndarray | None:
        if drafts and drafts not in self._masks:
            for _ in range(2):  # a limit may have been met only for the sake of earlier drafts
                self._masks[drafts] = self._compute(self._lookahead)[0] if self._seek(drafts) else None
                if self._start.abandoned or not self._lookahead.is_error():
                    break
                self._masks[drafts] = None
                self._restart()
        return self._masks[drafts] if drafts else self._mask

    def _compute(self, matcher: LLMatcher, *tokens: int) -> tuple[np.ndarray | None, float]:
        """The mask after these tokens, and its time. None if it has been given up."""

        def work() -> tuple[np.ndarray, float]:
            began = time.thread_time()
            for token in tokens:
                matcher.consume_token(token)
            return _bits(matcher), time.thread_time() - began

        if not self._start.abandoned:
            with suppress(TimeoutError):
                return self._worker.run(work, _GIVEN_UP * _budget(self._mask)) if self._worker else work()
        self._start.failed = self._start.abandoned = True
        return None, 0

    def _is_out(self, seconds: float) -> bool:
        budget = _budget(self._mask)
        self._slow = seconds > _DRAFTING_SHARE * budget
        self._strikes = self._strikes + 1 if seconds > budget else max(self._strikes - _FORGIVEN, 0)
        return self._strikes >= _STRIKES

    def _seek(self, drafts: Sequence[int]) -> bool:
        """Bring the second matcher to the end of these drafts, if the grammar goes on there."""
        if self._start.abandoned:
            return False
        shared = common_prefix(self._drafts, list(drafts))
        if self._lookahead.is_error() or not self._lookahead.rollback(len(self._drafts) - shared):
            self._restart()
            shared = 0
        rest = list(drafts[shared:])
        read = 0 if any(token in self._ends for token in rest) else self._lookahead.try_consume_tokens(rest)
        self._drafts = list(drafts[: shared + read])
        return read == len(rest) and not self._lookahead.is_error()

    def _restart(self) -> None:
        self._start.failed |= self._lookahead.is_error()
        self._lookahead, self._drafts = self._matcher.deep_copy(), []


class Turns:
    """Rows with slow grammars sit out steps until the other rows have had their share of the time."""

    def __init__(self) -> None:
        self._last = time.perf_counter()
        self._debts: dict[Constraint, float] = {}
        self._paid_at: dict[str, float] = {}  # for each API key, the debt that its last grammar left

    def begin(self, constraint: Constraint, account: str) -> None:
        """It inherits that debt, or a client could send a slow grammar again and again."""
        if not self._debts:
            self._last = time.perf_counter()
        if (debt := self._paid_at.get(account, 0) - time.perf_counter()) > 0:
            self._debts[constraint] = debt

    def end(self, constraint: Constraint, account: str) -> None:
        self._debts.pop(constraint, None)
        self._paid_at[account] = max(self._paid_at.get(account, 0), time.perf_counter() + _debt(constraint))

    def indebted(self, constraints: Sequence[Constraint]) -> set[Constraint]:
        """Asked before each step, of the budgeted constraints of all rows."""
        before, self._last = self._last, time.perf_counter()
        rest = max(self._last - before - sum(one.seconds for one in constraints), 0)  # of the last step
        debts = {one: self._debts.get(one, 0) for one in constraints}
        # One that has run in spite of a debt kept nobody waiting, and owes only for that step.
        debts |= {one: _debt(one) for one in constraints if one.seconds}
        share = rest / max(sum(map(bool, debts.values())), 1)
        self._debts = {one: debt - share for one, debt in debts.items() if debt > share}
        for one in constraints:
            one.seconds = 0
        return set(self._debts)


def _debt(constraint: Constraint) -> float:
    return _OTHERS_SHARE * max(constraint.seconds - _FREE_SECONDS, 0)


def _budget(mask: np.ndarray) -> float:
    return _SLOW_SECONDS * max(8 * len(mask) / _VOCABULARY, 1)


def _bits(matcher: LLMatcher) -> np.ndarray:
    return np.frombuffer(matcher.compute_bitmask(), np.uint8)
