"""A plan bound to memory, so that the kernels can replay it on the tokens of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gaudi_spec.runners.base import Path, Window
from gaudi_spec.runners.checkpoints import LIVE
from gaudi_spec.runners.native.abi import (
    GROUP,
    GROUP_BYTES,
    MAX_TOKENS,
    ROUTING_BYTES,
    TOKEN_FIELDS,
    KernelPass,
    Kind,
    Op,
)
from gaudi_spec.runners.native.arena import address, allocate
from gaudi_spec.runners.native.followers import count_followers
from gaudi_spec.runners.native.library import Library
from gaudi_spec.runners.native.ngram_table import NgramTable
from gaudi_spec.runners.native.recorder import Buffer, Operation
from gaudi_spec.runners.native.rope import Rope
from gaudi_spec.runners.native.rows import Rows
from gaudi_spec.runners.native.team import Team
from gaudi_spec.runners.native.tensors import Weight

_UNWANTED = -1
Token = tuple[int, int, int, int, int, int]  # as the kernels have it
_Token = tuple[int, Token]  # with its line of the logits


class Program:
    def __init__(
        self,
        plan: list[Operation],
        weights: Mapping[Weight, int],
        rows: Sequence[Rows],
        threads: int,
        grain: int,
    ) -> None:
        """`weights` has their addresses, and `rows` the memory of the plan's caches."""
        caches = {cache: (memory, cache.ring(own.capacity)) for own in rows for cache, memory in own.memory.items()}
        capacity = max((own.capacity for own in rows), default=0)
        views = [(operation.source, operation.out, operation.other) for operation in plan]
        buffers = {view.buffer for three in views for view in three if view}
        self._vectors = vectors = {
            buffer: allocate(4 * MAX_TOKENS * buffer.lines * buffer.stride) for buffer in buffers
        }
        ropes = {operation.weights for operation in plan if isinstance(operation.weights, Rope)}
        tables = {rope: rope.table(capacity).numpy() for rope in ropes}
        most_groups = MAX_TOKENS * max(buffer.lines * buffer.stride for buffer in buffers) // GROUP
        groups = allocate(2 * most_groups * GROUP_BYTES)  # a product reads one half while its follower writes the other
        routing = allocate(ROUTING_BYTES)
        # The ops point to all this.
        self._memory = [groups, routing, *vectors.values(), *tables.values(), *(data for data, _ in caches.values())]
        self._long_angles = capacity if any(rope.switch for rope in ropes) else 0
        self._tokens = np.zeros((MAX_TOKENS, TOKEN_FIELDS), np.int32)
        self._pass = KernelPass(address(self._tokens), address(groups), address(routing), threads=threads, grain=grain)
        matrices = (operation.weights for operation in plan if operation.kind == Kind.MATMUL)
        self._team = Team(threads, sum(matrix.nbytes for matrix in matrices if isinstance(matrix, Weight)))
        self._ngrams = [
            (one.weights, caches[one.cache][0][LIVE].view(np.float32), one.source.buffer, one.out.buffer)
            for one in plan
            if isinstance(one.weights, NgramTable) and one.cache and one.source and one.out
        ]

        places: dict[Weight | Rope | NgramTable | None, int] = {rope: address(table) for rope, table in tables.items()}
        places.update(weights.items())
        self._ops = (Op * len(plan))()
        half = 0
        for index, (operation, three, followers) in enumerate(zip(plan, views, count_followers(plan), strict=True)):
            half ^= operation.kind == Kind.QUANTIZE
            fields = {"weights": places.get(operation.weights), "bias": places.get(operation.bias)}
            fields |= {"followers": followers, "groups_at": half * most_groups}
            for view, pointer, side in zip(three, ("source", "out", "other"), ("in", "out", "other"), strict=True):
                if view:
                    fields[pointer] = address(vectors[view.buffer]) + 4 * view.offset
                    fields[f"{side}_stride"] = view.buffer.stride
            if cache := operation.cache:
                fields |= {"cache": address(caches[cache][0]), "ring": caches[cache][1]}
            self._ops[index] = Op(kind=operation.kind, **fields, **operation.numbers)

    def run(self, library: Library, windows: Sequence[Window]) -> np.ndarray:
        """The wanted logits, in as few passes as hold the windows' tokens."""
        if len(windows) == 1:
            return self._run_one(library, windows[0])
        tokens, count = self._in_sequence(windows)
        logits, order = np.empty((count, self._ops[-1].outputs), np.float32), list[int]()
        for first in range(0, len(tokens), MAX_TOKENS):
            some = tokens[first : first + MAX_TOKENS]
            wanted = sorted(token for token in some if token[0] != _UNWANTED)
            self._ops[-1].out = address(logits) + len(order) * logits.strides[0]
            rest = [token for token in some if token[0] == _UNWANTED]
            self.replay(library, [fields for _, fields in wanted + rest], len(wanted))
            order += [line for line, _ in wanted]
        return logits if order == sorted(order) else logits[np.argsort(order)]

    def replay(self, library: Library, tokens: Sequence[Token], wanted: int, block: int = 1) -> None:
        """One pass. The wanted tokens come first."""
        self._load(tokens)
        self._pass.count, self._pass.wanted, self._pass.block = len(tokens), wanted, block

        def step(threads: int) -> None:
            self._pass.threads = threads
            library.replay(self._ops, self._pass)

        self._team.run(len(tokens), wanted, step)

    def keep(self, library: Library, paths: Sequence[Path]) -> None:
        for row, start, drafts in paths:
            self._tokens[0] = 0, row, start + len(drafts) - 1, 0, sum(1 << at for at in drafts), start
            library.replay(self._ops, KernelPass(address(self._tokens), count=1, keeping=True))

    def multiply(self, library: Library, count: int, panels: np.ndarray | None) -> None:
        """For a plan that is one product: a pass that computes only these panels of its outputs, or all."""
        self._pass.panels, self._pass.listed = (None, 0) if panels is None else (address(panels), len(panels))
        self._pass.count = self._pass.wanted = count
        library.replay(self._ops, self._pass)

    def vectors(self, buffer: Buffer) -> np.ndarray:
        """[MAX_TOKENS, width]: the memory itself, to fill before a pass or read after it."""
        return self._vectors[buffer].view(np.float32).reshape(MAX_TOKENS, -1)[:, : buffer.width]

    def _load(self, tokens: Sequence[Token]) -> None:
        self._tokens[: len(tokens)] = tokens
        for table, stored, ids, embedded in self._ngrams:
            self.vectors(ids)[:] = self._tokens[:, :1]
            self.vectors(embedded)[: len(tokens)] = table.embed(tokens, stored)

    def _run_one(self, library: Library, window: Window) -> np.ndarray:
        """The usual step, which an assistant takes several times a round, needs no sorting."""
        tokens, wanted = self._tokens_of(window), window.wanted
        head, unwanted = self._ops[-1], len(tokens) - wanted
        head.out = address(logits := np.empty((wanted, head.outputs), np.float32))
        self.replay(library, tokens[unwanted:] + tokens[:unwanted], wanted)
        return logits

    def _in_sequence(self, windows: Sequence[Window]) -> tuple[list[_Token], int]:
        """The tokens, and how many lines the logits have."""
        tokens: list[_Token] = []
        lines = 0
        for window in windows:
            own = [*[_UNWANTED] * (len(window.tokens) - window.wanted), *range(lines, lines := lines + window.wanted)]
            tokens += zip(own, self._tokens_of(window), strict=True)
        return tokens, lines

    def _tokens_of(self, window: Window) -> list[Token]:
        row, kept, shift = window.row, window.kept, self._long_angles * window.long
        places = zip(window.tokens, window.positions(), window.branches(), strict=True)
        return [(token, row, at, at + shift, branch, kept) for token, at, branch in places]
