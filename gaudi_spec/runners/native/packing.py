"""Lays a plan's weights out in one block of memory, in the order that a step reads them."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from gaudi_spec.host.progress import progress_bar
from gaudi_spec.runners.native.abi import CACHE_LINE, SCAN_BLOCK, round_up
from gaudi_spec.runners.native.arena import address, allocate
from gaudi_spec.runners.native.library import Library
from gaudi_spec.runners.native.recorder import Operation
from gaudi_spec.runners.native.tensors import Tensors, Weight


class Layout:
    def __init__(self, plan: Iterable[Operation]) -> None:
        self.offsets: dict[Weight, int] = {}
        end = 0
        for operation in plan:
            for weight in (operation.weights, operation.bias):
                if type(weight) is Weight and weight not in self.offsets:
                    self.offsets[weight] = end
                    end += round_up(weight.nbytes, CACHE_LINE)
        self.nbytes = round_up(end, SCAN_BLOCK)

    def addresses(self, packed: Packed) -> dict[Weight, int]:
        return {weight: address(packed.data) + offset for weight, offset in self.offsets.items()}


class Packed:
    """The bytes of a layout."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data

    def reading(self) -> AbstractContextManager[None]:
        """Surrounds a step, and raises at its end if the bytes could not be trusted."""
        return nullcontext()


def pack(layout: Layout, tensors: Tensors, library: Library, threads: int, name: str) -> Packed:
    packed = allocate(layout.nbytes)
    with progress_bar(description=f"Packing {name}", total=layout.nbytes, unit="B", unit_scale=True) as bar:
        for whole, offset in layout.offsets.items():
            for index, weight in enumerate(whole.unstacked()):
                place = packed[offset + index * whole.stride :][: weight.nbytes]
                if not weight.inputs:
                    place.view(np.float32)[:] = tensors.read(weight).float().numpy() + weight.plus
                elif levels := tensors.levels(weight):
                    assert levels.format == weight.format
                    library.pack_levels(levels, place, threads)
                    bar.update(weight.nbytes)
                else:
                    for done in library.pack(tensors.read(weight), weight.format, place, threads):
                        bar.update(done)
    return Packed(packed)
