"""A target that keeps a drafter's feature for every slot, and lends the drafter its weights and caches."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gaudi_spec.models.trained.spec import FINAL
from gaudi_spec.runners.checkpoints import LIVE
from gaudi_spec.runners.native.abi import Format, Kind
from gaudi_spec.runners.native.architecture import Architecture
from gaudi_spec.runners.native.caches import Features
from gaudi_spec.runners.native.library import Library
from gaudi_spec.runners.native.packing import Layout, Packed
from gaudi_spec.runners.native.program import Program
from gaudi_spec.runners.native.recorder import Buffer, Operation, View
from gaudi_spec.runners.native.rows import Rows
from gaudi_spec.runners.native.runner import NativeRunner
from gaudi_spec.runners.native.streams import residual_of
from gaudi_spec.runners.native.tensors import BorrowedWeight, Weight


class Loan(NamedTuple):
    """What a drafter's plans are recorded against."""

    model: Architecture
    embedding: BorrowedWeight
    head: BorrowedWeight
    cache_format: Format
    library: Library
    threads: int


def features_cache(size: int) -> Features:
    return Features("features", size)


def taps_buffer(model: Architecture, taps: Sequence[int]) -> Buffer:
    return Buffer("taps", len(taps) * residual_of(model).width)


class TappedRunner(NativeRunner):
    """Its logits are those of the runner that it was made from, bit for bit, and so are its weights."""

    def __init__(
        self, base: NativeRunner, taps: Sequence[int], keeping: list[Operation], layout: Layout, packed: Packed
    ) -> None:
        """`keeping` goes from `taps_buffer` to the cache of features. Its weights are among the drafter's, `packed`."""
        self._own_layout, self._drafters = Layout(base._plan), (layout, packed)
        plan = _with_taps(base._plan, base._model, taps, keeping) if taps else base._plan
        super().__init__(base._model, plan, base._packed, base._library, base._quantize, base._threads)

    @staticmethod
    def loan(base: NativeRunner) -> Loan:
        embedding, head = (BorrowedWeight(**vars(operation.weights)) for operation in (base._plan[0], base._plan[-1]))
        stores = (operation.numbers["format"] for operation in base._plan if operation.kind == Kind.STORE)
        return Loan(base._model, embedding, head, next(stores, Format.F32), base._library, base._threads)

    @property
    def memory(self) -> Rows:
        """Each `reserve` makes it anew."""
        return self._rows

    def features(self, size: int) -> np.ndarray:
        """[rows, slots, size]: the memory itself."""
        return self._rows.memory[features_cache(size)][LIVE].view(np.float32).reshape(self.rows, -1, size)

    def bind(self, plan: list[Operation], own: Sequence[Rows]) -> Program:
        """A plan of the drafter's, which may use this runner's weights and caches beside its `own`."""
        lent: dict[Weight, int] = {
            BorrowedWeight(**vars(weight)): at for weight, at in self._own_layout.addresses(self._packed).items()
        }
        layout, packed = self._drafters
        return self._bind(plan, layout.addresses(packed) | lent, [self._rows, *own])

    def lending(self) -> AbstractContextManager[None]:
        """Surrounds a step of the drafter."""
        return self._packed.reading()

    def close(self) -> None:
        super().close()
        self._drafters = (Layout([]), self._packed)

    def _addresses(self) -> dict[Weight, int]:
        layout, packed = self._drafters
        return layout.addresses(packed) | self._own_layout.addresses(self._packed)


def _with_taps(
    plan: list[Operation], model: Architecture, taps: Sequence[int], keeping: list[Operation]
) -> list[Operation]:
    head = len(plan) - 1 - (plan[-2].kind == Kind.QUANTIZE)  # where the output layer begins
    added: dict[int, list[Operation]] = {}  # by the operation that they go before
    residual = residual_of(model)
    for place, tap in enumerate(taps):
        before = head if tap == FINAL else next(at for at, operation in enumerate(plan) if operation.layer >= tap)
        source = plan[-1].source if tap == FINAL else View(residual)
        out = View(taps_buffer(model, taps), place * residual.width)
        copy = Operation(Kind.SCALE, source, out, numbers={"heads": 1, "inputs": residual.width})
        added.setdefault(before, []).append(copy)
    # If every token's feature is kept, every token is computed up to the last tap, though its logits are not wanted.
    latest_only = keeping[-1].numbers["wanted_only"]
    everyone, tapped = 0 if latest_only else max(added), []
    added.setdefault(head, []).extend(keeping)
    for at, operation in enumerate(plan):
        tapped += [_for_tokens(one, wanted_only=latest_only) for one in added.get(at, [])]
        tapped.append(_for_tokens(operation, wanted_only=False) if at < everyone else operation)
    return tapped


def _for_tokens(operation: Operation, wanted_only: bool) -> Operation:
    return replace(operation, numbers=operation.numbers | {"wanted_only": wanted_only})
