"""Replays a trained drafter's plans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from gaudi_spec.host.memory import require_memory
from gaudi_spec.models.trained.shortlist import COMMON
from gaudi_spec.models.trained.spec import DFlash, DrafterSpec, Gemma4Assistant
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.runners.base import MAX_TREE_SIZE, Traits, Window
from gaudi_spec.runners.native.abi import MAX_TOKENS, Kind
from gaudi_spec.runners.native.library import pool_lock
from gaudi_spec.runners.native.packing import Layout, pack
from gaudi_spec.runners.native.program import Program, Token
from gaudi_spec.runners.native.rows import Rows, rows_bytes
from gaudi_spec.runners.native.runner import NativeRunner, bytes_read
from gaudi_spec.runners.native.tensors import Tensors
from gaudi_spec.runners.native.trained.head import Head
from gaudi_spec.runners.native.trained.plans import output_buffer, record_drafter
from gaudi_spec.runners.native.trained.target import TappedRunner
from gaudi_spec.runners.trained import Blocks, TrainedRunner


class _Bound(NamedTuple):
    memory: Rows  # the target's, which the programs point into
    reading: Program  # for the tokens of a window
    body: Program  # the same, unless it drafts blocks
    head: Head


class NativeDrafter(TrainedRunner):
    """The token at slot s is computed at slot s - 1, where its feature is."""

    name = "native"
    target: TappedRunner
    _bound: _Bound | None

    def __init__(self, base: NativeRunner, spec: DrafterSpec, tensors: DrafterTensors, quantize: str) -> None:
        super().__init__(spec, tensors)
        loan, weights, order = TappedRunner.loan(base), dict(tensors), self.token_ids
        if (clusters := tensors.clusters()) is not None and "lm_head.weight" in weights:
            order = clusters.flatten()  # so that a cluster's rows are packed together
            weights["lm_head.weight"] = weights["lm_head.weight"][order]
        self._library, self._order = loan.library, None if order is None else order.numpy()
        self._plans = plans = record_drafter(spec, Tensors(weights), loan, quantize)
        layout = Layout(chain(*plans))
        tensors.warn_of_unused(part.name for weight in layout.offsets for part in weight.parts)
        require_memory(layout.nbytes, f"the weights of {tensors.name}", "use --assistant_quantize int4")
        packed = pack(layout, Tensors(weights), loan.library, loan.threads, tensors.name)
        self.target = TappedRunner(base, spec.taps, plans.keeping, layout, packed)

        self._caches = [operation.cache for operation in plans.body if operation.kind == Kind.STORE and operation.cache]
        self._spare = spec.block_size if isinstance(spec, DFlash) else 0
        self._release()
        self.description = f"{spec.kind}, {'unquantized' if quantize == 'none' else quantize}"
        self.vocab_size, self.max_context, self.weight_bytes = base.vocab_size, base.max_context, layout.nbytes
        self.traits = Traits(MAX_TOKENS, ragged=True, tree_size=MAX_TREE_SIZE - 1)  # the root takes a bit too
        reading = plans.context or [operation for operation in plans.body if not operation.numbers["wanted_only"]]
        self.prefill_bytes = sum(map(bytes_read, reading))

    @property
    def step_bytes(self) -> int:
        spec, plans = self.spec, self._plans
        share = min(COMMON / spec.draft_vocab_size, 1) if self._order is None else 1
        if isinstance(spec, Gemma4Assistant) and spec.clusters:
            share = spec.chosen_clusters / spec.clusters
        rest = sum(map(bytes_read, chain(plans.context, plans.body, plans.centroids)))
        return rest + int(share * bytes_read(plans.head[-1]))

    def cache_bytes(self, rows: int, capacity: int) -> int:
        return rows_bytes(self._caches, rows, capacity + self._spare)

    def close(self) -> None:
        with pool_lock:
            self._release()
            self.host_heads.clear()

    def draft_blocks(self, windows: Sequence[Window], drafts: int) -> Blocks:
        spec = self.spec
        if not (isinstance(spec, DFlash) and 0 < drafts <= spec.most_drafts):
            raise ValueError(f"this drafter has no block of {drafts} drafts")
        self._check_all(windows, least_id=0)
        width = drafts + (not spec.from_anchor)
        hidden = np.empty((len(windows), drafts, spec.config.hidden_size), np.float32)
        with self._reading(windows) as bound:
            self._read(bound.reading, [window._replace(wanted=0) for window in windows])
            for first in range(0, len(windows), MAX_TOKENS // width):
                some = windows[first : first + MAX_TOKENS // width]
                tokens = [token for window in some for token in _block(window, spec.mask_token, width)]
                bound.body.replay(self._library, tokens, len(tokens), width)
                outputs = bound.body.vectors(output_buffer(spec))[: len(tokens)]
                hidden[first : first + len(some)] = outputs.reshape(len(some), width, -1)[:, -drafts:]
            return Blocks(self._score(bound.head, windows, hidden), torch.from_numpy(hidden))

    def _step(self, windows: Sequence[Window]) -> torch.Tensor:
        wanting = [window for window in windows if window.wanted]
        if any(window.kept < 2 or isinstance(self.spec, DFlash) for window in wanting):
            raise ValueError("this drafter cannot give these logits")
        with self._reading(windows) as bound:
            lines = [window for window in wanting for _ in range(window.wanted)]
            return self._score(bound.head, lines, self._read(bound.reading, windows)[:, None])[:, 0]

    def _read(self, program: Program, windows: Sequence[Window]) -> np.ndarray:
        """The outputs of the tokens that want logits."""
        tokens = [pair for window in windows for pair in self._tokens(window)]
        outputs = [np.empty((0, self.spec.config.hidden_size), np.float32)]
        for first in range(0, len(tokens), MAX_TOKENS):
            some = sorted(tokens[first : first + MAX_TOKENS], key=lambda pair: not pair[0])
            wanted = sum(is_wanted for is_wanted, _ in some)
            program.replay(self._library, [token for _, token in some], wanted)
            if wanted:
                outputs.append(program.vectors(output_buffer(self.spec))[:wanted].copy())
        return np.concatenate(outputs)

    def _tokens(self, window: Window) -> Iterator[tuple[bool, Token]]:
        """Each with whether it wants logits."""
        places = zip(window.tokens, window.positions(), window.branches(), strict=True)
        for at, (token, slot, branch) in enumerate(places):
            wanted, anchor = at >= len(window.tokens) - window.wanted, min(slot, window.kept - 1)
            position = anchor if isinstance(self.spec, Gemma4Assistant) else slot - 1
            if slot and (wanted or self._caches):
                yield wanted, (token, window.row, slot - 1, position, branch and branch << 1 | 1, anchor - 1)

    def _score(self, head: Head, windows: Sequence[Window], outputs: np.ndarray) -> torch.Tensor:
        """From [windows, lines, hidden] to [windows, lines, vocab_size]."""
        logits, most = np.empty((*outputs.shape[:2], self.vocab_size), np.float32), MAX_TOKENS // outputs.shape[1]
        texts = [self._texts[window.row, : window.kept] for window in windows]
        for some in (slice(first, first + most) for first in range(0, len(windows), most)):
            head.score(outputs[some], texts[some], logits[some])
        return torch.from_numpy(logits)

    @contextmanager
    def _reading(self, windows: Sequence[Window]) -> Iterator[_Bound]:
        target, plans = self.target, self._plans
        with pool_lock:
            if self.rows > target.rows or self.capacity > target.capacity:
                raise ValueError("a drafter's cache cannot be larger than its target's")
            if not self._bound or self._bound.memory is not target.memory:
                body = target.bind(plans.body, [self._rows])
                reading = target.bind(plans.context, [self._rows]) if plans.context else body
                head = Head(self.spec, plans, target, self._library, self._order)
                self._bound = _Bound(target.memory, reading, body, head)
            with self._rows.reading(windows) if self._caches else nullcontext(), target.lending():
                for window in windows:
                    self._texts[window.row, window.start : window.end] = window.tokens
                yield self._bound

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
        self._bound = None


def _block(window: Window, mask: int, width: int) -> list[Token]:
    anchor, ids = window.end - 1, [window.tokens[-1], *[mask] * (width - 1)]
    return [(token, window.row, slot, slot, 0, anchor) for slot, token in enumerate(ids, anchor)]
