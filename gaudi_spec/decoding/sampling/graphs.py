"""What the device sampler runs on the device. Each public function is one graph, and makes `host_sampler`'s choices.

N is the number of positions, padding included, and V the vocabulary. Whatever varies from round to round travels in
tensors, never in slices or shapes, and nothing sorts the vocabulary.
"""

from enum import Enum

import torch
from torch import Tensor

from gaudi_spec.decoding.noise import exponentials
from gaudi_spec.decoding.settings import MAX_LOGPROBS
from gaudi_spec.runners import tape as tapes

BEST = 1024
# For each position, the tape has: temperature (0 if greedy), top-k, top-p, min-p, and the noise's key in four halves.
# The rejection rule adds the line of the table `drawn_from` (-1 if none), the draft, and the coin.
FIELDS, REJECTION_FIELDS = 8, 11
_HALVINGS = 24  # they leave a cut within 3e-6 of its logit, which is less than a card's rounding
_UNDERFLOW = -104.0  # the exponential of anything less is 0 in float32


class Mode(Enum):
    """How much work the rows' settings need."""

    GREEDY = "greedy"
    WHOLE = "no top-k or top-p"
    BEST = "top-k and top-p among the best tokens"
    TOP_P = "top-p over all tokens"
    BOTH = "top-k and top-p over all tokens"


def choose(scores: Tensor, tape: Tensor, mode: Mode, drawn_from: Tensor | None) -> tuple[Tensor, Tensor]:
    """The target's tokens [N], followed by the record; and the rest of the tape."""
    if mode is Mode.GREEDY:
        return _push(tape, 0, scores.argmax(-1).float())
    fields = _fields(tape, len(scores), drawn_from)
    odds = _odds(scores, fields, mode)
    if drawn_from is not None:
        odds = _after_rejection(odds / odds.sum(-1, keepdim=True), fields, tapes.record(tape), drawn_from)
    return _push(tape, fields.numel(), (odds / _noise(scores, fields)).argmax(-1).float())


def draft(
    scores: Tensor, tape: Tensor, mode: Mode, drawn_from: Tensor | None, lanes: int, size: int
) -> tuple[Tensor, Tensor]:
    """An assistant's tokens [lanes] below `size`, its confidences [lanes] and the record; and the rest of the tape."""
    scores = scores[:lanes, :size]
    if mode is Mode.GREEDY:
        race, count = scores.softmax(-1), 0
    else:
        fields = _fields(tape, len(scores), drawn_from)
        odds = _odds(scores, fields, mode)
        if drawn_from is not None:
            drawn_from.index_copy_(0, fields[:, 8].long(), odds / odds.sum(-1, keepdim=True))
        race, count = odds / _noise(scores, fields), fields.numel()
    best, tokens = race.max(-1)
    # The target reads these before the host could check them, so even NaN must give a token.
    return _push(tape, count, tokens.float().clamp(0, size - 1), best / race.sum(-1))


def penalize(logits: Tensor, bits: Tensor, numbers: Tensor) -> Tensor:
    """bits: uint8 [2, N, V / 8], the tokens seen and banned. numbers: the factor, then ids and their biases."""
    weights = (1 << torch.arange(8, dtype=torch.int32, device=bits.device)).to(torch.uint8)
    seen, banned = ((bits[..., None] & weights) != 0).flatten(2)[..., : logits.shape[1]]
    factor, (ids, biases) = numbers[:, :1], numbers[:, 1:].chunk(2, dim=1)
    scores = torch.where(seen, torch.where(logits < 0, logits * factor, logits / factor), logits)
    return scores.scatter_add(1, ids.long(), biases).masked_fill(banned, -torch.inf)


def add_logprobs(logits: Tensor, chosen: Tensor) -> Tensor:
    """After the result of `choose`, for each position: its token's log-probability, the best ids, and theirs."""
    logprobs = logits.log_softmax(-1)
    top, ids = logprobs.topk(min(MAX_LOGPROBS, logits.shape[1]))
    own = logprobs.gather(1, chosen[: len(logits), None].long())
    return torch.cat([chosen, torch.cat([own, ids.float(), top], dim=1).reshape(-1)])


