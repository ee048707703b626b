"""The torch runner over HPU graphs, each checked as it is captured."""

from __future__ import annotations

import gc
import random
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.gaudi.launch import GraphLauncher, HpuLauncher
from gaudi_spec.gaudi.runner import HpuRunner
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.runners.base import MAX_DRAFTS, Window
from gaudi_spec.runners.checks import FailedCheck, find_problem, report
from gaudi_spec.runners.torch.self_check import TOLERANCES, behind_placeholders, distances
from gaudi_spec.runners.torch.shapes import Shape
from gaudi_spec.runners.torch.step import Step
from gaudi_spec.runners.torch.trained.runner import TorchDrafter
from gaudi_spec.runners.torch.weights import Group


class GraphRunner(HpuRunner):
    """The self-check's graphs go with its cache. Those that decode come later, and prove themselves in warm-up."""

    def __init__(self, model: Any, step: Step, gaudi: GaudiOptions, group: Group | None, *, assistant: bool) -> None:
        launcher = partial(GraphLauncher, gaudi=gaudi, assistant=assistant)
        super().__init__(model, step, launcher, group, assistant=assistant)
        self._ungraphed = HpuLauncher(self._launcher.step, gaudi)
        self._draw = random.Random(0)  # the same tokens on every rank
        self._mismatch: str | None = None

    def warm_up(self) -> None:
        if self._launcher is self._ungraphed:
            super().warm_up()
            return
        if problem := find_problem(self._warm_up_graphs, self._group):
            subject = f"the {self._role}'s HPU graphs in warm-up"
            report(FailedCheck(subject, problem, "Decoding without graphs, which is slower."))
            self._drop_graphs()
            super().warm_up()

    def _warm_up_graphs(self) -> str | None:
        super().warm_up()
        return self._mismatch

    @torch.no_grad()
    def _rehearse(self, shape: Shape) -> None:
        """Replay on new tokens, slots and rows. A mismatch is only noted, so that the ranks stay in step."""
        if self._launcher is self._ungraphed:
            return
        vocabulary, length = range(self.vocab_size // 8, self.vocab_size // 2), min(shape.width, self.module.capacity)
        rows = range(self.rows - shape.batch, self.rows)
        windows = [Window(row, 0, self._draw.choices(vocabulary, k=length), 1) for row in rows]
        if drafts := min(shape.tree, length - 1):
            parents = [self._draw.randrange(-1, min(at, MAX_DRAFTS - 1)) for at in range(drafts)]
            windows = [window._replace(parents=parents, drafts=drafts) for window in windows]
        windows, drafted = behind_placeholders(self._launcher, windows)
        step = self._pass(windows, shape)
        # The graph goes first, or it would find the right keys and values in the cache without writing them.
        # A trained drafter gives -inf for the tokens that it does not score.
        got, expected = (
            self._run(way, step, self._launcher.upload([step.inputs]), drafted)[0]
            .cpu()[: shape.batch]
            .nan_to_num(torch.nan, neginf=0)
            for way in (self._launcher, self._ungraphed)
        )
        error, tolerance = float(distances(got, expected).max()), TOLERANCES[self.precision]
        if not error <= tolerance:  # NaN fails
            self._mismatch = (
                f"at {shape.batch} x {shape.width} tokens, logits differ from a step without graphs by {error:.2g} "
                f"(at most {tolerance:g})."
            )

    def _drop_graphs(self) -> None:
        self.description = self.description.replace(self._launcher.description, self._ungraphed.description)
        with suppress(Exception):
            self._launcher.reset()
        self._launcher = self._ungraphed
        gc.collect()  # a graph that is destroyed later would end another model's capture
        rows, capacity = self.rows, self.capacity
        if self.verdict and (problem := find_problem(self.check, self._group)):  # it passed in graphs only
            raise GaudiSpecError(
                f"The {self._role} fails the self-check without graphs too: {problem} "
                "Start again without --use_hpu_graphs, and please report this."
            )
        self.reserve(rows, capacity)  # a wrong graph may have left NaN in the cache


class GraphDrafter(GraphRunner, TorchDrafter):
    """A trained drafter over such graphs."""
