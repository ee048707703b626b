"""Records each kind of trained drafter, from the parts that targets are made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models.trained.spec import BlockConvolution, DFlash, DrafterSpec, Eagle3, Gemma4Assistant, Mtp
from gaudi_spec.runners.native.abi import Activation, Combine, Kind
from gaudi_spec.runners.native.architecture import Architecture, Attention, Layer
from gaudi_spec.runners.native.caches import Features, KeysAndValues
from gaudi_spec.runners.native.families import describe
from gaudi_spec.runners.native.feed_forward import feed_forward
from gaudi_spec.runners.native.mixers import mix
from gaudi_spec.runners.native.plan import record_layer
from gaudi_spec.runners.native.recorder import Buffer, Operation, Recorder, View
from gaudi_spec.runners.native.tensors import Part, Tensors, Weight
from gaudi_spec.runners.native.trained.target import Loan, taps_buffer


class Plans(NamedTuple):
    keeping: list[Operation]  # the target's part: from its taps to a feature
    context: list[Operation]  # a block drafter's, from features to keys and values
    body: list[Operation]  # from tokens to `output_buffer`
    centroids: list[Operation]  # from `output_buffer` to a score for each cluster of tokens
    head: list[Operation]  # from `output_buffer` to logits


def output_buffer(spec: DrafterSpec) -> Buffer:
    return Buffer("output", spec.config.hidden_size)


def describe_layers(spec: DrafterSpec) -> Architecture:
    """The drafter's layers as if they were a model's. Raises `UnsupportedError` as `describe` does."""
    config = spec.config
    if isinstance(spec, Gemma4Assistant):  # `describe` looks for the layers that it shares among its own
        config = type(config).from_dict(config.to_dict() | {"num_kv_shared_layers": 0})
    return describe(config)


def record_drafter(spec: DrafterSpec, tensors: Tensors, target: Loan, quantize: str) -> Plans:
    model = describe_layers(spec)
    if target.model.embedding_size != target.model.hidden:
        raise UnsupportedError("The native runner has no trained drafters for a target that projects its embedding.")
    if isinstance(spec, Gemma4Assistant):
        layers = (_reading(target.model, *pair) for pair in zip(model.layers, spec.kv_layers, strict=True))
        model = replace(model, layers=tuple(layers), max_context=target.model.max_context)

    def record(part: Callable[..., object], *arguments: Any) -> list[Operation]:
        plan = Recorder(model, tensors, quantize)
        if isinstance(spec, Gemma4Assistant):
            plan.cache_format = target.cache_format
        part(plan, spec, *arguments)
        return plan.operations

    bodies: dict[type, Callable[..., object]] = {Mtp: _mtp, Eagle3: _eagle3, DFlash: _block, Gemma4Assistant: _gemma4}
    body = record(bodies[type(spec)], target)
    attending = (operation for operation in body if operation.kind == Kind.ATTEND)
    for operation, sight in zip(attending, spec.sights, strict=True):
        # To a Gemma 4 assistant, the block is the one slot that the target has read last.
        both_ways = sight.both_ways or isinstance(spec, Gemma4Assistant)
        operation.numbers.update(window=sight.window, anchored=sight.anchored, both_ways=both_ways)
    return Plans(
        record(_keep, target),
        record(_context) if isinstance(spec, DFlash) else [],
        body,
        record(_centroids) if isinstance(spec, Gemma4Assistant) and spec.clusters else [],
        record(_head, target),
    )


def _keep(plan: Recorder, spec: DrafterSpec, target: Loan) -> None:
    x, size = taps_buffer(target.model, spec.taps), target.model.hidden
    if isinstance(spec, Eagle3) and spec.norm_before_fc:
        plan.norm("input_norm", x, x)
    for place in range(len(spec.taps)) if isinstance(spec, Eagle3) and spec.fc_norm else ():
        plan.normalize(View(x, place * size), View(x, place * size), size, plan.gains(f"fc_norm.{place}", size))
    if isinstance(spec, Eagle3 | DFlash):
        x = plan.linear("fc", x, Buffer("feature", spec.feature_size))
    # A Gemma 4 assistant reads only the state that gave the latest token, so prompts still skip the shared layers.
    plan.emit(Kind.KEEP, x, wanted_only=isinstance(spec, Gemma4Assistant), **_features(spec))


def _mtp(plan: Recorder, spec: Mtp, target: Loan) -> None:
    residual = Buffer("residual", plan.model.hidden)
    embedded, feature = _embed(plan, target, residual), _recall(plan, spec)
    plan.linear("fc", _joined(plan, ("pre_fc_norm_embedding", embedded), ("pre_fc_norm_hidden", feature)), residual)
    record_layer(plan, 0, residual)
    _feed_back(plan, spec, plan.norm("norm", residual, output_buffer(spec)))


def _eagle3(plan: Recorder, spec: Eagle3, target: Loan) -> None:
    at, first = plan.prefix(0), plan.model.layers[0]
    embedded, residual = _embed(plan, target, Buffer("embedded", plan.model.hidden)), _recall(plan, spec)
    x = _joined(plan, (f"{at}input_layernorm", embedded), (f"{at}hidden_norm", residual))
    if spec.norm_before_residual:
        plan.norm(f"{at}hidden_norm", residual, residual)
    mix(plan, first.mixer, 0, x, residual, combine=Combine.ADD)
    x = plan.norm(f"{at}post_attention_layernorm", residual)
    feed_forward(plan, first.feed_forward, at, x, residual, residual, combine=Combine.ADD)
    for index in range(1, len(plan.model.layers)):
        record_layer(plan, index, residual)
    output = plan.norm("norm", residual, output_buffer(spec))
    _feed_back(plan, spec, output if spec.norm_output else residual)


def _gemma4(plan: Recorder, spec: Gemma4Assistant, target: Loan) -> None:
    size, residual = spec.target_hidden, Buffer("residual", plan.model.hidden)
    joined = Buffer("joined", 2 * size)
    plan.copy(_embed(plan, target, Buffer("embedded", size), target.model.embedding_scale), joined)
    plan.copy(_recall(plan, spec), View(joined, size))
    plan.linear("pre_projection", joined, residual)
    for index in range(len(plan.model.layers)):
        record_layer(plan, index, residual)
    output = plan.norm("norm", residual, output_buffer(spec))
    _feed_back(plan, spec, plan.linear("post_projection", output, Buffer("feature", size)))


def _reading(target: Architecture, layer: Layer, owner: int) -> Layer:
    """A layer that attends on the cache of one of the target's."""
    own, theirs = layer.mixer, target.layers[owner].mixer
    assert isinstance(own, Attention) and isinstance(theirs, Attention)
    return replace(layer, mixer=replace(own, kv_layer=owner, kv_heads=theirs.kv_heads, window=theirs.window))


