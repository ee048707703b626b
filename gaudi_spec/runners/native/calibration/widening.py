"""Keeps int8 for the few matrices of an int4 model where a byte buys most."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from gaudi_spec.runners.native.abi import Format
from gaudi_spec.runners.native.architecture import Architecture, Attention, Dense
from gaudi_spec.runners.native.packing import Layout
from gaudi_spec.runners.native.plan import record
from gaudi_spec.runners.native.tensors import Part, Tensors

_SHARE = 0.035  # of the int4 weights


class Widened(Tensors):
    def __init__(self, tensors: Mapping[str, torch.Tensor], model: Architecture) -> None:
        super().__init__(tensors)
        sizes: Counter[str] = Counter()
        for weight in Layout(record(model, Tensors(tensors), "int4")).offsets:
            for part in weight.parts if weight.format == Format.INT4 else ():
                sizes[part.name] += math.prod(part.size)
        self._wide, left = set[str](), _SHARE * sizes.total()
        for name in _most_sensitive(model):
            if 0 < sizes[name] <= left:
                self._wide.add(name)
                left -= sizes[name]

    def format_of(self, part: Part, asked: Format | None) -> Format:
        return super().format_of(part, Format.INT8 if part.name in self._wide else asked)


def _most_sensitive(model: Architecture) -> Iterator[str]:
    """The last feed-forward, whose errors go straight to the logits, and then the values from the first layer on."""
    layers, last = model.names.layers, model.layers[-1].feed_forward
    if isinstance(last, Dense):
        yield from (f"{layers}.{len(model.layers) - 1}.{module}.weight" for module in (last.down, last.up))
    for index, layer in enumerate(model.layers):
        if isinstance(layer.mixer, Attention):
            yield f"{layers}.{index}.{layer.mixer.qkv[-1]}.weight"
