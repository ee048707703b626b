"""Self-checks: how one is run on every rank, and the record of those that failed. This module imports no torch."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from gaudi_spec.errors import GaudiSpecError, UnsupportedError, first_line

log = logging.getLogger(__name__)


class Ranks(Protocol):
    def agree(self, holds: bool, error: str | None = None) -> bool:
        """Whether it holds on every rank. A rank whose steps an `error` broke off does not wait for ever."""


class FailedCheck(NamedTuple):
    subject: str
    problem: str
    consequence: str

    def __str__(self) -> str:
        return f"SELF-CHECK FAILED for {self.subject}: {self.problem} {self.consequence}"


_records: list[list[FailedCheck]] = []


def find_problem(
    check: Callable[[], str | None], ranks: Ranks | None = None, explain: Callable[[Exception], str] | None = None
) -> str | None:
    """Run a check, which returns its complaint or raises. The answer is None only if it passed on every rank.

    What the user can mend, such as too little memory, is raised: no other path would fare better.
    """
    raised = None
    try:
        problem = check()
    except UnsupportedError as error:
        problem = raised = first_line(error)
    except (GaudiSpecError, MemoryError):
        raise
    except Exception as error:  # a device's bridge, a compiler and a model's own code each raise their own kinds
        log.debug("A self-check raised:", exc_info=True)
        problem = raised = explain(error) if explain else f"{type(error).__name__}: {first_line(error)}"
    if ranks and not ranks.agree(problem is None, raised):
        return problem or "it failed on another rank."
    return problem


def report(failure: FailedCheck) -> None:
    log.warning("%s", failure)
    for record in _records:
        record.append(failure)


@contextmanager
def recorded_failures() -> Iterator[list[FailedCheck]]:
    """The checks that fail inside the block: at loading, even where no runner comes of it, and in warm-up."""
    _records.append([])
    try:
        yield _records[-1]
    finally:
        _records.pop()
