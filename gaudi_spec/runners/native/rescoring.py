"""A cheaper output layer for an assistant, which needs only its best few logits to be exact (kernels/rescore.h)."""

from __future__ import annotations

from dataclasses import replace

from gaudi_spec.runners.native.abi import Format, Kind
from gaudi_spec.runners.native.recorder import Operation
from gaudi_spec.runners.native.runner import bytes_read
from gaudi_spec.runners.native.tensors import Tensors, Weight

_LEAST_SHARE = 0.15  # of a step's bytes; a smaller layer is not worth a second copy
_LEAST_TOKENS = 4096
_MOST_GAIN = 4  # over the median. SmolLM2 has 2 to 3. distilgpt2 has 15, and would lose a fifth of its acceptance


def with_rescored_head(plan: list[Operation], tensors: Tensors) -> list[Operation]:
    """The same plan if that would gain little. The copy comes last in the layout, so no other weight moves."""
    *body, quantize, head = plan
    matrix = head.weights
    if not (isinstance(matrix, Weight) and matrix.format == Format.INT8 and quantize.kind == Kind.QUANTIZE):
        return plan
    if matrix.outputs < _LEAST_TOKENS or matrix.nbytes < _LEAST_SHARE * sum(map(bytes_read, plan)):
        return plan
    if _has_outliers(body[-1], tensors):
        return plan
    return [*body, replace(head, kind=Kind.SCORE_TWICE, bias=replace(matrix, format=Format.INT4))]


def _has_outliers(norm: Operation, tensors: Tensors) -> bool:
    """A few large inputs multiply their weights' rounding errors, until the best token falls off the list."""
    if not (norm.kind == Kind.NORM and isinstance(norm.weights, Weight)):
        return True  # there is no telling
    gains = (tensors.read(norm.weights) + norm.weights.plus).abs()
    return bool(gains.max() > _MOST_GAIN * gains.median())
