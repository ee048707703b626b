"""Replays a recorded plan over its caches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from gaudi_spec.errors import require
from gaudi_spec.host.memory import require_memory
from gaudi_spec.runners.base import MAX_TREE_SIZE, Path, Runner, Traits, Window
from gaudi_spec.runners.native.abi import MAX_TOKENS, SCAN_BLOCK, Kind
from gaudi_spec.runners.native.architecture import Architecture
from gaudi_spec.runners.native.library import Library, pool_lock
from gaudi_spec.runners.native.packing import Layout, Packed
from gaudi_spec.runners.native.program import Program
from gaudi_spec.runners.native.recorder import Operation
from gaudi_spec.runners.native.rope import Rope
from gaudi_spec.runners.native.row_memory import NativeRowMemory
from gaudi_spec.runners.native.rows import Rows, rows_bytes
from gaudi_spec.runners.native.tensors import Weight


class NativeRunner(Runner):
    """A token's logits depend on the tokens before it and on nothing else, bit for bit."""

    name = "native"
    grain = 1 << 16  # the least work worth handing to a thread, in multiplications

    def __init__(
        self,
        model: Architecture,
        plan: list[Operation],
        packed: Packed,
        library: Library,
        quantize: str,
        threads: int,
    ) -> None:
        self._model, self._plan, self._packed, self._library = model, plan, packed, library
        self._quantize, self._threads = quantize, threads
        self._caches = list(dict.fromkeys(operation.cache for operation in plan if operation.cache))
        self._release()

        narrowest = max(operation.numbers["format"] for operation in plan if operation.kind == Kind.MATMUL)
        precision = narrowest.name.lower().split("_")[0]
        self.description = f"{precision}, {library.instructions}, {threads} thread{'s' * (threads > 1)}"
        self.vocab_size, self.max_context, self.weight_bytes = model.vocab_size, model.max_context, packed.data.nbytes
        ropes = (operation.weights for operation in plan if isinstance(operation.weights, Rope))
        self.traits = Traits(
            MAX_TOKENS,
            ragged=True,
            width_invariant=True,
            tree_size=MAX_TREE_SIZE,
            checkpoints=any(cache.forgets(model.max_context) for cache in self._caches),
            rope_switch=next((rope.switch for rope in ropes if rope.switch), None),
        )

    @property
    def step_bytes(self) -> int:
        return sum(map(bytes_read, self._plan))

    @property
    def step_multiplications(self) -> int:
        """By the weights, for one token."""
        products = (operation.numbers for operation in self._plan if operation.kind == Kind.MATMUL)
        return sum(numbers["inputs"] * numbers["outputs"] * numbers.get("chosen", 1) for numbers in products)

    def multiply_in_registers(self) -> float:
        """A moment of this model's kind of arithmetic with no memory to wait for. Returns the multiplications done."""
        return self._library.multiply_in_registers(self._plan[-1].numbers["format"].quantized, self._threads)

    def cache_bytes(self, rows: int, capacity: int) -> int:
        return rows_bytes(self._caches, rows, capacity)

    def close(self) -> None:
        with pool_lock:
            self._release()
            self._packed = Packed(self._packed.data[:0].copy())

    def reserve(self, rows: int, capacity: int) -> None:
        with pool_lock:
            super().reserve(rows, capacity)

    def step(self, windows: Sequence[Window]) -> torch.Tensor:
        with pool_lock:  # from the checks on, so that no other thread replaces the cache that they were made for
            return super().step(windows)

    def keep(self, paths: Sequence[Path]) -> None:
        with pool_lock:
            super().keep(paths)

    def reusable(self, row: int, length: int) -> int:
        with pool_lock:
            return self._rows.reusable(row, length) if 0 <= row < self.rows else 0

    def copy_prefix(self, source: int, row: int, length: int) -> None:
        with pool_lock:
            super().copy_prefix(source, row, length)

    def row_memory(self) -> NativeRowMemory:
        return NativeRowMemory(self._rows, self._identity)

    def _identity(self) -> object:
        weights = self._packed.data
        with pool_lock, self._packed.reading():
            checksum = self._library.scan(weights, self._threads)
            rest = weights[weights.nbytes // SCAN_BLOCK * SCAN_BLOCK :].tobytes()
        return self._library.name, self._plan, checksum, rest

    def _copy_prefix(self, source: int, row: int, length: int) -> None:
        self._rows.copy_prefix(source, row, length)

    def _keep(self, paths: Sequence[Path]) -> None:
        assert self._program
        self._program.keep(self._library, paths)

    def _release(self) -> None:
        self.rows = self.capacity = 0
        self._rows = Rows([], 0, 0)
        self._program: Program | None = None

    def _allocate(self, rows: int, capacity: int) -> None:
        require(self._packed.data.size, "This model has been closed. Load it again.")
        require(0 < rows < 1 << 30 and 0 < capacity < 1 << 30, f"A cache cannot have {rows} rows of {capacity} slots.")
        self._release()
        size = self.cache_bytes(rows, capacity)
        require_memory(size, f"a cache of {rows} by {capacity} tokens", "lower --batch_size or --max_context")
        self._rows = Rows(self._caches, rows, capacity, self.sparse)
        self._program = self._bind(self._plan, self._addresses(), [self._rows])

    def _addresses(self) -> dict[Weight, int]:
        return Layout(self._plan).addresses(self._packed)

    def _bind(self, plan: list[Operation], weights: Mapping[Weight, int], rows: Sequence[Rows]) -> Program:
        return Program(plan, weights, rows, self._threads, self.grain)

    def _step(self, windows: Sequence[Window]) -> torch.Tensor:
        if self._model.names.positions and (end := max(window.end for window in windows)) > self.max_context:
            raise ValueError(f"slot {end - 1} is past the model's {self.max_context} positions")
        assert self._program  # or there would be no rows
        with self._rows.reading(windows), self._packed.reading():
            return torch.from_numpy(self._program.run(self._library, windows))


def bytes_read(operation: Operation) -> int:
    """For one token: its own experts, nothing to speak of from a table, and a recurrent state once."""
    if operation.kind == Kind.SCORE_TWICE and operation.bias:
        return operation.bias.nbytes
    if operation.kind == Kind.MATMUL and isinstance(weights := operation.weights, Weight):
        return weights.stride * operation.numbers["chosen"] if weights.stacked else weights.nbytes
    return operation.cache.row_bytes(1) if operation.cache and operation.kind in (Kind.DELTA, Kind.MAMBA) else 0
