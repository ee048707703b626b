"""The torch runner on an HPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gaudi_spec.runners.checks import FailedCheck, find_problem, report
from gaudi_spec.runners.torch.launch import Launcher
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.self_check import check_pages, self_check
from gaudi_spec.runners.torch.step import Step
from gaudi_spec.runners.torch.taped_step import TapedStep
from gaudi_spec.runners.torch.weights import Group


class HpuRunner(TorchRunner):
    """Only a batch with a long cache reads pages, so they prove themselves in its warm-up and not at start-up."""

    def __init__(
        self, model: Any, step: Step, launcher: Callable[[TapedStep], Launcher], group: Group | None, *, assistant: bool
    ) -> None:
        super().__init__(model, step, launcher, assistant=assistant)
        self._group = group
        self._role = "assistant" if assistant else "target"

    def check(self) -> str | None:
        """Run the self-check, which leaves no cache, and give its complaint."""
        self.verdict = self_check(self)
        return None if self.verdict.passed else f"{self.verdict}."

    def warm_up(self) -> None:
        shape = None if self._warm else next((shape for shape in self._shapes.to_warm_up() if shape.paged), None)
        if shape and (problem := find_problem(partial(check_pages, self, shape), self._group)):
            report(FailedCheck(f"the {self._role}'s paged attention", problem, "Steps read whole rows instead."))
            self.module.reads_pages = False
            self.reserve(self.rows, self.capacity)
        super().warm_up()
