"""The gated delta rule in matrix products, with no loop over tokens.

For each token: S = decay * S; u = beta * (v - k S); S += outer(k, u); the output is q S.
Tensors are float32 [batch, heads, tokens, size], and S is [batch, heads, key size, value size].
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK = 64  # tokens that are solved together, at a cost that grows with the cube of their number


class Records(NamedTuple):
    """What consecutive tokens do to the state."""

    keys: Tensor
    updates: Tensor  # u
    log_decays: Tensor  # of size 1


def fold(state: Tensor, carried: Tensor, records: Records) -> Tensor:
    """The state after the records. `carried` is 0 for a lane that starts afresh, and 1 for the others."""
    left, keys = _decayed(records)
    return torch.addcmul(keys.mT @ records.updates, state, carried * left)


def read_window(
    state: Tensor,
    carried: Tensor,
    records: Records,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    betas: Tensor,
) -> tuple[Tensor, Records]:
    """The outputs of the tokens that follow `state` and `records`, and the records with theirs added."""
    outputs = []
    blocks = (part.split(_BLOCK, dim=2) for part in (queries, keys, values, log_decays, betas))
    for query, key, value, log_decay, beta in zip(*blocks, strict=True):
        probes, elapsed = torch.cat([query, key], dim=2), log_decay.cumsum(2)
        by_query, by_key = _recall(state, carried, records, probes).chunk(2, dim=2)
        remaining = (elapsed - elapsed.mT).clamp(max=0).exp()  # of an earlier token of the block, at a later one
        query_scores, key_scores = (probes @ key.mT).chunk(2, dim=2)
        updates = beta * (value - elapsed.exp() * by_key)
        if key.shape[2] > 1:  # each update also corrects those before it
            updates = _inverse((beta * key_scores * remaining).tril(-1)) @ updates
        outputs.append(elapsed.exp() * by_query + (query_scores * remaining).tril() @ updates)
        records = Records(*[torch.cat(pair, dim=2) for pair in zip(records, (key, updates, log_decay), strict=True)])
    return torch.cat(outputs, dim=2), records


def _recall(state: Tensor, carried: Tensor, records: Records, probes: Tensor) -> Tensor:
    """`probes @ fold(...)`, without writing out a second state."""
    left, keys = _decayed(records)
    return (probes @ state) * (carried * left) + (probes @ keys.mT) @ records.updates


def _decayed(records: Records) -> tuple[Tensor, Tensor]:
    """After the last record: the share that is left of the state, and the keys times what is left of each."""
    to_end = records.log_decays.flip(2).cumsum(2).flip(2)  # summed from the end, where precision matters
    return to_end[:, :, :1].exp(), records.keys * (to_end - records.log_decays).exp()


def _inverse(lower: Tensor) -> Tensor:
    """Of I + `lower`, a strictly lower triangle, by joining inverted diagonal blocks in pairs.

    An HPU has no triangular solver, and the power series loses all precision on a run of equal keys.
    """
    index = torch.arange(lower.shape[-1], device=lower.device)
    apart = index[:, None] ^ index  # below 2 ** n within a diagonal block of that size
    inverse, size = (apart == 0).float() - lower * (apart == 1), 2
    while size < len(index):
        inverse = inverse - inverse @ (lower * ((apart >= size) & (apart < 2 * size))) @ inverse
        size *= 2
    return inverse
