"""Lays a plan's weights out in one block of memory, in the order that a step reads them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from gaudi_spec.memory import require_memory
from gaudi_spec.progress import progress_bar
from gaudi_spec.runners.native.abi import PANEL, SCAN_BLOCK, round_up
from gaudi_spec.runners.native.arena import allocate
from gaudi_spec.runners.native.library import Library
from gaudi_spec.runners.native.plan import Operation
from gaudi_spec.runners.native.tensors import FORMATS, Tensors, Weight

_SLICE = 1 << 24  # weights packed in one call: short enough for Ctrl-C and the progress bar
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
    quantized = any(weight.format.quantized for weight in layout.offsets)
    remedy = "use a smaller model" if quantized else "use --quantize int8 or a smaller model"
    require_memory(layout.nbytes, f"the weights of {name}", remedy)
    packed = allocate(layout.nbytes)
    with progress_bar(description=f"Packing {name}", total=layout.nbytes, unit="B", unit_scale=True) as bar:
        for weight, offset in layout.offsets.items():
            tensor = tensors.read(weight)
            if not weight.inputs:
                packed[offset : offset + weight.nbytes].view(np.float32)[:] = tensor.float().numpy() + weight.plus
                continue
            for rows in tensor.split(round_up(_SLICE // weight.inputs + 1, PANEL)):
                size = weight.format.matrix_bytes(*rows.shape)
                usable = weight.format.quantized or FORMATS[rows.dtype] == weight.format
                library.pack(rows if usable else rows.to(torch.float32), weight.format, packed[offset:][:size], threads)
                offset += size
                bar.update(size)
    return packed
