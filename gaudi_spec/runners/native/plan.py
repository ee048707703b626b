"""Records a model's forward pass as a list of operations, before any weight is read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gaudi_spec.runners.native.abi import GROUP, PANEL, Activation, Combine, Format, Kind, round_up
from gaudi_spec.runners.native.architecture import Architecture, Layer
from gaudi_spec.runners.native.rope import Rope
from gaudi_spec.runners.native.tensors import Part, Tensors, Weight


@dataclass(frozen=True)
class Buffer:
    """A vector of floats for each token of a pass."""

    name: str
    width: int

    @property
    def stride(self) -> int:
        """Whole groups, which are padded with zeros, and a little more so that tokens fall in different cache sets."""
        return round_up(self.width, GROUP) + PANEL


@dataclass(frozen=True)
class Operation:
    """An `Op` whose pointers are still names."""

    kind: Kind
    source: Buffer | None = None
    out: Buffer | None = None  # None for the last operation, which writes the step's logits
    offset: int = 0  # the first channel of both buffers that it uses
    weights: Weight | Rope | None = None
    bias: Weight | None = None
    cache: int | None = None  # which layer's
    numbers: dict[str, Any] = field(default_factory=dict)


def cache_format(quantize: str) -> Format:
    """Beside quantized weights, the rounding of f16 keys and values is lost in the noise."""
    return Format.F32 if quantize == "none" else Format.F16


def record(model: Architecture, tensors: Tensors, quantize: str) -> list[Operation]:
    return _Recorder(model, tensors, quantize).forward()


class _Recorder:
    def __init__(self, model: Architecture, tensors: Tensors, quantize: str) -> None:
        self.model, self.names, self.tensors = model, model.names, tensors
        self.cache_format = cache_format(quantize)
        self.format = {"none": None, "int8": Format.INT8, "int4": Format.INT4}[quantize]
        self.table_format = self.format and Format.INT8  # embeddings and the output layer suffer most from four bits
        self.operations: list[Operation] = []
        self.wanted_only = False
        self.quantized: tuple[Buffer, Format] | None = None  # what the pass's groups hold
        self.residual = Buffer("residual", model.hidden)

    def forward(self) -> list[Operation]:
        model, names = self.model, self.names
        shape = (model.vocab_size, model.embedding_size)
        embedding = self.tensors.matrix([Part(f"{names.embedding}.weight", shape)], self.table_format)
        self.embed(embedding)
        for index, layer in enumerate(model.layers):
            self.layer(index, layer)

        x = self.norm(names.final_norm, self.residual) if names.final_norm else self.residual
        if names.project_out:
            x = self.linear(names.project_out, x, Buffer("embedded", model.embedding_size), bias=False)
        tied = model.tied and not self.tensors.differ(f"{names.head}.weight", f"{names.embedding}.weight")
        head = embedding if tied else self.tensors.matrix([Part(f"{names.head}.weight", shape)], self.table_format)
        activation = Activation.SOFTCAP if model.logit_cap else Activation.IDENTITY
        self.matmul(head, None, x, None, activation=activation, cap=model.logit_cap, out_stride=model.vocab_size)
        return self.operations

    def embed(self, table: Weight) -> None:
        model, names = self.model, self.names
        x = Buffer("embedded", model.embedding_size) if names.project_in else self.residual
        self.look_up(Kind.EMBED, table, x, scale=model.embedding_scale)
        if names.project_in:
            self.linear(names.project_in, x, self.residual, bias=False)
        if names.positions:
            rows = range(model.position_offset, model.position_offset + model.max_context)
            table = self.tensors.matrix([Part(f"{names.positions}.weight", (rows.stop, model.hidden), rows)], None)
            self.look_up(Kind.POSITION, table, self.residual, scale=1.0, combine=Combine.ADD)

    def look_up(self, kind: Kind, table: Weight, out: Buffer, **numbers: Any) -> None:
        self.emit(
            kind, None, out, weights=table, inputs=out.width, outputs=table.outputs, format=table.format, **numbers
        )

    def layer(self, index: int, layer: Layer) -> None:
        model, names, x = self.model, self.names, self.residual
        at = f"{names.layers}.{index}."
        mixed = self.attention(at, index, layer, x if model.norm_after else self.norm(at + names.attention_norm, x))
        if model.parallel_residual:
            mlp_input = self.norm(at + names.mlp_norm, x)
        self.add_to_residual(at, names.attention_out, names.attention_out_norm, mixed, model.attention_out_bias)
        if model.norm_after:
            mlp_input = self.norm(at + names.attention_norm, x, x)
        elif not model.parallel_residual:
            mlp_input = self.norm(at + names.mlp_norm, x)
        self.add_to_residual(at, names.down, names.mlp_out_norm, self.expand(at, mlp_input), model.mlp_bias)
        if model.norm_after:
            self.norm(at + names.mlp_norm, x, x)

    def attention(self, at: str, index: int, layer: Layer, x: Buffer) -> Buffer:
        model, size = self.model, self.model.head_size
        qkv = Buffer("qkv", model.qkv_size)
        self.project(self.qkv_parts(at), x, qkv, model.qkv_bias)
        counts, offsets = (model.heads, model.kv_heads), (0, model.heads * size)
        for name, heads, offset in zip(self.names.qk_norms, counts, offsets, strict=False):
            self.norm(at + name, qkv, qkv, offset=offset, heads=heads, inputs=size)
        if layer.rope:
            self.emit(Kind.ROPE, out=qkv, weights=layer.rope, heads=sum(counts), inputs=size, outputs=layer.rope.size)

        shape: dict[str, Any] = {
            "heads": model.heads,
            "kv_heads": model.kv_heads,
            "inputs": size,
            "format": self.cache_format,
        }
        self.emit(Kind.STORE, source=qkv, cache=index, **shape)
        self.wanted_only = index == len(model.layers) - 1  # the cache is complete: the rest serves only the logits
        mixed = Buffer("mixed", model.heads * size)
        window = layer.window if layer.window < model.max_context else 0
        self.emit(
            Kind.ATTEND, qkv, mixed, cache=index, window=window, scale=layer.scale, cap=model.attention_cap, **shape
        )
        return mixed

    def qkv_parts(self, at: str) -> list[Part]:
        model, names, size = self.model, self.names.qkv, self.model.head_size
        if len(names) == 3:
            heads = (model.heads, model.kv_heads, model.kv_heads)
            return [Part(at + name, (count * size, model.hidden)) for name, count in zip(names, heads, strict=True)]
        shape = (model.qkv_size, model.hidden)
        if not model.qkv_by_head:
            return [Part(at + names[0], shape)]
        starts = [(3 * head + which) * size for which in range(3) for head in range(model.heads)]
        return [Part(at + names[0], shape, range(start, start + size)) for start in starts]

    def expand(self, at: str, x: Buffer) -> Buffer:
        model, names, width = self.model, self.names, self.model.intermediate
        out = Buffer("expanded", width)
        if names.gate == names.up:
            parts = [Part(at + names.up, (2 * width, x.width), range(start, start + width)) for start in (0, width)]
        else:
            parts = [Part(at + name, (width, x.width)) for name in (names.gate, names.up) if name]
        self.project(parts[:1], x, out, model.mlp_bias, activation=model.activation)
        if names.gate:
            self.project(parts[1:], x, out, model.mlp_bias, combine=Combine.MULTIPLY)
        return out

    def add_to_residual(self, at: str, name: str, norm: str | None, x: Buffer, bias: bool) -> None:
        if norm:
            branch = self.linear(at + name, x, Buffer("branch", self.model.hidden), bias=bias)
            self.norm(at + norm, branch, self.residual, combine=Combine.ADD)
        else:
            self.linear(at + name, x, self.residual, bias=bias, combine=Combine.ADD)

    def norm(self, name: str, x: Buffer, out: Buffer | None = None, **own: Any) -> Buffer:
        model, out = self.model, out or Buffer("normed", x.width)
        numbers = {"heads": 1, "inputs": x.width, "epsilon": model.epsilon, "centered": model.layer_norm} | own
        shape = (int(numbers["inputs"]),)
        gains = self.tensors.vector([Part(f"{name}.weight", shape)], plus=model.gain_offset)
        bias = self.tensors.vector([Part(f"{name}.bias", shape)]) if model.layer_norm else None
        self.emit(Kind.NORM, x, out, weights=gains, bias=bias, **numbers)
        return out

    def linear(self, module: str, x: Buffer, out: Buffer, *, bias: bool, **numbers: Any) -> Buffer:
        self.project([Part(module, (out.width, x.width))], x, out, bias, **numbers)
        return out

    def project(self, modules: list[Part], x: Buffer, out: Buffer, bias: bool, **numbers: Any) -> None:
        """One product with the rows of several linear modules."""
        weights = [Part(f"{part.name}.weight", part.shape, part.rows, self.model.transposed) for part in modules]
        biases = self.tensors.vector([Part(f"{p.name}.bias", p.shape[:1], p.rows) for p in modules]) if bias else None
        self.matmul(self.tensors.matrix(weights, self.format), biases, x, out, **numbers)

    def matmul(self, matrix: Weight, bias: Weight | None, x: Buffer, out: Buffer | None, **numbers: Any) -> None:
        numbers |= {"inputs": x.width, "format": matrix.format}
        if matrix.format.quantized and self.quantized != (x, matrix.format):
            self.emit(Kind.QUANTIZE, x, inputs=x.width, format=matrix.format)
            self.quantized = (x, matrix.format)
        self.emit(Kind.MATMUL, x, out, weights=matrix, bias=bias, outputs=matrix.outputs, **numbers)

    def emit(self, kind: Kind, source: Buffer | None = None, out: Buffer | None = None, **numbers: Any) -> None:
        named = {name: numbers.pop(name) for name in ("offset", "weights", "bias", "cache") if name in numbers}
        self.operations.append(
            Operation(kind, source, out, **named, numbers=numbers | {"wanted_only": self.wanted_only})
        )
        if self.quantized and self.quantized[0] == out:
            self.quantized = None
