"""Replays a recorded plan over a KV cache."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from gaudi_spec.errors import require
from gaudi_spec.host.memory import require_memory
from gaudi_spec.runners.base import Runner, Traits, Window
from gaudi_spec.runners.native.abi import GROUP, GROUP_BYTES, MAX_TOKENS, PAGE, TOKEN_FIELDS, Op, Pass, round_up
from gaudi_spec.runners.native.architecture import Architecture
from gaudi_spec.runners.native.arena import address, allocate
from gaudi_spec.runners.native.library import Library, pool_lock
from gaudi_spec.runners.native.packing import Layout
from gaudi_spec.runners.native.plan import Operation, cache_format
from gaudi_spec.runners.native.rope import Rope
from gaudi_spec.runners.native.tensors import Weight


class NativeRunner(Runner):
    """A token's logits depend on the tokens before it and on nothing else, bit for bit."""

    name = "native"
    grain = 1 << 16  # the least work worth handing to a thread, in multiplications

    def __init__(
        self,
        model: Architecture,
        plan: list[Operation],
        packed: np.ndarray,
        library: Library,
        quantize: str,
        threads: int,
    ) -> None:
        self._model, self._plan, self._packed, self._library = model, plan, packed, library
        self._threads = threads
        self._ropes = {layer.rope for layer in model.layers if layer.rope}
        self._page_bytes = 2 * cache_format(quantize).matrix_bytes(model.head_size, PAGE)  # keys, then values
        self._memory: list[np.ndarray] = []  # all that the ops point to

        precision = plan[-1].numbers["format"].name.lower() if quantize == "none" else quantize
        self.description = f"{precision}, {library.instructions}, {threads} thread{'s' * (threads > 1)}"
        self.vocab_size, self.max_context, self.weight_bytes = model.vocab_size, model.max_context, packed.nbytes
        switch = next((rope.switch for rope in self._ropes if rope.switch), None)
        self.traits = Traits(MAX_TOKENS, ragged=True, width_invariant=True, runner_ups=True, rope_switch=switch)

    def cache_bytes(self, rows: int, capacity: int) -> int:
        pages = rows * self._model.kv_heads * round_up(capacity, PAGE) // PAGE
        return len(self._model.layers) * pages * self._page_bytes

    def close(self) -> None:
        with pool_lock:
            self.rows = self.capacity = 0
            self._memory, self._packed = [], self._packed[:0].copy()

    def reserve(self, rows: int, capacity: int) -> None:
        with pool_lock:
            super().reserve(rows, capacity)

    def step(self, windows: Sequence[Window], feed: torch.Tensor | None = None) -> torch.Tensor:
        with pool_lock:  # from the checks on, so that no other thread replaces the cache that they were made for
            return super().step(windows, feed)

    def copy_prefix(self, source: int, row: int, length: int) -> None:
        with pool_lock:
            super().copy_prefix(source, row, length)

    def _copy_prefix(self, source: int, row: int, length: int) -> None:
        if source != row:
            layers = self._memory[0].reshape(len(self._model.layers), self.rows, self._model.kv_heads, -1)
            used = round_up(length, PAGE) // PAGE * self._page_bytes
            for layer in layers:  # one by one, or numpy would copy through a temporary
                layer[row, :, :used] = layer[source, :, :used]

    def _allocate(self, rows: int, capacity: int) -> None:
        require(self._packed.size, "This model has been closed. Load it again.")
        require(0 < rows < 1 << 30 and 0 < capacity < 1 << 30, f"A cache cannot have {rows} rows of {capacity} slots.")
        self._memory = []
        size = self.cache_bytes(rows, capacity)
        require_memory(size, f"a cache of {rows} by {capacity} tokens", "lower --batch_size or --max_context")
        cache = allocate(size)
        buffers = {buffer for operation in self._plan for buffer in (operation.source, operation.out) if buffer}
        vectors = {buffer: allocate(4 * MAX_TOKENS * buffer.stride) for buffer in buffers}
        tables = {rope: rope.table(capacity).numpy() for rope in self._ropes}
        groups = allocate(MAX_TOKENS * max(buffer.stride for buffer in buffers) // GROUP * GROUP_BYTES)
        self._tokens = np.zeros((MAX_TOKENS, TOKEN_FIELDS), np.int32)
        self._memory = [cache, groups, *vectors.values(), *tables.values()]

        places: dict[Weight | Rope | None, int] = {rope: address(table) for rope, table in tables.items()}
        places |= {weight: address(self._packed) + offset for weight, offset in Layout(self._plan).offsets.items()}
        self._ops = (Op * len(self._plan))()
        for index, operation in enumerate(self._plan):
            op = Op(kind=operation.kind, weights=places.get(operation.weights), bias=places.get(operation.bias))
            if source := operation.source:
                op.source, op.in_stride = address(vectors[source]) + 4 * operation.offset, source.stride
            if out := operation.out:
                op.out, op.out_stride = address(vectors[out]) + 4 * operation.offset, out.stride
            if operation.cache is not None:
                op.cache = address(cache) + operation.cache * size // len(self._model.layers)
            for field, number in operation.numbers.items():
                setattr(op, field, number)
            self._ops[index] = op
        pages = round_up(capacity, PAGE) // PAGE
        self._pass = Pass(address(self._tokens), address(groups), pages=pages, threads=self._threads, grain=self.grain)

    def _step(self, windows: Sequence[Window], feed: torch.Tensor | None) -> torch.Tensor:
        tokens = []  # (is its logit wanted, the C struct's fields)
        for row, start, ids, wanted, long, runner_ups, *_ in windows:
            end, shift = start + len(ids), self.capacity if long and self.traits.rope_switch else 0
            if end > self.max_context and self._model.names.positions:
                raise ValueError(f"slot {end - 1} is past the model's {self.max_context} positions")
            tokens += [(at >= end - wanted, (token, row, at, at + shift, 0)) for at, token in enumerate(ids, start)]
            tokens += [(True, (token, row, at, at + shift, 1)) for at, token in runner_ups]

        logits = np.empty(
            (sum(window.wanted + len(window.runner_ups) for window in windows), self.vocab_size), np.float32
        )
        out = address(logits)
        for first in range(0, len(tokens), MAX_TOKENS):
            some = tokens[first : first + MAX_TOKENS]
            leading = [token for is_wanted, token in some if is_wanted]
            self._tokens[: len(some)] = leading + [token for is_wanted, token in some if not is_wanted]
            self._pass.count, self._pass.wanted, self._ops[-1].out = len(some), len(leading), out
            self._library.replay(self._ops, self._pass)
            out += 4 * len(leading) * self.vocab_size
        return torch.from_numpy(logits)
