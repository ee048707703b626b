"""Records the layers of a model whose residual is several streams, as Qwen4's is (hyper-connections)."""

from __future__ import annotations

from typing import Any

from gaudi_spec.runners.native.abi import Activation, Combine, Kind
from gaudi_spec.runners.native.architecture import Architecture, Ngrams
from gaudi_spec.runners.native.caches import Features
from gaudi_spec.runners.native.feed_forward import feed_forward
from gaudi_spec.runners.native.mixers import convolve, mix
from gaudi_spec.runners.native.ngram_table import NgramTable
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
        if layer.ngrams:
            _add_ngrams(plan, layer.ngrams, at + layer.ngrams.module, streams)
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


def _add_ngrams(plan: Recorder, ngrams: Ngrams, module: str, streams: Buffer) -> None:
    """Each stream takes as much of the embedding's value as it agrees with the embedding's key."""
    model, embedded = plan.model, Buffer(module, ngrams.width)
    shape: dict[str, Any] = {"heads": model.streams, "inputs": model.hidden}

    def norm(name: str, x: Buffer, out: Buffer, **how: Any) -> None:
        gains = plan.gains(f"{module}.norm_{name}", streams.width)
        plan.normalize(x, out, model.hidden, gains, heads=model.streams, span=1, **how)

    # The program fills both buffers. The kernels only keep the ids, which is exact, as they are under 2**24.
    table = NgramTable(plan.tensors, f"{module}.ple_embedding", ngrams)
    plan.emit(Kind.KEEP, Buffer("ids", 1), embedded, weights=table, cache=Features(module, 1), inputs=1)
    wide = plan.linear(f"{module}.key_proj", embedded, Buffer("normed streams", streams.width))
    value = plan.linear(f"{module}.value_proj", embedded, Buffer("branch", model.hidden))
    norm("key", wide, wide)
    norm("query", streams, wide, combine=Combine.MULTIPLY)
    plan.emit(Kind.AGREE, wide, shares := Buffer("shares", model.streams), scale=model.hidden**-0.5, **shape)
    plan.emit(Kind.SCATTER, value, wide, shares, **shape)
    plan.emit(Kind.SCALE, wide, streams, combine=Combine.ADD, **shape)
    norm("conv", wide, wide)
    convolve(plan, f"{module}.conv1d", ngrams.taps, wide, dilation=ngrams.longest, activation=Activation.SILU)
    plan.emit(Kind.SCALE, wide, streams, combine=Combine.ADD, **shape)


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
