"""The operations of a plan, and the steps of which every part of a layer is made."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from gaudi_spec.runners.native.abi import GROUP, PANEL, Format, Kind, round_up
from gaudi_spec.runners.native.architecture import Architecture
from gaudi_spec.runners.native.caches import Cache
from gaudi_spec.runners.native.ngram_table import NgramTable
from gaudi_spec.runners.native.rope import Rope
from gaudi_spec.runners.native.tensors import Part, Tensors, Weight


@dataclass(frozen=True)
class Buffer:
    """Vectors of floats for each token of a pass."""

    name: str
    width: int
    lines: int = 1  # for each token; one for each of its experts

    @property
    def stride(self) -> int:
        """Whole groups, which are padded with zeros, and a little more so that tokens fall in different cache sets."""
        return round_up(self.width, GROUP) + PANEL


class View(NamedTuple):
    """A buffer from one of its channels on."""

    buffer: Buffer
    offset: int = 0


@dataclass(frozen=True)
class Operation:
    """An `Op` whose pointers are still names."""

    kind: Kind
    source: View | None = None
    out: View | None = None  # None for the last operation, which writes the step's logits
    other: View | None = None
    weights: Weight | Rope | NgramTable | None = None
    bias: Weight | None = None
    cache: Cache | None = None
    numbers: dict[str, Any] = field(default_factory=dict)
    layer: int = -1  # that it belongs to: -1 before the first, and their number after the last


class Recorder:
    """Keywords that a method does not name are fields of the `Op`, such as `combine` and `scale`."""

    def __init__(self, model: Architecture, tensors: Tensors, quantize: str) -> None:
        self.model, self.tensors = model, tensors
        self.format = {"none": None, "int8": Format.INT8, "int4": Format.INT4}[quantize]
        self.table_format = self.format and Format.INT8  # embeddings and the output layer suffer most from four bits
        # f16's rounding is lost beside that of quantized weights.
        self.cache_format = Format.F16 if self.format or tensors.quantized else Format.F32
        self.operations: list[Operation] = []
        self.layer = -1
        writers = (at for at, layer in enumerate(model.layers) if layer.mixer and layer.kv_layer is None)
        self._last_writer = max(writers, default=-1)
        self._wanted_only = False
        self._quantized: tuple[Buffer, Format] | None = None  # what the pass's groups hold

    def prefix(self, layer: int) -> str:
        return f"{self.model.names.layers}.{layer}."

    def cache_written(self, layer: int) -> None:
        """What follows the last write to a cache serves only the logits."""
        if layer == self._last_writer:
            self._wanted_only, self._quantized = True, None  # the groups' order depends on the number of tokens

    def vector(self, name: str, size: int, plus: float = 0.0) -> Weight:
        return self.tensors.vector([Part(name, (size,))], plus)

    def norm(self, module: str | None, x: Buffer, out: Buffer | None = None, **numbers: Any) -> Buffer:
        """One of the model's norms, over a whole buffer. With no module, `x` stays as it is."""
        if module is None:
            return x
        out = out or Buffer("normed", x.width)
        bias = self.vector(f"{module}.bias", x.width) if self.model.layer_norm else None
        self.normalize(x, out, x.width, self.gains(module, x.width), bias=bias, centered=bool(bias), **numbers)
        return out

    def gains(self, module: str, size: int) -> Weight:
        return self.vector(f"{module}.weight", size, self.model.gain_offset)

    def normalize(self, x: Buffer | View, out: Buffer | View, size: int, gains: Weight | None, **numbers: Any) -> None:
        numbers = {"heads": 1, "epsilon": self.model.epsilon} | numbers
        self.emit(Kind.NORM, x, out, weights=gains, inputs=size, **numbers)

    def copy(self, x: Buffer, out: Buffer | View) -> None:
        self.emit(Kind.SCALE, x, out, heads=1, inputs=x.width)

    def look_up(self, kind: Kind, table: Weight, out: Buffer, **numbers: Any) -> None:
        numbers |= {"inputs": out.width, "outputs": table.outputs, "format": table.format}
        self.emit(kind, None, out, weights=table, **numbers)

    def linear(self, module: str, x: Buffer, out: Buffer, **keywords: Any) -> Buffer:
        self.project([Part(module, (out.width, x.width))], x, out, **keywords)
        return out

    def project(
        self, modules: list[Part], x: Buffer, out: Buffer, *, bias: bool = False, exact: bool = False, **numbers: Any
    ) -> None:
        """The rows of several linear modules, whose shapes are given outputs first: one product for each format.

        `exact` is for routers and gates, which are small and sensitive: they are never quantized.
        """
        order, asked, offset = -1 if self.model.transposed else 1, None if exact else self.format, 0
        weights = [Part(f"{p.name}.weight", p.shape[::order], p.rows, self.model.transposed) for p in modules]
        biases = [Part(f"{p.name}.bias", p.shape[:1], p.rows) for p in modules]
        for _, run in groupby(zip(weights, biases, strict=True), lambda pair: self.tensors.kind_of(pair[0], asked)):
            own_weights, own_biases = zip(*run, strict=True)
            matrix = self.tensors.matrix(own_weights, asked)
            self.matmul(matrix, self.tensors.vector(own_biases) if bias else None, x, View(out, offset), **numbers)
            offset += matrix.outputs

    def matmul(self, matrix: Weight, bias: Weight | None, x: Buffer, out: Buffer | View | None, **numbers: Any) -> None:
        shared: dict[str, Any] = {"inputs": x.width, "format": matrix.format}
        if matrix.stacked:
            shared |= {"experts": len(matrix.parts), "chosen": x.lines, "expert_bytes": matrix.stride}
        if matrix.format.quantized and self._quantized != (x, matrix.format):
            self.emit(Kind.QUANTIZE, x, **shared)
            self._quantized = (x, matrix.format)
        self.emit(Kind.MATMUL, x, out, weights=matrix, bias=bias, outputs=matrix.outputs, **shared, **numbers)

    def emit(
        self,
        kind: Kind,
        source: Buffer | View | None = None,
        out: Buffer | View | None = None,
        other: Buffer | View | None = None,
        **numbers: Any,
    ) -> None:
        source, out, other = (View(x) if isinstance(x, Buffer) else x for x in (source, out, other))
        named = {name: numbers.pop(name) for name in ("weights", "bias", "cache") if name in numbers}
        numbers = {"scale": 1.0, "wanted_only": self._wanted_only} | numbers
        self.operations.append(Operation(kind, source, out, other, **named, numbers=numbers, layer=self.layer))
        if self._quantized and out and self._quantized[0] == out.buffer:
            self._quantized = None
