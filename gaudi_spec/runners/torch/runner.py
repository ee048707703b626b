"""Windows in, padded steps out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.runners import tape as tapes
from gaudi_spec.runners.base import MAX_DRAFTS, Pass, Path, Runner, Traits, Window
from gaudi_spec.runners.queue import Queue
from gaudi_spec.runners.torch.history import History, RecurrentHistory
from gaudi_spec.runners.torch.launch import Launcher
from gaudi_spec.runners.torch.row_memory import TorchRowMemory
from gaudi_spec.runners.torch.shapes import (
    CHUNK,
    NARROW,
    SPARE,
    TREE_WIDTHS,
    CardShapes,
    FixedShapes,
    Shape,
    Shapes,
    round_up,
    slots_for,
)
from gaudi_spec.runners.torch.step import Step
from gaudi_spec.runners.torch.taped_step import TapedStep, pack

# The drafts of a tree: those that a target verifies, and those that an assistant reads over several steps.
_TREE_SIZES = {Shapes: (NARROW - 1, 24), CardShapes: (TREE_WIDTHS[-1] - 1, 56)}


class TorchRunner(Runner):
    """Any transformers model, on a CPU or an HPU."""

    name = "torch"

    def __init__(
        self, model: Any, step: Step, launcher: Callable[[TapedStep], Launcher] = Launcher, *, assistant: bool = False
    ) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.precision = coarsest_precision(model)
        self.max_context = step.max_context
        self.traits = Traits(
            CHUNK, checkpoints=bool(step.cache.recurrence), rope_switch=step.ropes[0].switch if step.ropes else None
        )
        self.weight_bytes = sum(weight.numel() * weight.element_size() for weight in model.parameters())
        self.verdict: Any = None  # the self-check's, where one has run
        self.on_close: Callable[[], None] | None = None
        self.module, self._assistant = step, assistant
        self._shapes = Shapes(1, 1)
        self._sizes: dict[tuple[int, int, int], int] = {}
        self._history = History()
        self._warm = False
        self._blank = torch.empty(0)  # a tape for steps that take no drafts from another runner
        self._logits: dict[int, Tensor] = {}  # where a card's steps leave them, by their number of positions

        # One token, outside any graph, shows the cache each layer's heads and precision.
        taped, shape = TapedStep(step), Shape(1, 1, 1, slots_for(1))
        step.allocate(1, 1)
        with torch.no_grad():
            tape = tapes.write(1, [pack([Window(0, 0, [0], 1)], shape)])
            logits = taped(shape, torch.from_numpy(tape).to(self.device))
        if step.stores and not step.cache.slot_bytes:
            raise UnsupportedError("it ignores the cache that it is given, so its state cannot be rolled back")
        self.vocab_size = logits.shape[-1]

        self._launcher = launcher(taped)
        self._launcher.flush()
        sizes = _TREE_SIZES.get(self._launcher.shapes) if step.reads_trees else None  # a compiling CPU keeps to chains
        self.traits = replace(
            self.traits,
            accelerator=self._launcher.accelerator,
            reads_capacity=self._launcher.shapes is FixedShapes,
            tree_size=sizes[assistant] if sizes else 0,
        )
        self.description = f"{self.precision}, {self._launcher.description}"

    @property
    def compilations(self) -> int:  # type: ignore[override]
        return self._launcher.compilations()

    @property
    def queue(self) -> Queue | None:
        return self._launcher if self._launcher.accelerator else None

    def cache_bytes(self, rows: int, capacity: int) -> int:
        return self.module.cache.nbytes(rows, slots_for(capacity))

    def reusable(self, row: int, length: int) -> int:
        return self._history.reusable(row, length)

    def row_memory(self) -> TorchRowMemory:
        return TorchRowMemory(self.model, self.module.cache, self._history, self._launcher.flush)

    def free_device_memory(self) -> int | None:
        return self._launcher.free_memory()

    def size(self, widths: Sequence[int]) -> int:
        count, width = len(widths), max(widths)
        if width > NARROW and count > 1:
            return sum(round_up(width, SPARE) for width in widths)
        key = count, width, count if self._assistant or width > NARROW else sum(widths)
        if key not in self._sizes:  # the planner asks for dozens in each round
            shape = self._shapes.fit(*key, 0)
            self._sizes[key] = shape.batch * shape.width
        return self._sizes[key]

    def _passes(self, windows: Sequence[Window]) -> list[Pass]:
        return [self._pass(part, self._fit(part)) for part in self._shapes.passes(windows)]

    def launch(self, step: Pass, tape: Tensor, drafted: Tensor | None) -> tuple[Tensor, Tensor]:
        with self._history.reading(step.windows):
            return self._run(self._launcher, step, tape, drafted)

    def launch_alone(self, step: Pass) -> Tensor:
        """With a tape of its own."""
        return self.launch(step, self._launcher.upload([step.inputs]), None)[0]

    def step_as(self, shape: Shape, windows: Sequence[Window]) -> Tensor:
        """`step`, in one pass of this shape."""
        return self.launch_alone(self._pass(windows, shape)).cpu()[: sum(window.wanted for window in windows)]

    def warm_up(self) -> None:
        shapes = [] if self._warm else self._shapes.to_warm_up()
        role = "assistant" if self._assistant else "target"
        for shape in progress_bar(shapes, description=f"Compiling the {role}", unit="shape", logged=True):
            idle = self._pass([], shape)
            self._run(self._launcher, idle, self._launcher.upload([idle.inputs]), None)
            self._rehearse(shape)
        for span in {shape.span for shape in shapes} if self.rows > 1 else ():
            self._copy_slots(0, 1, min(span, self.capacity))
        if shapes and self.traits.tree_size and not self._assistant:
            self._keep([])
        if shapes:
            self._history.rehearse()
        self._launcher.flush()
        self._warm = True

    def close(self) -> None:
        finish, self.on_close = self.on_close, None
        if finish:
            finish()
        self.release()

    def release(self) -> None:
        """Give back the cache, and the graphs that hold it."""
        self._launcher.reset()
        self._logits.clear()
        self.module.allocate(0, 0)
        self.rows = self.capacity = 0

    def _rehearse(self, shape: Shape) -> None:
        """Check a shape that has just been captured."""

    def _allocate(self, rows: int, capacity: int) -> None:
        self.release()
        launcher, self._warm = self._launcher, False
        self._shapes, self._sizes = self._new_shapes(rows, capacity), {}
        shapes = self._shapes.to_warm_up()
        launcher.rows, launcher.sizes = rows, sorted({shape.picks for shape in shapes})
        launcher.forms = sorted({(shape.batch, shape.picks) for shape in shapes if shape.width <= NARROW})
        logits_bytes = 2 * 4 * self.vocab_size * sum(launcher.sizes)  # float32, before and after penalties
        launcher.require_memory(self.cache_bytes(rows, capacity) + logits_bytes)
        self.module.allocate(rows, capacity)
        self._blank = launcher.upload([])
        launcher.flush()
        if recurrence := self.module.cache.recurrence:
            self._history = RecurrentHistory(recurrence, rows, self._launcher.flush)

    def _new_shapes(self, rows: int, capacity: int) -> Shapes:
        return self._launcher.shapes(rows, capacity, self._assistant, self.module.reads_pages, self.traits.tree_size)

    def _step(self, windows: Sequence[Window]) -> Tensor:
        parts: dict[int, Tensor] = {}
        passes = self._passes(windows)
        for step in passes:
            logits = self.launch_alone(step)
            if wanted := [window.wanted for window in step.windows if window.wanted]:
                logits = logits.cpu()[: sum(wanted)]
                if len(passes) == 1 and step.windows == windows:
                    return logits
                rows = [window.row for window in step.windows if window.wanted]
                parts |= zip(rows, logits.split(wanted), strict=True)
        return torch.cat([torch.empty(0, self.vocab_size), *(parts[window.row] for window in windows if window.wanted)])

    @torch.no_grad()
    def _keep(self, paths: Sequence[Path]) -> None:
        moves = [(row, start + at, start + depth) for row, start, drafts in paths for depth, at in enumerate(drafts)]
        table = np.array(moves, np.int64).reshape(-1, 3).T
        if self._launcher.accelerator:  # one shape serves all: the other moves leave spare slots where they are
            rows, spare = np.divmod(np.arange(len(moves), self.rows * MAX_DRAFTS), MAX_DRAFTS)
            spare += slots_for(self.capacity) - SPARE
            table = np.concatenate([table, [rows, spare, spare]], axis=1)
        self._launcher.run(self._launcher.step.move_slots, self._launcher.send(np.ascontiguousarray(table)))

    def _copy_prefix(self, source: int, row: int, length: int) -> None:
        self._history.copy(source, row, length)
        self._copy_slots(source, row, length)

    @torch.no_grad()
    def _copy_slots(self, source: int, row: int, length: int) -> None:
        if source != row:
            rows = self._launcher.send(np.array([source, row], np.int64))
            slots = self._shapes.span(length) if self._launcher.accelerator else length
            self._launcher.run(self._launcher.step.copy_slots, slots, rows)

    def _fit(self, windows: Sequence[Window]) -> Shape:
        widest, wanted, drafts, ends = 0, 0, 0, []
        for window in windows:
            width = len(window.tokens)
            widest, wanted = width if width > widest else widest, wanted + window.wanted
            drafts = max(drafts, len(window.parents)) if window.parents else drafts
            ends.append(window.start + width)
        shape = self._shapes.tighten(self._shapes.fit(len(windows), widest, wanted, max(ends)), ends)
        return shape if drafts <= shape.tree else shape._replace(tree=self.traits.tree_size)

    def _pass(self, windows: Sequence[Window], shape: Shape) -> Pass:
        return Pass(windows, shape.picks, pack(windows, shape), shape)

    def _run(self, launcher: Launcher, step: Pass, tape: Tensor, drafted: Tensor | None) -> tuple[Tensor, Tensor]:
        if not launcher.accelerator:
            with torch.no_grad():
                return launcher.launch(step.shape, tape), tape
        if step.positions not in self._logits:
            self._logits[step.positions] = torch.zeros(step.positions, self.vocab_size, device=self.device)
        logits = self._logits[step.positions]
        return logits, launcher.launch(step.shape, tape, self._blank if drafted is None else drafted, logits)


def coarsest_precision(model: Any) -> str:
    """The coarsest floating-point type among the weights."""
    kinds = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    return (
        str(min(kinds, key=lambda kind: (kind.itemsize, -torch.finfo(kind).eps))).removeprefix("torch.").split("_")[0]
    )
