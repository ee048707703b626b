"""A plan bound to memory, so that the kernels can replay it on the tokens of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gaudi_spec.runners.base import Window
from gaudi_spec.runners.native.abi import GROUP, GROUP_BYTES, MAX_TOKENS, ROUTING_BYTES, TOKEN_FIELDS, Op, Pass
from gaudi_spec.runners.native.arena import address, allocate
from gaudi_spec.runners.native.caches import Cache
from gaudi_spec.runners.native.library import Library
from gaudi_spec.runners.native.packing import Layout
from gaudi_spec.runners.native.recorder import Operation
from gaudi_spec.runners.native.rope import Rope
from gaudi_spec.runners.native.tensors import Weight

_UNWANTED = -1
_Token = tuple[int, tuple[int, int, int, int, int, int]]  # its line of the logits, and the kernels' `Token`


class Program:
    def __init__(
        self,
        plan: list[Operation],
        packed: np.ndarray,
        caches: Mapping[Cache, np.ndarray],
        capacity: int,
        threads: int,
        grain: int,
    ) -> None:
        views = [(operation.source, operation.out, operation.other) for operation in plan]
        buffers = {view.buffer for three in views for view in three if view}
        vectors = {buffer: allocate(4 * MAX_TOKENS * buffer.lines * buffer.stride) for buffer in buffers}
        ropes = {operation.weights for operation in plan if isinstance(operation.weights, Rope)}
        tables = {rope: rope.table(capacity).numpy() for rope in ropes}
        groups = allocate(MAX_TOKENS * max(buffer.lines * buffer.stride for buffer in buffers) // GROUP * GROUP_BYTES)
        routing = allocate(ROUTING_BYTES)
        self._memory = [groups, routing, *vectors.values(), *tables.values(), *caches.values()]  # the ops point to it
        self._long_angles = capacity if any(rope.switch for rope in ropes) else 0
        self._tokens = np.zeros((MAX_TOKENS, TOKEN_FIELDS), np.int32)
        self._pass = Pass(address(self._tokens), address(groups), address(routing), threads=threads, grain=grain)

        places: dict[Weight | Rope | None, int] = {rope: address(table) for rope, table in tables.items()}
        places |= {weight: address(packed) + offset for weight, offset in Layout(plan).offsets.items()}
        self._ops = (Op * len(plan))()
        for index, (operation, three) in enumerate(zip(plan, views, strict=True)):
            fields = {"weights": places.get(operation.weights), "bias": places.get(operation.bias)}
            for view, pointer, side in zip(three, ("source", "out", "other"), ("in", "out", "other"), strict=True):
                if view:
                    fields[pointer] = address(vectors[view.buffer]) + 4 * view.offset
                    fields[f"{side}_stride"] = view.buffer.stride
            if cache := operation.cache:
                fields |= {"cache": address(caches[cache]), "ring": cache.ring(capacity)}
            self._ops[index] = Op(kind=operation.kind, **fields, **operation.numbers)

    def run(self, library: Library, windows: Sequence[Window]) -> np.ndarray:
        """The wanted logits, in as few passes as hold the windows' tokens."""
        tokens, count = self._in_sequence(windows)
        logits, order = np.empty((count, self._ops[-1].outputs), np.float32), list[int]()
        for first in range(0, len(tokens), MAX_TOKENS):
            some = tokens[first : first + MAX_TOKENS]
            wanted = sorted(token for token in some if token[0] != _UNWANTED)
            self._tokens[: len(some)] = [fields for _, fields in wanted + [t for t in some if t[0] == _UNWANTED]]
            self._pass.count, self._pass.wanted = len(some), len(wanted)
            self._ops[-1].out = address(logits) + len(order) * logits.strides[0]
            library.replay(self._ops, self._pass)
            order += [line for line, _ in wanted]
        return logits if order == sorted(order) else logits[np.argsort(order)]

    def _in_sequence(self, windows: Sequence[Window]) -> tuple[list[_Token], int]:
        """The tokens, and how many lines the logits have.

        A runner-up goes before the token whose slot it borrows: a later pass might find the state past that slot.
        """
        tokens, lines = [], 0
        for window in windows:
            row, kept, shift = window.row, window.kept, self._long_angles * window.long
            first = window.end - window.wanted
            own = [
                (lines + at - first if at >= first else _UNWANTED, (token, row, at, at + shift, 0, kept))
                for at, token in enumerate(window.tokens, window.start)
            ]
            lines += window.wanted
            if window.runner_ups:
                seconds = enumerate(window.runner_ups, lines)
                aside = [(line, (token, row, at, at + shift, 1, kept)) for line, (at, token) in seconds]
                own, lines = sorted(aside + own, key=lambda token: token[1][2]), lines + len(aside)
            tokens += own
        return tokens, lines
