"""Records the part of a layer that looks at earlier tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from gaudi_spec.runners.native import bits
from gaudi_spec.runners.native.abi import Activation, Combine, Kind
from gaudi_spec.runners.native.architecture import Attention, Convolution, DeltaNet, Indexer, Mamba2, Mixer
from gaudi_spec.runners.native.caches import ConvolutionInputs, DeltaState, Features, KeysAndValues
from gaudi_spec.runners.native.recorder import Buffer, Recorder, View
from gaudi_spec.runners.native.tensors import Part

_L2_EPSILON = 1e-6


def mix(plan: Recorder, mixer: Mixer, layer: int, x: Buffer, out: Buffer, **how: Any) -> None:
    """`how` is the way that the result goes into `out`."""
    at = plan.prefix(layer)
    match mixer:
        case Attention():
            plan.linear(at + mixer.out, _attend(plan, mixer, layer, x), out, bias=mixer.out_bias, **how)
        case Convolution():
            mixed = _gated_convolution(plan, mixer, layer, x)
            plan.linear(f"{at}{mixer.module}.out_proj", mixed, out, bias=mixer.bias, **how)
        case DeltaNet():
            plan.linear(f"{at}{mixer.module}.out_proj", _delta_rule(plan, mixer, layer, x), out, **how)
        case Mamba2():
            plan.linear(f"{at}{mixer.module}.out_proj", _mamba(plan, mixer, layer, x), out, bias=mixer.bias, **how)


def _attend(plan: Recorder, mixer: Attention, layer: int, x: Buffer) -> Buffer:
    at, size, width = plan.prefix(layer), mixer.head_size, mixer.heads * mixer.head_size
    owner = layer if mixer.kv_layer is None else mixer.kv_layer
    qkv = Buffer("qkv", width + 2 * mixer.kv_heads * size)
    queries = qkv if mixer.kv_layer is None else Buffer("queries", width)
    _project_heads(plan, mixer, at, x, queries)
    select = _index(plan, mixer, mixer.indexer, at, x) if mixer.indexer else dict

    window = mixer.window if mixer.window < plan.model.max_context else 0
    cache = KeysAndValues(plan.prefix(owner), mixer.kv_heads, size, window, plan.cache_format)
    shape: dict[str, Any] = {"cache": cache, "kv_heads": mixer.kv_heads, "inputs": size, "format": cache.format}
    if mixer.kv_layer is None:
        plan.emit(Kind.STORE, other=View(qkv, width), **shape)
        plan.cache_written(layer)
    mixed = Buffer("mixed", width)
    shape |= {"heads": mixer.heads, "window": window, "scale": mixer.scale, "cap": mixer.cap}
    shape["split"] = bits.attention_split
    sinks = plan.vector(at + mixer.sinks, mixer.heads) if mixer.sinks else None
    plan.emit(Kind.ATTEND, queries, mixed, bias=sinks, **shape, **select())

    if mixer.channel_gates:
        gates = _every_nth_head(at + mixer.qkv[0], mixer, x, 2, 1)
        plan.project(gates, x, mixed, bias=mixer.qkv_bias, activation=Activation.SIGMOID, combine=Combine.MULTIPLY)
    if mixer.head_gates:
        factors = Buffer("gates", mixer.heads)
        plan.linear(at + mixer.head_gates, x, factors, exact=True, activation=Activation.SIGMOID)
        plan.emit(Kind.SCALE, mixed, mixed, factors, heads=mixer.heads, inputs=size)
    return mixed


def _project_heads(plan: Recorder, mixer: Attention, at: str, x: Buffer, out: Buffer) -> None:
    """The queries and, if the layer has its own, the keys and the values: normed and turned, ready to attend."""
    size, own = mixer.head_size, mixer.kv_layer is None
    counts = (mixer.heads, mixer.kv_heads, mixer.kv_heads) if own else (mixer.heads,)
    queries, keys, values = (View(out, sum(counts[:which]) * size) for which in range(3))
    names = [at + name for name in mixer.qkv]
    if mixer.qkv_by_head:
        parts = [part for which in range(3) for part in _every_nth_head(names[0], mixer, x, 3, which)]
    elif len(names) == 1:
        parts = [Part(names[0], (out.width, x.width))]
    else:
        parts = [Part(name, (count * size, x.width)) for name, count in zip(names, counts, strict=False)]
    if mixer.channel_gates:
        parts[:1] = _every_nth_head(names[0], mixer, x, 2, 0)
    plan.project(parts, x, out, bias=mixer.qkv_bias)

    if mixer.value_norm and own:
        plan.normalize(keys if len(names) == 2 else values, values, size, None, heads=mixer.kv_heads)
    for name, view, count in zip(mixer.qk_norms, (queries, keys), counts, strict=False):
        heads, channels = (1, count * size) if mixer.norms_span_heads else (count, size)
        plan.normalize(view, view, channels, plan.gains(at + name, channels), heads=heads)
    turned = [(mixer.rope, queries, sum(counts[:2]))]
    if mixer.query_rope:
        turned = [(mixer.query_rope, queries, mixer.heads), (mixer.rope, keys, mixer.kv_heads)][: len(counts)]
    for rope, view, heads in turned:
        if rope and rope.size:
            plan.emit(Kind.ROPE, out=view, weights=rope, heads=heads, inputs=size, outputs=rope.size, span=rope.span)


def _index(plan: Recorder, mixer: Attention, indexer: Indexer, at: str, x: Buffer) -> Callable[[], dict[str, Any]]:
    """Stores the indexer's keys. What it returns records the choice of groups, and gives ATTEND's fields for that."""
    at, size, group, rope = f"{at}{indexer.module}.", indexer.head_size, indexer.group, mixer.rope
    assert rope
    queries = plan.linear(f"{at}index_qk_proj", x, Buffer("index", (indexer.heads + 1) * size))
    key, cache = View(queries, indexer.heads * size), Features(f"{at}keys", size)
    mean: dict[str, Any] = {"cache": ConvolutionInputs(at, size, group), "window": group, "scale": 1 / group}
    plan.emit(Kind.CONVOLVE, key, key, inputs=size, **mean)
    # A group stands at its first slot.
    for view, heads, side, turn in (
        (View(queries), indexer.heads, "q", rope),
        (key, 1, "k", replace(rope, lag=group - 1)),
    ):
        plan.normalize(view, view, size, plan.gains(f"{at}{side}_layernorm", size), heads=heads)
        plan.emit(Kind.ROPE, out=view, weights=turn, heads=heads, inputs=size, outputs=rope.size, span=rope.span)
    plan.emit(Kind.KEEP, key, cache=cache, inputs=size)

    def select() -> dict[str, Any]:
        groups: dict[str, Any] = {"span": group, "outputs": plan.model.max_context // group + 1}
        chosen = Buffer("selection", groups["outputs"])
        plan.emit(
            Kind.SELECT, queries, chosen, cache=cache, heads=indexer.heads, inputs=size, chosen=indexer.chosen, **groups
        )
        return {"other": chosen, **groups}

    return select


def _every_nth_head(module: str, mixer: Attention, x: Buffer, n: int, first: int) -> list[Part]:
    size, outputs = mixer.head_size, n * mixer.heads * mixer.head_size
    return [Part(module, (outputs, x.width), range(at, at + size)) for at in range(first * size, outputs, n * size)]


def _gated_convolution(plan: Recorder, mixer: Convolution, layer: int, x: Buffer) -> Buffer:
    at, width = f"{plan.prefix(layer)}{mixer.module}.", x.width
    thirds = (range(start, start + width) for start in range(0, 3 * width, width))
    in_gate, out_gate, signal = ([Part(f"{at}in_proj", (3 * width, width), rows)] for rows in thirds)
    mixed = Buffer("mixed", width)
    plan.project(in_gate, x, mixed, bias=mixer.bias)
    plan.project(signal, x, mixed, bias=mixer.bias, combine=Combine.MULTIPLY)
    convolve(plan, f"{at}conv", mixer.taps, mixed, bias=plan.vector(f"{at}conv.bias", width) if mixer.bias else None)
    plan.cache_written(layer)
    plan.project(out_gate, x, mixed, bias=mixer.bias, combine=Combine.MULTIPLY)
    return mixed


def _delta_rule(plan: Recorder, mixer: DeltaNet, layer: int, x: Buffer) -> Buffer:
    at, size, heads = f"{plan.prefix(layer)}{mixer.module}.", mixer.key_size, mixer.heads
    mixed, gates = Buffer("mixed", heads * mixer.value_size), Buffer("gates", 2 * heads)
    qkv = plan.linear(f"{at}in_proj_qkv", x, Buffer("qkv", 2 * mixer.key_heads * size + mixed.width))
    plan.project([Part(f"{at}in_proj_{gate}", (heads, x.width)) for gate in "ba"], x, gates, exact=True)
    convolve(plan, f"{at}conv1d", mixer.taps, qkv, activation=plan.model.activation)
    # An RMS norm leaves a length of sqrt(size). Keys are to have 1, and queries 1 / sqrt(size).
    for view, scale in ((View(qkv), 1 / size), (View(qkv, mixer.key_heads * size), size**-0.5)):
        plan.normalize(view, view, size, None, heads=mixer.key_heads, epsilon=_L2_EPSILON / size, scale=scale)
    plan.emit(
        Kind.DELTA,
        qkv,
        mixed,
        gates,
        weights=plan.vector(f"{at}A_log", heads),
        bias=plan.vector(f"{at}dt_bias", heads),
        cache=DeltaState(at, heads, size, mixer.value_size),
        heads=heads,
        kv_heads=mixer.key_heads,
        inputs=size,
        outputs=mixer.value_size,
    )
    plan.cache_written(layer)
    gains = plan.vector(f"{at}norm.weight", mixer.value_size)  # this one norm has no offset
    plan.normalize(mixed, mixed, mixer.value_size, gains, heads=heads)
    return plan.linear(f"{at}in_proj_z", x, mixed, activation=mixer.gate, combine=Combine.MULTIPLY)


def _mamba(plan: Recorder, mixer: Mamba2, layer: int, x: Buffer) -> Buffer:
    at, heads, size = f"{plan.prefix(layer)}{mixer.module}.", mixer.heads, mixer.state_size
    mixed, steps = Buffer("mixed", heads * mixer.head_size), Buffer("gates", heads)
    inputs = Buffer("qkv", mixed.width + 2 * mixer.groups * size)
    ends = [*accumulate((0, mixed.width, inputs.width, heads))]
    gate, signal, step = ([Part(f"{at}in_proj", (ends[-1], x.width), range(*rows))] for rows in pairwise(ends))
    plan.project(signal, x, inputs, bias=mixer.bias)
    plan.project(step, x, steps, bias=mixer.bias, exact=True)
    bias = plan.vector(f"{at}conv1d.bias", inputs.width) if mixer.convolution_bias else None
    convolve(plan, f"{at}conv1d", mixer.taps, inputs, bias=bias, activation=Activation.SILU)
    plan.emit(
        Kind.MAMBA,
        inputs,
        mixed,
        steps,
        weights=plan.tensors.vector([Part(at + name, (heads,)) for name in ("A_log", "D")]),
        bias=plan.vector(f"{at}dt_bias", heads),
        cache=DeltaState(at, heads, size, mixer.head_size),
        heads=heads,
        kv_heads=mixer.groups,
        inputs=size,
        outputs=mixer.head_size,
    )
    plan.cache_written(layer)
    plan.project(gate, x, mixed, bias=mixer.bias, activation=Activation.SILU, combine=Combine.MULTIPLY)
    gains = plan.gains(f"{at}norm", mixed.width)
    plan.normalize(mixed, mixed, mixed.width // mixer.groups, gains, heads=mixer.groups, span=1)
    return mixed


def convolve(plan: Recorder, module: str, taps: int, x: Buffer, dilation: int = 1, **numbers: Any) -> None:
    """In place."""
    weights = plan.tensors.vector(
        [Part(f"{module}.weight", (x.width, 1, taps), pick=(None, 0, t)) for t in range(taps)]
    )
    cache = ConvolutionInputs(module, x.width, (taps - 1) * dilation + 1)
    plan.emit(Kind.CONVOLVE, x, x, weights=weights, cache=cache, inputs=x.width, window=taps, span=dilation, **numbers)
