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
from gaudi_spec.runners.base import Runner, Traits, Window
from gaudi_spec.runners.torch.history import History, RecurrentHistory
from gaudi_spec.runners.torch.launch import Launcher
from gaudi_spec.runners.torch.shapes import CHUNK, NARROW, FixedShapes, Shape, Shapes, slots_for
from gaudi_spec.runners.torch.step import Step


class TorchRunner(Runner):
    """Any transformers model, on a CPU or an HPU."""

    name = "torch"

    def __init__(
        self, model: Any, step: Step, launcher: Callable[[Step], Launcher] = Launcher, *, assistant: bool = False
    ) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.precision = _precision(model)
        self.max_context = step.max_context
        self.traits = Traits(
            CHUNK, checkpoints=bool(step.cache.recurrence), rope_switch=step.ropes[0].switch if step.ropes else None
        )
        self.weight_bytes = sum(weight.numel() * weight.element_size() for weight in model.parameters())
        self.verdict: Any = None  # the self-check's, where one has run
        self.on_close: Callable[[], None] | None = None
        self.module, self._assistant = step, assistant
        self._shapes = Shapes(1, 1)
        self._history = History()
        self._seen: set[Shape] = set()
        self._new_shapes = 0

        # One token, outside any graph, shows the cache each layer's heads and precision.
        step.allocate(1, 1)
        with torch.no_grad():
            logits = step(*self._inputs([Window(0, 0, [0], 1)], Shape(1, 1, 1, slots_for(1)), None))
        if not step.cache.slot_bytes:
            raise UnsupportedError("it ignores the cache that it is given, so its state cannot be rolled back")
        self.vocab_size = logits.shape[-1]

        self._launcher = launcher(step)
        self._launcher.flush()
        on_card = self._launcher.accelerator
        self.traits = replace(self.traits, accelerator=on_card, device_logits=on_card)
        self.description = f"{self.precision}, {self._launcher.description}"

    @property
    def compilations(self) -> int:  # type: ignore[override]
        return self._new_shapes + self._launcher.compilations()

    def cache_bytes(self, rows: int, capacity: int) -> int:
        return self.module.cache.nbytes(rows, slots_for(capacity))

    def reusable(self, row: int, length: int) -> int:
        return self._history.reusable(row, length)

    def size(self, widths: Sequence[int]) -> int:
        shape = self._shapes.fit(len(widths), max(widths), len(widths) if self._assistant else sum(widths), 0)
        return shape.batch * shape.width

    def warm_up(self) -> None:
        fresh = [shape for shape in self._shapes.to_warm_up() if shape not in self._seen]
        for shape in progress_bar(fresh, description="Compiling", unit="shape"):
            self._run([], shape, None)
            self._rehearse(shape)
        if fresh and self.rows > 1:
            self._copy_slots(0, 1, 1)
        if fresh:
            self._history.rehearse()
        self._launcher.flush()

    def close(self) -> None:
        finish, self.on_close = self.on_close, None
        if finish:
            finish()
        self.release()

    def release(self) -> None:
        """Give back the cache, and the graphs that hold it."""
        self._launcher.reset()
        self.module.allocate(0, 0)
        self.rows = self.capacity = 0

    def _rehearse(self, shape: Shape) -> None:
        """A replay, and a feed, have small programs of their own around the graph."""
        feed = torch.zeros(self._shapes.rows, dtype=torch.long, device=self.device)
        self._run([], shape, feed if self.traits.device_logits and shape.width == 1 else None)

    def _allocate(self, rows: int, capacity: int) -> None:
        self.release()
        self._launcher.require_memory(self.cache_bytes(rows, capacity))
        self.module.allocate(rows, capacity)
        self._launcher.flush()
        self._shapes = (FixedShapes if self._launcher.fixed_shapes else Shapes)(rows, capacity, self._assistant)
        self._seen.clear()
        if recurrence := self.module.cache.recurrence:
            self._history = RecurrentHistory(recurrence, rows, self._launcher.flush)

    def _step(self, windows: Sequence[Window], feed: Tensor | None) -> Tensor:
        if feed is not None and any(len(window.tokens) > 1 for window in windows):
            raise ValueError("a feed stands for single tokens")
        with self._history.reading(windows):
            return self._read(windows, feed)

    def _read(self, windows: Sequence[Window], feed: Tensor | None) -> Tensor:
        if len(windows) > 1 or windows[0].wanted > 1:
            windows = [self._narrowed(window) for window in windows]
        wanted = sum(window.wanted for window in windows)
        width = max(len(window.tokens) for window in windows)
        end = max(window.start + len(window.tokens) for window in windows)
        logits = self._run(windows, self._shapes.fit(len(windows), width, wanted, end), feed)
        return logits if self.traits.device_logits else logits.cpu()[:wanted]

    def _copy_prefix(self, source: int, row: int, length: int) -> None:
        self._history.copy(source, row, length)
        self._copy_slots(source, row, length)

    @torch.no_grad()
    def _copy_slots(self, source: int, row: int, length: int) -> None:
        if source != row:
            rows = torch.tensor([source]).to(self.device), torch.tensor([row]).to(self.device)
            self.module.cache.copy_row(*rows, None if self._launcher.fixed_shapes else length)
            self._launcher.flush()

    def _narrowed(self, window: Window) -> Window:
        """Read the head of a wide window alone, so that the other rows are not padded to it."""
        if len(window.tokens) <= NARROW:
            return window
        cut = len(window.tokens) - max(window.wanted, window.drafts, 1)
        self._read([Window(window.row, window.start, window.tokens[:cut], 0, window.long)], None)
        return window._replace(start=window.start + cut, tokens=window.tokens[cut:])

    @torch.no_grad()
    def _run(self, windows: Sequence[Window], shape: Shape, feed: Tensor | None) -> Tensor:
        if self._launcher.fixed_shapes and shape not in self._seen:
            self._seen.add(shape)
            self._new_shapes += 1
        return self._launcher.launch(shape, self._inputs(windows, shape, feed))

    def _inputs(self, windows: Sequence[Window], shape: Shape, feed: Tensor | None) -> tuple[Any, ...]:
        """The arguments of `Step.forward`."""
        batch, width = shape.batch, shape.width
        whole = batch == self._shapes.rows or not windows
        rows = list(range(batch)) if whole else sorted(window.row for window in windows)
        lanes = {row: lane for lane, row in enumerate(rows)}
        tokens, slots = [0] * (batch * width), [0] * (batch * width)
        picks: list[int] = []
        lengths, is_long = [0] * batch, [0] * batch
        for index, window in enumerate(windows):
            lane, length = lanes[window.row], len(window.tokens)
            first, end = lane * width, lane * width + length
            tokens[first:end] = window.tokens if feed is None else [index]
            slots[first:end] = range(window.start, window.start + length)
            picks += range(end - window.wanted, end)
            lengths[lane], is_long[lane] = length, int(window.long)
        for lane, length in enumerate(lengths):
            slots[lane * width + length : (lane + 1) * width] = self._padding_slots(width - length)
        picks += [0] * (shape.picks - len(picks))

        def send(values: list[int], *size: int) -> Tensor:
            return torch.from_numpy(np.array(values, dtype=np.int64).reshape(size or -1)).to(self.device)

        return (
            send(tokens) if feed is None else feed.index_select(0, send(tokens)).long(),
            send(slots, batch, width),
            send(rows),
            send(picks),
            send(is_long) if self.traits.rope_switch else None,
            shape.span,
        )

    def _padding_slots(self, count: int) -> range:
        """The row's last slots. They are all spare, except in warm-up, which pads a whole prompt."""
        end = self.module.cache.cursor.slot_count
        return range(end - count, end)


def _precision(model: Any) -> str:
    """The coarsest floating-point type among the weights."""
    kinds = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    return (
        str(min(kinds, key=lambda kind: (kind.itemsize, -torch.finfo(kind).eps))).removeprefix("torch.").split("_")[0]
    )