def _fields(tape: Tensor, count: int, drawn_from: Tensor | None) -> Tensor:
    return tapes.read(tape, count * (FIELDS if drawn_from is None else REJECTION_FIELDS)).reshape(count, -1)


def _push(tape: Tensor, count: int, *values: Tensor) -> tuple[Tensor, Tensor]:
    result = torch.cat([*values, tapes.record(tape)])
    return result, tapes.advance(tape, count, result)


def _odds(scores: Tensor, fields: Tensor, mode: Mode) -> Tensor:
    """[N, V] after temperature and truncation. The best token has odds 1, and ties at a cut are all kept."""
    temperature, top_k, top_p, min_p = fields[:, :4].split(1, dim=1)
    log_odds = (scores - scores.amax(-1, keepdim=True)) / torch.where(temperature > 0, temperature, 1)
    odds = log_odds.exp()
    if mode is Mode.BEST:
        odds = _among_best(odds, top_k, top_p)
    if mode is Mode.BOTH:
        odds = odds.masked_fill(log_odds < _highest_cut(log_odds, 1.0, top_k), 0)
    if mode in (Mode.TOP_P, Mode.BOTH):
        cut = _highest_cut(log_odds, odds, top_p * odds.sum(-1, keepdim=True))
        odds = odds.masked_fill((log_odds < cut) & (top_p < 1), 0)
    return odds.masked_fill(odds < min_p, 0)


def _among_best(odds: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """A cut that falls after the best tokens is not made. So it is exact if top-k is at most `BEST`."""
    ranked = odds.topk(min(BEST, odds.shape[1])).values
    kth = torch.where(_ids(ranked) + 1 == top_k, ranked, 0).amax(-1, keepdim=True)
    needed = top_p * odds.masked_fill(odds < kth, 0).sum(-1, keepdim=True)
    nucleus = torch.where((ranked.cumsum(-1) >= needed) & (top_p < 1), ranked, 0).amax(-1, keepdim=True)
    return odds.masked_fill(odds < torch.maximum(kth, nucleus), 0)


def _highest_cut(log_odds: Tensor, weights: Tensor | float, needed: Tensor) -> Tensor:
    """[N, 1]: the highest value that the tokens at or above it still weigh as much as is needed, by bisection."""
    cut = log_odds.masked_fill(log_odds < _UNDERFLOW, 0).amin(-1, keepdim=True)
    halves = (-1.0 - torch.arange(_HALVINGS, device=cut.device)).exp2()
    for rise in (-cut * halves).split(1, dim=1):
        trial = cut + rise
        cut = torch.where(torch.where(log_odds >= trial, weights, 0).sum(-1, keepdim=True) >= needed, trial, cut)
    return cut


def _after_rejection(p: Tensor, fields: Tensor, record: Tensor, drawn_from: Tensor) -> Tensor:
    """What to draw from under the rejection rule: the draft alone if it is accepted, else what p has over q."""
    line, coin = fields[:, 8:9], fields[:, 10:]
    q = torch.where(line >= 0, drawn_from.index_select(0, line[:, 0].clamp(min=0).long()), 0)  # 0 leaves p as it is
    q = torch.nn.functional.pad(q, (0, p.shape[1] - q.shape[1])) if q.shape != p.shape else q
    drafted = ((_ids(p) == tapes.resolve(fields[:, 9], record)[:, None]) & (line >= 0)).float()
    accepted = coin * (q * drafted).sum(-1, keepdim=True) < (p * drafted).sum(-1, keepdim=True)
    residual = (p - q).clamp(min=0)
    return torch.where(accepted, drafted, torch.where(residual.sum(-1, keepdim=True) > 0, residual, p))


def _noise(scores: Tensor, fields: Tensor) -> Tensor:
    """A greedy row has none, so its best token wins the race."""
    halves = fields[:, 4:8].int()
    words = (halves[:, 0::2] & 0xFFFF) | (halves[:, 1::2] << 16)
    return torch.where(fields[:, :1] > 0, exponentials(_ids(scores), words[:, :1], words[:, 1:]), 1)


def _ids(scores: Tensor) -> Tensor:
    return torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
