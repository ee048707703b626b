"""Records a model's forward pass as a list of operations, before any weight is read."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gaudi_spec.runners.native.abi import Activation, Combine, Kind
from gaudi_spec.runners.native.architecture import Architecture
from gaudi_spec.runners.native.feed_forward import feed_forward
from gaudi_spec.runners.native.mixers import mix
from gaudi_spec.runners.native.recorder import Buffer, Operation, Recorder, View
from gaudi_spec.runners.native.streams import record_streams
from gaudi_spec.runners.native.tensors import Part, Tensors, Weight


def record(model: Architecture, tensors: Tensors, quantize: str) -> list[Operation]:
    plan, names, residual = Recorder(model, tensors, quantize), model.names, Buffer("residual", model.hidden)
    shape = (model.vocab_size, model.embedding_size)
    embedding = tensors.matrix([Part(f"{names.embedding}.weight", shape)], plan.table_format)
    _embed(plan, embedding, residual)
    per_layer = _embed_per_layer(plan, residual) if model.per_layer_size else None
    if model.streams > 1:
        x = record_streams(plan, residual)
    else:
        for index in range(len(model.layers)):
            record_layer(plan, index, residual, per_layer)
        plan.layer = len(model.layers)
        x = plan.norm(names.final_norm, residual)
    if names.project_out:
        x = plan.linear(names.project_out, x, Buffer("embedded", model.embedding_size))
    tied = model.tied and not tensors.differ(f"{names.head}.weight", f"{names.embedding}.weight")
    head = embedding if tied else tensors.matrix([Part(f"{names.head}.weight", shape)], plan.table_format)
    cap = {"activation": Activation.SOFTCAP, "cap": model.logit_cap} if model.logit_cap else {}
    plan.matmul(head, None, x, None, scale=model.logit_scale, out_stride=model.vocab_size, **cap)
    return plan.operations


def _embed(plan: Recorder, table: Weight, residual: Buffer) -> None:
    model, names = plan.model, plan.model.names
    x = Buffer("embedded", model.embedding_size) if names.project_in else residual
    plan.look_up(Kind.EMBED, table, x, scale=model.embedding_scale)
    if names.project_in:
        plan.linear(names.project_in, x, residual)
    if names.positions:
        rows = range(model.position_offset, model.position_offset + model.max_context)
        table = plan.tensors.matrix([Part(f"{names.positions}.weight", (rows.stop, model.hidden), rows)], None)
        plan.look_up(Kind.POSITION, table, residual, combine=Combine.ADD)


def _embed_per_layer(plan: Recorder, embedded: Buffer) -> Buffer:
    """Gemma 4's further input for each layer, side by side."""
    model, size = plan.model, plan.model.per_layer_size
    out = Buffer("per layer", size * len(model.layers))
    plan.linear("per_layer_model_projection", embedded, out, scale=model.hidden**-0.5)
    plan.normalize(
        out, out, size, plan.gains("per_layer_projection_norm", size), heads=len(model.layers), scale=0.5**0.5
    )
    table = plan.tensors.matrix(
        [Part("embed_tokens_per_layer.weight", (model.vocab_size, out.width))], plan.table_format
    )
    plan.look_up(Kind.EMBED, table, out, scale=(size / 2) ** 0.5, combine=Combine.ADD)
    return out


def record_layer(plan: Recorder, index: int, residual: Buffer, per_layer: Buffer | None = None) -> None:
    plan.layer = index
    model, names, layer, at = plan.model, plan.model.names, plan.model.layers[index], plan.prefix(index)

    def norm(name: str | None, out: Buffer | None = None) -> Buffer:
        return plan.norm(name and at + name, residual, out)

    def add(part: Callable[..., object], out_norm: str | None) -> None:
        if out_norm:
            part(branch := Buffer("branch", model.hidden))
            plan.norm(at + out_norm, branch, residual, combine=Combine.ADD, scale=model.residual_scale)
        else:
            part(residual, combine=Combine.ADD, scale=model.residual_scale)

    if not (layer.mixer and layer.feed_forward):
        x = norm(names.mixer_norm)
        add(partial(mix, plan, layer.mixer, index, x), None)
        add(partial(feed_forward, plan, layer.feed_forward, at, x, residual), None)
        return
    x = residual if model.norm_after else norm(names.mixer_norm)
    early = norm(names.mlp_norm, Buffer("normed early", model.hidden)) if model.parallel_residual else None
    add(partial(mix, plan, layer.mixer, index, x), names.mixer_out_norm)
    x = norm(names.mixer_norm, residual) if model.norm_after else early or norm(names.mlp_norm)
    add(partial(feed_forward, plan, layer.feed_forward, at, x, residual), names.mlp_out_norm)
    if model.norm_after:
        norm(names.mlp_norm, residual)

    if per_layer:
        size = model.per_layer_size
        gated = plan.linear(f"{at}per_layer_input_gate", residual, Buffer("gated", size), activation=model.activation)
        plan.emit(Kind.SCALE, View(per_layer, index * size), gated, heads=1, inputs=size, combine=Combine.MULTIPLY)
        add(partial(plan.linear, f"{at}per_layer_projection", gated), "post_per_layer_input_norm")
    if names.layer_scalar:
        scalar = plan.vector(at + names.layer_scalar, 1)
        plan.emit(Kind.SCALE, residual, residual, weights=scalar, heads=1, inputs=model.hidden)
