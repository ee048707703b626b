"""A cheaper output layer for an assistant, which needs only its best few logits to be exact (kernels/rescore.h)."""

from __future__ import annotations

from dataclasses import replace

from gaudi_spec.runners.native.abi import Format, Kind
from gaudi_spec.runners.native.recorder import Operation
from gaudi_spec.runners.native.runner import bytes_read
from gaudi_spec.runners.native.tensors import Weight

_LEAST_SHARE = 0.15  # of a step's bytes; a smaller layer is not worth a second copy
_LEAST_TOKENS = 4096


def with_rescored_head(plan: list[Operation]) -> list[Operation]:
    """The same plan if that would save little. The copy comes last in the layout, so no other weight moves."""
    *body, quantize, head = plan
    matrix = head.weights
    if not (isinstance(matrix, Weight) and matrix.format == Format.INT8 and quantize.kind == Kind.QUANTIZE):
        return plan
    if matrix.outputs < _LEAST_TOKENS or matrix.nbytes < _LEAST_SHARE * sum(map(bytes_read, plan)):
        return plan
    return [*body, replace(head, kind=Kind.SCORE_TWICE, bias=replace(matrix, format=Format.INT4))]
