"""Lays a plan's weights out in one block of memory, in the order that a step reads them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gaudi_spec.host.progress import progress_bar
from gaudi_spec.runners.native.abi import SCAN_BLOCK, round_up
from gaudi_spec.runners.native.arena import allocate
from gaudi_spec.runners.native.library import Library
from gaudi_spec.runners.native.plan import Operation
from gaudi_spec.runners.native.tensors import Tensors, Weight

_CACHE_LINE = 64


class Layout:
    def __init__(self, plan: Iterable[Operation]) -> None:
        self.offsets: dict[Weight, int] = {}
        end = 0
        for operation in plan:
            for weight in (operation.weights, operation.bias):
                if isinstance(weight, Weight) and weight not in self.offsets:
                    self.offsets[weight] = end
                    end += round_up(weight.nbytes, _CACHE_LINE)
        self.nbytes = round_up(end, SCAN_BLOCK)


def pack(layout: Layout, tensors: Tensors, library: Library, threads: int, name: str) -> np.ndarray:
    packed = allocate(layout.nbytes)
    with progress_bar(description=f"Packing {name}", total=layout.nbytes, unit="B", unit_scale=True) as bar:
        for weight, offset in layout.offsets.items():
            tensor, place = tensors.read(weight), packed[offset : offset + weight.nbytes]
            if not weight.inputs:
                place.view(np.float32)[:] = tensor.float().numpy() + weight.plus
                continue
            for done in library.pack(tensor, weight.format, place, threads):
                bar.update(done)
    return packed
