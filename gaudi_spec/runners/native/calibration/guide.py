"""From a matrix's inputs to the way to round it: GPTQ's error feedback, in the form that needs no inverse.

An error `e` in a row of weights costs `e H e`, where `H` is the inputs' second moments. With `H = L D L^T`, rounding
the inputs from last to first and passing errors on by `L` leaves only each one's own rounding, weighed by `D`.
"""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Executor

import torch
from torch.nn.functional import pad

from gaudi_spec.runners.native.abi import GROUP, round_up
from gaudi_spec.runners.native.library import Guide

# Most correlations among a few thousand tokens are chance. With GPTQ's usual damping of 0.01, feedback that trusts
# them can leave more error on other text than plain rounding does.
_DAMPING = 1.0
_MEAN_WEIGHT = 8.0  # an error that is the same for every token does not average out in attention
_LEAST_MOMENT = 1e-14  # where the largest input is 1


def start_guides(x: torch.Tensor, max_span: int, pool: Executor) -> Iterable[Guide]:
    """For `join`. `x` is [tokens, inputs]. Errors are passed on only within a span, which bounds a weight's cost."""
    spans = -(-x.shape[1] // max_span)
    return pool.map(_guide, x.split(round_up(-(-x.shape[1] // spans), GROUP), 1))


def join(guides: Iterable[Guide]) -> Guide:
    """A matrix's guide, from those of its spans."""
    *tensors, spans = zip(*guides, strict=True)
    importance, order, shares = map(torch.cat, tensors)
    return Guide(importance, order, shares, spans[0])


def expert_guides(squares: torch.Tensor) -> list[Guide]:
    """`squares` is [experts, inputs]. An expert sees too few tokens for more than weighing its inputs."""
    relative = (squares / squares.mean(1, keepdim=True)).nan_to_num(0, 0, 0)
    return [Guide(importance) for importance in _whole_groups(relative + _DAMPING)]


def _guide(x: torch.Tensor) -> Guide:
    x = _whole_groups(x).nan_to_num(0, 0, 0)
    x /= x.abs().max().clamp(min=1e-20)
    squares, rising = x.square().sum(0).sort(stable=True)  # the largest go first, while others can make up for them
    x = x.index_select(1, rising)
    mean = x.mean(0)
    moments = (x.T @ x).addr_(mean, mean, alpha=_MEAN_WEIGHT * len(x))
    moments.diagonal().add_(_DAMPING * (squares + squares.median()) + _LEAST_MOMENT)
    lower = torch.linalg.cholesky(moments)
    importance = torch.empty_like(squares).index_copy_(0, rising, lower.diagonal().square())
    shares = (lower / lower.diagonal()).T.flatten().flip(0)
    return Guide(importance, rising.flip(0).int(), shares, len(squares))


def _whole_groups(x: torch.Tensor) -> torch.Tensor:
    return pad(x, (0, -x.shape[1] % GROUP))