def _context(plan: Recorder, spec: DFlash) -> None:
    x = plan.norm("hidden_norm", _recall(plan, spec))
    for index, layer in enumerate(plan.model.layers):
        at, mixer = plan.prefix(index), layer.mixer
        assert isinstance(mixer, Attention) and mixer.rope
        size, heads, rope = mixer.head_size, mixer.kv_heads, mixer.rope
        both = Buffer("keys and values", 2 * heads * size)
        plan.project([Part(at + name, (heads * size, x.width)) for name in mixer.qkv[1:]], x, both, bias=mixer.qkv_bias)
        plan.normalize(both, both, size, plan.gains(at + mixer.qk_norms[1], size), heads=heads)
        plan.emit(Kind.ROPE, out=both, weights=rope, heads=heads, inputs=size, outputs=rope.size, span=rope.span)
        cache = KeysAndValues(at, heads, size, 0, plan.cache_format)
        plan.emit(Kind.STORE, other=both, cache=cache, kv_heads=heads, inputs=size, format=cache.format)


def _block(plan: Recorder, spec: DFlash, target: Loan) -> None:
    residual = _embed(plan, target, Buffer("residual", plan.model.hidden), spec.embedding_scale)
    for index, layer in enumerate(plan.model.layers):
        if spec.convolution is None:
            record_layer(plan, index, residual)
            continue
        at, around = plan.prefix(index), partial(_convolved, plan, spec.convolution, residual)
        around(f"{at}input_layernorm", f"{at}attention_conv", partial(mix, plan, layer.mixer, index))
        mlp = partial(feed_forward, plan, layer.feed_forward, at, residual=residual)
        around(f"{at}post_attention_layernorm", f"{at}mlp_conv", mlp)
    plan.norm("norm", residual, output_buffer(spec))


