"""What all kinds of trained drafter share on the native runner: recording, packing and replaying their plans."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain

import numpy as np
import torch

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.host.memory import require_memory
from gaudi_spec.models.trained.shortlist import COMMON, shortlist
from gaudi_spec.models.trained.spec import DrafterSpec
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.runners.base import MAX_TREE_SIZE, Traits, Window
from gaudi_spec.runners.native.abi import MAX_TOKENS, PANEL, Kind, round_up
from gaudi_spec.runners.native.architecture import Architecture
from gaudi_spec.runners.native.families import describe
from gaudi_spec.runners.native.library import pool_lock
from gaudi_spec.runners.native.packing import Layout, pack
from gaudi_spec.runners.native.program import Program, Token
from gaudi_spec.runners.native.recorder import Buffer, Operation
from gaudi_spec.runners.native.rows import Rows, rows_bytes
from gaudi_spec.runners.native.runner import NativeRunner, bytes_read
from gaudi_spec.runners.native.tensors import Tensors
from gaudi_spec.runners.native.trained.recorder import DrafterRecorder
from gaudi_spec.runners.native.trained.target import TappedRunner, features_cache, taps_buffer
from gaudi_spec.runners.trained import TrainedRunner


class NativeDrafter(TrainedRunner):
    """A kind is a subclass, which records its plans. The token at slot s is computed at s - 1, where its feature is."""

    name = "native"
    target: TappedRunner
    _programs: dict[str, Program]
    _bound: Rows | None  # the target's memory, which they point into

    def __init__(self, base: NativeRunner, spec: DrafterSpec, tensors: DrafterTensors, quantize: str) -> None:
        super().__init__(spec, tensors)
        self._loan = loan = TappedRunner.loan(base)
        if spec.taps and loan.model.embedding_size != loan.model.hidden:
            raise UnsupportedError(
                "The native runner has no trained drafters for a target that projects its embedding."
            )
        if spec.taps and spec.target_hidden != loan.model.streams * loan.model.hidden:
            raise UnsupportedError("The target has several residual streams, and only its own MTP layer reads those.")
        weights, order = dict(tensors), self.token_ids
        if (clusters := tensors.clusters()) is not None and "lm_head.weight" in weights:
            order = clusters.flatten()  # so that a cluster's rows are packed together
            weights["lm_head.weight"] = weights["lm_head.weight"][order]
        self._order = None if order is None else order.numpy()  # the token of each row of its output layer
        model, stored = self._layers(), Tensors(weights)
        self._output = Buffer("output", model.hidden)

        def record(part: Callable[[DrafterRecorder], object]) -> list[Operation]:
            part(plan := DrafterRecorder(model, stored, quantize, spec, loan))
            return plan.operations

        keeping = (
            record(lambda plan: self._record_feature(plan, taps_buffer(loan.model, spec.taps))) if spec.taps else []
        )
        self._plans = plans = {part: record(record_part) for part, record_part in self._parts().items()}
        attending = (operation for operation in plans["body"] if operation.kind == Kind.ATTEND)
        for operation, sight in zip(attending, spec.sights, strict=True):
            # To one that stores nothing, the block is the one slot that the target has read last.
            both_ways = sight.both_ways or not spec.stores
            operation.numbers.update(window=sight.window, anchored=sight.anchored, both_ways=both_ways)
        layout = Layout(chain(keeping, *plans.values()))
        tensors.warn_of_unused(part.name for weight in layout.offsets for part in weight.parts)
        require_memory(layout.nbytes, f"the weights of {tensors.name}", "use --assistant_quantize int4")
        packed = pack(layout, stored, loan.library, loan.threads, tensors.name)
        self.target = TappedRunner(base, spec.taps, keeping, layout, packed)

        written = (op.cache for op in plans["body"] if op.kind in (Kind.STORE, Kind.CONVOLVE, Kind.KEEP))
        self._caches = [cache for cache in written if cache and cache != features_cache(spec.feature_size)]
        self._spare = spec.most_drafts + 1  # slots after the capacity, for a block
        self._release()
        self.description = f"{spec.kind}, {'unquantized' if quantize == 'none' else quantize}"
        self.vocab_size, self.max_context, self.weight_bytes = base.vocab_size, base.max_context, layout.nbytes
        self.traits = Traits(MAX_TOKENS, ragged=True, tree_size=MAX_TREE_SIZE - 1)  # the root takes a bit too
        reading = plans.get("context") or [op for op in plans["body"] if not op.numbers["wanted_only"]]
        self.prefill_bytes = sum(map(bytes_read, reading))

    @staticmethod
    def describe(spec: DrafterSpec) -> Architecture:
        """Its layers as if they were a model's. Raises `UnsupportedError` for what the kernels would not honour."""
        return describe(spec.config)

    @property
    def step_bytes(self) -> int:
        whole = sum(map(bytes_read, chain(*self._plans.values())))
        return whole - int((1 - self._scored_share()) * bytes_read(self._plans["head"][-1]))

    def cache_bytes(self, rows: int, capacity: int) -> int:
        return rows_bytes(self._caches, rows, capacity + self._spare)

    def close(self) -> None:
        with pool_lock:
            self._release()
            self.host_heads.clear()

    def _layers(self) -> Architecture:
        return self.describe(self.spec)

    def _parts(self) -> dict[str, Callable[[DrafterRecorder], object]]:
        """What records each of its plans. With a "context", the tokens of a window go through that, not the body."""
        return {"body": self._record_body, "head": DrafterRecorder.score}

    def _record_feature(self, plan: DrafterRecorder, taps: Buffer) -> None:
        """This part runs in the target's step."""
        plan.keep(taps)

    @abstractmethod
    def _record_body(self, plan: DrafterRecorder) -> None:
        """From tokens to `plan.output`."""

    def _rows_to_score(self, outputs: np.ndarray, windows: Sequence[Window]) -> list[np.ndarray | None]:
        """Of the output layer, for each window; None for all. One's do not depend on the others'."""
        texts = (self._texts[window.row, : window.kept] for window in windows)
        return [shortlist(text, self.spec.draft_vocab_size) if self._order is None else None for text in texts]

    def _scored_share(self) -> float:
        return min(COMMON / self.spec.draft_vocab_size, 1) if self._order is None else 1

    def _position(self, slot: int, anchor: int) -> int:
        return slot - 1

    def _step(self, windows: Sequence[Window]) -> torch.Tensor:
        wanting = [window for window in windows if window.wanted]
        if any(window.kept < 2 or self.spec.most_drafts for window in wanting):
            raise ValueError("this drafter cannot give these logits")
        with self._reading(windows):
            lines = [window for window in wanting for _ in range(window.wanted)]
            return self._score(lines, self._read(windows)[:, None])[:, 0]

    def _read(self, windows: Sequence[Window]) -> np.ndarray:
        """The outputs of the tokens that want logits."""
        program = self._programs.get("context") or self._programs["body"]
        tokens = [pair for window in windows for pair in self._tokens(window)]
        outputs = [np.empty((0, self._output.width), np.float32)]
        for first in range(0, len(tokens), MAX_TOKENS):
            some = sorted(tokens[first : first + MAX_TOKENS], key=lambda pair: not pair[0])
            wanted = sum(is_wanted for is_wanted, _ in some)
            self._replay(program, [token for _, token in some], wanted)
            if wanted:
                outputs.append(program.vectors(self._output)[:wanted].copy())
        return np.concatenate(outputs)

    def _replay(self, program: Program, tokens: Sequence[Token], wanted: int) -> None:
        program.replay(self._loan.library, tokens, wanted)

    def _tokens(self, window: Window) -> Iterator[tuple[bool, Token]]:
        """Each with whether it wants logits."""
        places = zip(window.tokens, window.positions(), window.branches(), strict=True)
        for at, (token, slot, branch) in enumerate(places):
            wanted, anchor = at >= len(window.tokens) - window.wanted, min(slot, window.kept - 1)
            if slot and (wanted or self._caches):
                position = self._position(slot, anchor)
                yield wanted, (token, window.row, slot - 1, position, branch and branch << 1 | 1, anchor - 1)

    def _score(self, windows: Sequence[Window], outputs: np.ndarray) -> torch.Tensor:
        """From [windows, lines, hidden] to [windows, lines, vocab_size], by way of the rows that may matter."""
        logits, most = np.empty((*outputs.shape[:2], self.vocab_size), np.float32), MAX_TOKENS // outputs.shape[1]
        for some in (slice(first, first + most) for first in range(0, len(windows), most)):
            lines, size = outputs[some].reshape(-1, self._output.width), self.spec.draft_vocab_size
            chosen = self._rows_to_score(lines, windows[some])
            scores = self._multiply("head", lines, size, _panels(chosen, size))
            for rows, own, out in zip(chosen, np.split(scores, len(chosen)), logits[some], strict=True):
                if rows is None and self._order is None:
                    out[:] = own
                    continue
                picked = slice(None) if rows is None else rows
                ids = picked if self._order is None else self._order[picked]
                out.fill(-np.inf)
                for line, values in zip(out, own, strict=True):
                    line[ids] = values[picked]
        return torch.from_numpy(logits)

    def _multiply(self, part: str, outputs: np.ndarray, size: int, panels: np.ndarray | None = None) -> np.ndarray:
        """Through a plan that is one product, from the output to so many scores."""
        program = self._programs[part]
        program.vectors(self._output)[: len(outputs)] = outputs
        program.multiply(self._loan.library, len(outputs), panels)
        return program.vectors(Buffer("scores", size))[: len(outputs)]

    @contextmanager
    def _reading(self, windows: Sequence[Window]) -> Iterator[None]:
        target = self.target
        with pool_lock:
            if self.rows > target.rows or self.capacity > target.capacity:
                raise ValueError("a drafter's cache cannot be larger than its target's")
            if self._bound is not target.memory:
                self._programs = {part: target.bind(plan, [self._rows]) for part, plan in self._plans.items()}
                self._bound = target.memory
            with self._rows.reading(windows) if self._caches else nullcontext(), target.lending():
                for window in windows:
                    self._texts[window.row, window.start : window.end] = window.tokens
                yield

    def _copy_prefix(self, source: int, row: int, length: int) -> None:
        with pool_lock:
            self._texts[row, :length] = self._texts[source, :length]
            if self._caches:
                self._rows.copy_prefix(source, row, length)

    def _allocate(self, rows: int, capacity: int) -> None:
        with pool_lock:
            self._release()
            self._rows = Rows(self._caches, rows, capacity + self._spare)
            self._texts = np.zeros((rows, capacity), np.int64)  # for the shortlist

    def _release(self) -> None:
        self.rows = self.capacity = 0
        self._rows = Rows([], 0, 0)
        self._programs, self._bound = {}, None


def _panels(chosen: Sequence[np.ndarray | None], size: int) -> np.ndarray | None:
    needed = np.zeros(round_up(size, PANEL) // PANEL, bool)
    for rows in chosen:
        if rows is None:
            return None
        needed[rows // PANEL] = True
    return np.flatnonzero(needed).astype(np.int32)
