"""What the host tells the device about the positions of a pass: the inputs of `graphs`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gaudi_spec.card import graphs
from gaudi_spec.card.graphs import Mode
from gaudi_spec.decoding.row import Row, Sampling
from gaudi_spec.runners.queue import Queue

_LEAST_BIASES = 64
_EVERY_TOKEN = 1 << 24  # as a top-k
_ALL_THE_MASS = 2  # as a top-p, which no sum reaches by rounding


class Position(NamedTuple):
    at: int  # among the logits
    row: Row
    drafts: Sequence[int]  # those between the committed text and this position


def leaves_few_tokens(sampling: Sampling) -> bool:
    """Whether its cuts usually fall among the best tokens."""
    return not sampling.temperature or (sampling.top_k < graphs.BEST if sampling.top_k else sampling.top_p < 1)


def mode_for(rows: Sequence[Row], exact: bool) -> Mode:
    """The cheapest that serves all rows. Drafts need not be exact: they cannot change the answer."""
    sampled = {row.sampling for row in rows if not row.greedy}
    top_ks = [sampling.top_k for sampling in sampled if sampling.top_k or sampling.top_p < 1]
    if not top_ks:
        return Mode.WHOLE if sampled else Mode.GREEDY
    if not exact or all(0 < top_k <= graphs.BEST for top_k in top_ks):
        return Mode.BEST
    return Mode.BOTH if any(top_ks) else Mode.TOP_P


def settings_fields(count: int, rows: Sequence[Row], runs: Sequence[range], rejection: bool) -> np.ndarray:
    """The tape's fields for `count` positions, of which each row has a run. The keys are left to `set_keys`."""
    fields = np.zeros((count, graphs.REJECTION_FIELDS if rejection else graphs.FIELDS), np.float32)
    fields[:, 8], fields[:, graphs.FIELDS : graphs.FIELDS + 1] = range(count), -1
    if len({row.sampling for row in rows}) == 1:
        fields[:, :4] = _as_fields(rows[0].sampling)
    else:
        values = np.array([_as_fields(row.sampling) for row in rows], np.float32)
        fields[[at for run in runs for at in run], :4] = values.repeat([len(run) for run in runs], axis=0)
    return fields


def set_keys(fields: np.ndarray, places: Sequence[int] | slice, keys: Sequence[bytes]) -> None:
    fields[places, 4:8] = np.frombuffer(b"".join(keys), "<i2").reshape(-1, 4)  # float32 cannot hold a whole word


def upload_penalties(queue: Queue, logits: Tensor, positions: Sequence[Position]) -> tuple[Tensor, Tensor]:
    """The arguments of `graphs.penalize`. Sets of tokens travel as bits, since a list would change shape."""
    count, width = logits.shape
    biases = [row.penalties.bias(drafts) for _, row, drafts in positions]
    size = _LEAST_BIASES
    while size < max(map(len, biases), default=0):
        size *= 4
    seen, banned = bits = np.zeros((2, count, -(-width // 8)), np.uint8)
    numbers = np.zeros((count, 1 + 2 * size), np.float32)
    numbers[:, 0] = 1
    packed: dict[Row, np.ndarray] = {}
    for (at, row, drafts), bias in zip(positions, biases, strict=True):
        penalties = row.penalties
        if penalties.seen is not None:
            if row not in packed:
                packed[row] = np.packbits(penalties.seen[:width], bitorder="little")
            seen[at, : len(packed[row])], numbers[at, 0] = packed[row], row.settings.repetition_penalty
            _set_bits(seen[at], drafts)
        if (mask := penalties.mask(drafts)) is not None:
            banned[at, : len(mask)] = ~mask[: banned.shape[1]]
        _set_bits(banned[at], [token for token in penalties.banned(drafts) if token < width])
        known = {token: value for token, value in bias.items() if token < width}
        numbers[at, 1:].reshape(2, size)[:, : len(known)] = list(known), list(known.values())
    return queue.send(bits), queue.send(numbers)


def _as_fields(sampling: Sampling) -> tuple[float, ...]:
    temperature, top_k, top_p, min_p = sampling
    return temperature, min(top_k or _EVERY_TOKEN, _EVERY_TOKEN), top_p if top_p < 1 else _ALL_THE_MASS, min_p


def _set_bits(line: np.ndarray, tokens: Sequence[int]) -> None:
    for token in tokens:
        line[token >> 3] |= 1 << (token & 7)