def _convolved(
    plan: Recorder, sizes: BlockConvolution, residual: Buffer, norm: str, module: str, part: Callable[..., object]
) -> None:
    """Adds a part's result to the residual, with a convolution before the part and another after it."""
    width, shifts_each = residual.width, sizes.taps * residual.width // sizes.group
    x, before, after = plan.norm(norm, residual), Buffer("convolved", width), Buffer("branch", width)
    shifts = plan.linear(f"{module}.kernel_projection", x, Buffer("shifts", 2 * shifts_each))

    def convolve(side: int, source: Buffer, out: Buffer, combine: Combine) -> None:
        taps = [Part(f"{module}.base_kernel", (2, sizes.taps, width), pick=(side, tap)) for tap in range(sizes.taps)]
        numbers = {"weights": plan.tensors.vector(taps), "inputs": width, "window": sizes.taps, "span": sizes.group}
        plan.emit(Kind.CONVOLVE_BLOCK, source, out, View(shifts, side * shifts_each), combine=combine, **numbers)

    convolve(0, x, before, Combine.SET)
    part(before, out=after)
    convolve(1, after, residual, Combine.ADD)


def _centroids(plan: Recorder, spec: Gemma4Assistant) -> None:
    plan.linear("masked_embedding.centroids", output_buffer(spec), Buffer("scores", spec.clusters), exact=True)


def _head(plan: Recorder, spec: DrafterSpec, target: Loan) -> None:
    x, numbers = output_buffer(spec), dict[str, Any]()
    if isinstance(spec, DFlash) and spec.logit_cap:  # the scale comes first, and the kernel applies it last
        numbers = {"activation": Activation.SOFTCAP, "cap": spec.logit_cap / spec.logit_scale}
    head = _own_or_borrowed(plan, "lm_head.weight", (spec.draft_vocab_size, x.width), target.head)
    scale = spec.logit_scale if isinstance(spec, DFlash) else 1.0
    plan.matmul(head, None, x, Buffer("scores", head.outputs), scale=scale, **numbers)


def _embed(plan: Recorder, target: Loan, out: Buffer, scale: float = 1.0) -> Buffer:
    table = _own_or_borrowed(plan, "embed_tokens.weight", (target.model.vocab_size, out.width), target.embedding)
    plan.look_up(Kind.EMBED, table, out, scale=scale)
    return out


def _own_or_borrowed(plan: Recorder, name: str, shape: tuple[int, int], lent: Weight) -> Weight:
    if not plan.tensors.has(name) and (lent.outputs, lent.inputs) == shape:
        return lent
    return plan.tensors.matrix([Part(name, shape)], plan.table_format)


def _joined(plan: Recorder, *normed: tuple[str, Buffer]) -> Buffer:
    """Buffers of one width side by side, each through its norm."""
    size = normed[0][1].width
    joined = Buffer("joined", len(normed) * size)
    for place, (module, x) in enumerate(normed):
        plan.normalize(x, View(joined, place * size), size, plan.gains(module, size))
    return joined


def _recall(plan: Recorder, spec: DrafterSpec) -> Buffer:
    plan.emit(Kind.RECALL, out=(feature := Buffer("feature", spec.feature_size)), **_features(spec))
    return feature


def _feed_back(plan: Recorder, spec: DrafterSpec, x: Buffer) -> None:
    """It stands in for the feature of the next slot, which the target has yet to read."""
    plan.emit(Kind.KEEP, x, span=1, wanted_only=True, **_features(spec))


def _features(spec: DrafterSpec) -> dict[str, Any]:
    return {"cache": Features("features", spec.feature_size), "inputs": spec.feature_size}
