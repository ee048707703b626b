"""A trained drafter's runner, beside a torch runner's target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gaudi_spec.models.trained.shortlist import shortlist
from gaudi_spec.models.trained.spec import DFlash, DrafterSpec, Eagle3, Gemma4Assistant, Mtp, Pard
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.runners.base import Pass, Runner, Window
from gaudi_spec.runners.torch.launch import Launcher
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.shapes import NARROW, Shape, Shapes
from gaudi_spec.runners.torch.taped_step import TapedStep
from gaudi_spec.runners.torch.trained.block import DFlashStep, PardStep
from gaudi_spec.runners.torch.trained.chains import Eagle3Step, Gemma4Step, MtpStep
from gaudi_spec.runners.torch.trained.step import Borrowed, DrafterStep
from gaudi_spec.runners.torch.twin import twin
from gaudi_spec.runners.trained import Blocks, TrainedRunner

_STEPS: dict[type, Callable[[Any, DrafterTensors, Borrowed], DrafterStep]] = {
    Mtp: MtpStep,
    Eagle3: Eagle3Step,
    Gemma4Assistant: Gemma4Step,
    DFlash: DFlashStep,
    Pard: PardStep,
}


def attach(
    target: TorchRunner, spec: DrafterSpec, tensors: DrafterTensors, head: Callable[[], nn.Module] | None = None
) -> DrafterStep:
    """The drafter's step. The target keeps its features from now on. `head` replaces the target's output layer."""
    model = target.model
    borrowed = Borrowed(
        target.module, twin(model.get_input_embeddings()), head or (lambda: twin(model.get_output_embeddings()))
    )
    with torch.device("meta"):
        step = _STEPS[type(spec)](spec, tensors, borrowed)
    step.fill()
    if not spec.taps:
        return step
    target.release()  # its graphs lack the taps
    like = torch.zeros(spec.feature_size, dtype=step.dtype, device=step.device)
    step.taps = target.module.tap(spec.taps, step.feature, like)
    target.module.allocate(1, 1)  # for the first token of the drafter's runner
    return step


class TorchDrafter(TorchRunner, TrainedRunner):
    """It is of no use until it is put `beside` the runner that its step was attached to."""

    def __init__(
        self,
        model: DrafterStep,
        step: Any,
        launcher: Callable[[TapedStep], Launcher] = Launcher,
        *,
        assistant: bool = True,
    ) -> None:
        """The step is its own model."""
        TrainedRunner.__init__(self, model.spec, model.tensors)
        TorchRunner.__init__(self, model, step, launcher, assistant=assistant)
        # A shortlist changes shape with the text, so it cannot go into a graph.
        model.shortens = self._launcher.shapes is Shapes and model.can_shorten()
        self._texts = np.zeros((0, 0), np.int64)
        self.prefill_bytes = model.prefill_bytes
        self.description = f"{self.spec.kind}, {self.description}"
        if self.spec.taps:
            model.taps.on_allocate = self.release

    def beside(self, tapped: TorchRunner, target: Runner) -> TorchDrafter:
        """On several ranks `tapped` is rank 0's shard of `target`. Otherwise they are one."""
        self.target, self._tapped = target, tapped
        target.rows = target.capacity = 0
        return self

    @property
    def step_bytes(self) -> int:
        return self.model.step_bytes

    def plan_blocks(self, windows: Sequence[Window], drafts: Sequence[int]) -> tuple[Pass, int]:
        self._check_blocks(windows, drafts)
        return self.model.plan_blocks(windows, drafts, self._shapes, self._fit(windows))

    def draft_blocks(self, windows: Sequence[Window], drafts: Sequence[int]) -> Blocks:
        if wide := [one._replace(tokens=one.tokens[:-1], wanted=0) for one in windows if len(one.tokens) > NARROW]:
            self.step(wide)
        windows = [
            one._replace(start=one.end - 1, tokens=one.tokens[-1:]) if len(one.tokens) > NARROW else one
            for one in windows
        ]
        self._note(windows)
        step, stride = self.plan_blocks(windows, drafts)
        lines = self.launch_alone(step).cpu().unflatten(0, (-1, stride))[: len(windows), : max(drafts)]
        return Blocks(lines[..., : self.vocab_size], lines[..., self.vocab_size :])

    def launch(self, step: Pass, tape: Tensor, drafted: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.model.shortens:
            self.model.shortlist = self._shortlist(step.windows)
        return super().launch(step, tape, drafted)

    def close(self) -> None:
        super().close()
        if self.spec.taps:
            self._tapped.release()  # its graphs write the features
            self.target.rows = self.target.capacity = 0
            self._tapped.module.untap(self.model.taps)

    def _step(self, windows: Sequence[Window]) -> Tensor:
        self._note(windows)
        if self.module.stores or any(window.wanted for window in windows):
            return super()._step(windows)
        return torch.empty(0, self.vocab_size)

    def _shortlist(self, windows: Sequence[Window]) -> Tensor | None:
        """For one row. A list for several would let one client's rare tokens be drafted for another."""
        wanting = [window for window in windows if window.wanted]
        if len(wanting) != 1:
            return None
        tokens = shortlist(self._texts[wanting[0].row, : wanting[0].kept], self.vocab_size)
        return None if tokens is None else torch.from_numpy(tokens)

    def _check(self, window: Window, least_id: float) -> None:
        super()._check(window, least_id)
        if window.wanted > 1 and not window.parents:
            raise ValueError("in a trained drafter's chain, only the last token may want logits")

    def _allocate(self, rows: int, capacity: int) -> None:
        super()._allocate(rows, capacity)
        self._texts = np.zeros((rows, capacity), np.int64)

    def _copy_prefix(self, source: int, row: int, length: int) -> None:
        self._texts[row, :length] = self._texts[source, :length]
        super()._copy_prefix(source, row, length)

    def _note(self, windows: Sequence[Window]) -> None:
        for window in windows:
            self._texts[window.row, window.start : window.end] = window.tokens

    def _new_shapes(self, rows: int, capacity: int) -> Shapes:
        return self.model.shapes(super()._new_shapes(rows, capacity))

    def _pass(self, windows: Sequence[Window], shape: Shape) -> Pass:
        return self.model.plan(windows, shape)
