"""Records the part of a layer that treats each token alone."""

from __future__ import annotations

from typing import Any

from gaudi_spec.runners.native.abi import Activation, Combine, Kind
from gaudi_spec.runners.native.architecture import Dense, DenseBesideExperts, Experts, FeedForward
from gaudi_spec.runners.native.recorder import Buffer, Recorder
from gaudi_spec.runners.native.tensors import Part, Weight


def feed_forward(
    plan: Recorder, part: FeedForward, at: str, x: Buffer, residual: Buffer, out: Buffer, **how: Any
) -> None:
    """`x` is the normed residual, and `how` the way that the result goes into `out`."""
    match part:
        case Dense():
            _dense(plan, part, at, x, out, **how)
        case Experts():
            _experts(plan, part, at, x, x, out, **how)
        case DenseBesideExperts():
            own, routed = Buffer("side", x.width), Buffer("routed", x.width)
            plan.normalize(residual, routed, x.width, plan.vector(at + part.router_gains, x.width), scale=x.width**-0.5)
            normed = plan.norm(at + part.experts_norm, residual, Buffer("normed for experts", x.width))
            _dense(plan, part.dense, at, x, own)
            plan.norm(at + part.dense_out_norm, own, out, **how)
            _experts(plan, part.experts, at, normed, routed, own)
            plan.norm(at + part.experts_out_norm, own, out, **how | {"combine": Combine.ADD})


def _dense(plan: Recorder, part: Dense, at: str, x: Buffer, out: Buffer, **how: Any) -> None:
    width, expanded = part.width, Buffer("expanded", part.width)
    if part.gate == part.up:
        modules = [Part(at + part.up, (2 * width, x.width), range(start, start + width)) for start in (0, width)]
    else:
        modules = [Part(at + name, (width, x.width)) for name in (part.gate, part.up) if name]
    plan.project(modules[:1], x, expanded, bias=part.bias, activation=plan.model.activation)
    if part.gate:
        plan.project(modules[1:], x, expanded, bias=part.bias, combine=Combine.MULTIPLY)
    if part.out_gate:  # the last product is linear, so the gate may come before it
        gate = plan.linear(at + part.out_gate, x, Buffer("gates", 1), exact=True, activation=Activation.SIGMOID)
        plan.emit(Kind.SCALE, expanded, expanded, gate, heads=1, inputs=width)
    plan.linear(at + part.down, expanded, out, bias=part.bias, **how)


def _experts(plan: Recorder, part: Experts, at: str, x: Buffer, routed: Buffer, out: Buffer, **how: Any) -> None:
    """The router reads `routed`, and the experts `x`."""
    scores, own = Buffer("scores", part.count), x
    ranking = plan.vector(at + part.ranking_bias, part.count) if part.ranking_bias else None
    on_scores = Activation.SIGMOID if ranking else Activation.IDENTITY
    plan.linear(at + part.router, routed, scores, bias=part.bias, exact=True, activation=on_scores)
    if part.latent:
        own = plan.linear(f"{at}mixer.fc1_latent_proj", x, Buffer("latent", part.latent))
    lines, expanded = Buffer("lines", own.width, part.chosen), Buffer("expanded", part.width, part.chosen)
    factors = plan.vector(at + part.factors, part.count) if part.factors else None
    shape: dict[str, Any] = {"inputs": own.width, "experts": part.count, "chosen": part.chosen}
    weighing = {"weights": factors, "bias": ranking, "renormalize": part.renormalize, "scale": part.scale}
    plan.emit(Kind.ROUTE, own, lines, scores, **weighing, **shape)

    first, *up, down = _stacks(plan, part, at + part.module, own.width)
    on_first, on_up = plan.model.activation, Activation.IDENTITY
    if part.clamp:
        on_first, on_up = Activation.CLAMPED_SWISH, Activation.CLAMPED_PLUS_ONE
    plan.matmul(*first, lines, expanded, activation=on_first, cap=part.clamp)
    if up:
        plan.matmul(*up[0], lines, expanded, activation=on_up, cap=part.clamp, combine=Combine.MULTIPLY)
    plan.matmul(*down, expanded, lines)
    if part.latent:
        plan.emit(Kind.MERGE, lines, own, **shape)
        plan.linear(f"{at}mixer.fc2_latent_proj", own, out, **how)
    else:
        plan.emit(Kind.MERGE, lines, out, **shape, **how)
    if part.shared:
        _dense(plan, part.shared, at, x, out, **how | {"combine": Combine.ADD})


def _stacks(plan: Recorder, part: Experts, module: str, hidden: int) -> list[tuple[Weight, Weight | None]]:
    """All the experts' matrices and biases, for the gate if they have one, and the up and down projections."""
    width, everyone = part.width, range(part.count)
    if not plan.tensors.has(f"{module}.down_proj") and not part.bias:
        shapes = [
            (name, (hidden, width) if name == part.projections[-1] else (width, hidden)) for name in part.projections
        ]
        apart = ([Part(f"{module}.{e}.{name}.weight", shape) for e in everyone] for name, shape in shapes)
        return [(plan.tensors.matrix(parts, plan.format, stacked=True), None) for parts in apart]

    def stack(name: str, outputs: int, inputs: int, rows: range | None) -> tuple[Weight, Weight | None]:
        shape = (part.count, inputs, outputs) if part.interleaved else (part.count, outputs, inputs)
        matrices = [Part(f"{module}.{name}", shape, rows, part.interleaved, (e,)) for e in everyone]
        biases = [Part(f"{module}.{name}_bias", (part.count, outputs), rows, pick=(e,)) for e in everyone]
        bias = plan.tensors.vector(biases) if part.bias else None
        return plan.tensors.matrix(matrices, plan.format, stacked=True), bias

    if len(part.projections) == 2:
        return [stack("up_proj", width, hidden, None), stack("down_proj", hidden, width, None)]
    both = range(2 * width)
    halves = (both[::2], both[1::2]) if part.interleaved else (both[:width], both[width:])
    return [
        *(stack("gate_up_proj", 2 * width, hidden, rows) for rows in halves),
        stack("down_proj", hidden, width, None),
    ]
