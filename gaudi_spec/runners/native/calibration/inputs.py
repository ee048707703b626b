"""Replays a plan over some texts a layer at a time, and gathers what its int4 matrices multiply."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

import torch

from gaudi_spec.runners.native.abi import MAX_TOKENS, Format, Kind, Op
from gaudi_spec.runners.native.caches import Cache
from gaudi_spec.runners.native.library import Library
from gaudi_spec.runners.native.program import Program, Token
from gaudi_spec.runners.native.recorder import Buffer, Operation
from gaudi_spec.runners.native.rows import Rows
from gaudi_spec.runners.native.runner import NativeRunner
from gaudi_spec.runners.native.tensors import Weight


@dataclass
class Inputs:
    """Of the products that read a buffer between two writes to it."""

    buffer: Buffer
    matrices: list[Weight] = field(default_factory=list)
    vectors: list[torch.Tensor] = field(default_factory=list)  # [tokens, inputs] for each pass; none for experts
    squares: torch.Tensor | None = None  # for experts: [experts, inputs], summed over each one's own tokens

    def add(self, lines: torch.Tensor, experts: torch.Tensor | None) -> None:
        """`experts` has the one that each line is for."""
        if not self.matrices[0].stacked:
            self.vectors.append(lines.clone())
            return
        if self.squares is None:
            self.squares = torch.zeros(len(self.matrices[0].parts), self.buffer.width)
        assert experts is not None
        self.squares.index_add_(0, experts, lines.square())

    def take_vectors(self) -> torch.Tensor:
        """[tokens, inputs], of which no copy is kept."""
        passes, self.vectors = self.vectors, []
        return torch.cat(passes)


class _Paused(Program):
    """A program that can be stopped between operations."""

    def begin(self, tokens: list[Token]) -> None:
        self._load(tokens)
        self._pass.count = self._pass.wanted = len(tokens)
        self._pass.block, self._done = 1, 0

    def run_to(self, library: Library, end: int) -> None:
        library.replay((Op * (end - self._done))(*self._ops[self._done : end]), self._pass)
        self._done = end

    def lines(self, buffer: Buffer) -> torch.Tensor:
        """The memory itself, for the tokens of this pass."""
        memory = torch.from_numpy(self._vectors[buffer]).view(torch.float32).view(-1, buffer.stride)
        return memory[: self._pass.count * buffer.lines, : buffer.width]


def gather_inputs(
    plan: list[Operation], weights: Mapping[Weight, int], texts: list[list[int]], library: Library, threads: int
) -> Iterator[list[Inputs]]:
    """A layer's weights are not read again once its inputs have been yielded."""
    length, passes = len(texts[0]), []
    for row, text in enumerate(texts):
        for start in range(0, length, MAX_TOKENS):
            end = min(start + MAX_TOKENS, length)
            passes.append([(text[slot], row, slot, slot, 0, end) for slot in range(start, end)])
    # Only what the embedding writes goes from layer to layer: the residual, and Gemma 4's input for each layer.
    lasting = {operation.out.buffer for operation in plan if operation.layer < 0 and operation.out}
    carried: dict[Buffer, list[torch.Tensor]] = {}
    last_reader = {operation.cache: operation.layer for operation in plan}
    caches: dict[Cache, Rows] = {}

    for layer, run in groupby(plan[:-1], lambda operation: operation.layer):  # all but the output layer
        operations = list(run)
        caches = {cache: rows for cache, rows in caches.items() if last_reader[cache] >= layer}
        for cache in {operation.cache for operation in operations if operation.cache} - caches.keys():
            caches[cache] = Rows([cache], len(texts), length)
        program = _Paused(operations, weights, list(caches.values()), threads, NativeRunner.grain)
        views = (view for operation in operations for view in (operation.source, operation.out, operation.other))
        used = lasting & {view.buffer for view in views if view}
        taps, results = _taps(operations), {buffer: list[torch.Tensor]() for buffer in used}
        for index, tokens in enumerate(passes):
            program.begin(tokens)
            for buffer in used & carried.keys():
                program.lines(buffer).copy_(carried[buffer][index])
            _run_and_gather(program, library, operations, taps)
            for buffer in used:
                results[buffer].append(program.lines(buffer).clone())
        carried |= results
        yield list(taps.values())


def _taps(operations: list[Operation]) -> dict[int, Inputs]:
    """By the first operation that reads them."""
    taps: dict[int, Inputs] = {}
    current: dict[Buffer, Inputs] = {}
    for at, operation in enumerate(operations):
        matrix = operation.weights
        if operation.kind == Kind.MATMUL and isinstance(matrix, Weight) and matrix.format == Format.INT4:
            assert operation.source
            if (buffer := operation.source.buffer) not in current:
                current[buffer] = taps[at] = Inputs(buffer)
            current[buffer].matrices.append(matrix)
        if operation.out:
            current.pop(operation.out.buffer, None)
    return taps


def _run_and_gather(program: _Paused, library: Library, operations: list[Operation], taps: dict[int, Inputs]) -> None:
    experts = None
    for at, operation in enumerate(operations):
        if at in taps:
            program.run_to(library, at)
            taps[at].add(program.lines(taps[at].buffer), experts)
        elif operation.kind == Kind.ROUTE and operation.other:
            program.run_to(library, at)
            ranked = program.lines(operation.other.buffer).argsort(dim=1, descending=True, stable=True)
            experts = ranked[:, : operation.numbers["chosen"]].flatten().sort().values  # as ROUTE sorts the lines
    program.run_to(library, len(operations))
