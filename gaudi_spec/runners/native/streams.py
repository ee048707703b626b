"""Records the layers of a model whose residual is several streams, as Qwen4's is (hyper-connections)."""

from __future__ import annotations

from typing import Any

from gaudi_spec.runners.native.abi import Activation, Combine, Kind
from gaudi_spec.runners.native.architecture import Architecture
from gaudi_spec.runners.native.feed_forward import feed_forward
from gaudi_spec.runners.native.mixers import mix
from gaudi_spec.runners.native.recorder import Buffer, Recorder


def residual_of(model: Architecture) -> Buffer:
    return Buffer("streams" if model.streams > 1 else "residual", model.streams * model.hidden)


def record_streams(plan: Recorder, embedded: Buffer, combine: Combine = Combine.SET) -> Buffer:
    """From the embedding, which goes into every stream, to the output layer's input."""
    model = plan.model
    streams, branch = residual_of(model), Buffer("branch", model.hidden)
    shape: dict[str, Any] = {"heads": model.streams, "inputs": model.hidden}
    plan.emit(Kind.SCATTER, embedded, streams, combine=combine, **shape)
    for index, layer in enumerate(model.layers):
        plan.layer, at = index, plan.prefix(index)
        for part in ("attn", "mlp"):
            module = f"{at}{part}_hyper_connection"
            x, normed = _gather(plan, module, streams)
            shares = Buffer("shares", model.streams)
            plan.linear(
                f"{module}.block_inject_weight", normed, shares, exact=True, activation=Activation.SIGMOID, scale=2
            )
            if part == "attn":
                mix(plan, layer.mixer, index, x, branch)
            else:
                feed_forward(plan, layer.feed_forward, at, x, x, branch)
            plan.emit(Kind.SCATTER, branch, streams, shares, combine=Combine.ADD, **shape)
    plan.layer = len(model.layers)
    return _gather(plan, "hyper_connection_mixer", streams)[0]


def _gather(plan: Recorder, module: str, streams: Buffer) -> tuple[Buffer, Buffer]:
    """A part's input, and the normed streams. Those are divided by their number, as each of their readers wants."""
    model = plan.model
    normed, weights = Buffer("normed streams", streams.width), Buffer("stream weights", streams.width)
    gains = plan.gains(f"{module}.hc_norm", streams.width)
    plan.normalize(streams, normed, model.hidden, gains, heads=model.streams, span=1, scale=1 / model.streams)
    low = plan.linear(
        f"{module}.input_mix_weight_down", normed, Buffer("low", model.stream_rank), activation=Activation.SILU
    )
    plan.linear(f"{module}.input_mix_weight_up", low, weights, activation=Activation.SIGMOID)
    plan.emit(
        Kind.GATHER, normed, x := Buffer("normed", model.hidden), weights, heads=model.streams, inputs=model.hidden
    )
    return x, normed
