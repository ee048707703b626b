"""What the device sampler runs on the device. Its graphs make `host_sampler`'s choices.

N is the number of positions, padding included, and V the vocabulary. Whatever varies from round to round travels in
tensors, never in slices or shapes, and nothing sorts the vocabulary or takes `topk` of it.
"""

from enum import Enum

import torch
from torch import Tensor

from gaudi_spec.decoding.noise import exponentials
from gaudi_spec.decoding.settings import MAX_LOGPROBS
from gaudi_spec.runners import tape as tapes

BEST = 512
# For each position, the tape has: temperature (0 if greedy), top-k, top-p (2 if none), min-p, and a noise's key
# in four halves. Then two numbers whose sum is the position that holds its own key: a row's keys stand in the order of
# their depths, and a node's depth may be a placeholder. The rejection rule adds the line of the table `drawn_from`
# (-1 if none), the draft, and the coin.
FIELDS, REJECTION_FIELDS = 10, 13
GUESSES = 8
_SHARPER = 1.25  # the target's best token is more often a guess's best than that one's probability says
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
    """The target's tokens [N], the record and [N] numbers for `choose_among_best`; and the rest of the tape."""
    if mode is Mode.GREEDY:
        return _chosen(tape, 0, scores.argmax(-1))
    fields = _with_own_keys(read_fields(tape, len(scores), drawn_from), tape)
    odds = odds_after_cuts(scores, fields, mode)
    if drawn_from is not None:
        odds = _after_rejection(odds / odds.sum(-1, keepdim=True), fields, tapes.record(tape), drawn_from)
    return _chosen(tape, fields.numel(), (odds / noise(all_ids(scores), fields)).argmax(-1))


def choose_among_best(scores: Tensor, tape: Tensor, only_top_p: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`choose` for cuts that usually leave few tokens, which spares the others their noise and the bisection.

    The last [N] numbers are positive where more than the best tokens were left, so that `choose` must decide.
    The third result is for that: the scores over their temperature. `only_top_p` says that no row is greedy or has
    a top-k.
    """
    fields = _with_own_keys(read_fields(tape, len(scores), None), tape)
    temperature = fields[:, :1]
    scaled = scores / (temperature if only_top_p else torch.where(temperature > 0, temperature, 1))
    ranked, ids = best(scaled.softmax(-1), BEST)
    odds, overflow = cut_ranked(ranked, fields, only_top_p)
    tokens = ids.gather(1, (odds / _draws(ids.int(), fields)).argmax(-1, keepdim=True))
    if not only_top_p:
        tokens = torch.where(temperature > 0, tokens, scores.argmax(-1, keepdim=True))
    return *_chosen(tape, fields.numel(), tokens[:, 0], overflow[:, 0]), scaled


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
    top, ids = best(logprobs, MAX_LOGPROBS)
    own = logprobs.gather(1, chosen[: len(logits), None].long())
    return torch.cat([chosen, torch.cat([own, ids.float(), top], dim=1).reshape(-1)])


def add_guesses(logits: Tensor, chosen: Tensor) -> Tensor:
    """After the result so far, for each position: its likeliest tokens, and their confidences."""
    odds, ids = likely(logits)
    top, places = odds.topk(GUESSES)
    return torch.cat([chosen, torch.cat([ids.gather(1, places).float(), top], dim=1).reshape(-1)])


def likely(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The `maxima` as confidences that the target's best token is each, and their ids."""
    values, ids = maxima(scores)
    return (_SHARPER * values).softmax(-1), ids


def maxima(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Deal [N, V] into `BEST` groups, and give each one's best score and its id. That is good enough for guesses.

    The nth best token is lost about n - 1 times in `BEST`, to a better one of its group.
    """
    lines, width = scores.shape
    if padding := -width % BEST:
        scores = torch.nn.functional.pad(scores, (0, padding), value=-torch.inf)
    values, places = scores.reshape(lines, -1, BEST).max(1)
    return values, places * BEST + torch.arange(BEST, device=scores.device)


def best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of [N, V], as part of a graph. A card takes as long over a flat one as over a sort.

    So the tokens are dealt into groups, and the best `count` are sought in the `count` groups with the highest maxima.
    """
    lines, width = scores.shape
    size = 1 << (width // count).bit_length() // 2  # near the root, so that both levels are about as long
    if size == 1:
        return scores.topk(min(count, width))
    groups = -(-width // size)
    if padding := size * groups - width:
        scores = torch.nn.functional.pad(scores, (0, padding), value=-torch.inf)
    dealt = scores.reshape(lines, size, groups)
    chosen = dealt.amax(1).topk(count).indices[:, None]  # [N, 1, count]
    values, places = dealt.gather(2, chosen.expand(-1, size, -1)).flatten(1).topk(count)
    firsts = torch.arange(0, size * groups, groups, device=scores.device)[:, None]
    ids = (firsts + chosen).flatten(1).gather(1, places)
    return values, ids.clamp(max=width - 1) if padding else ids  # padding ties with a score of -inf


def read_fields(tape: Tensor, count: int, drawn_from: Tensor | None) -> Tensor:
    return tapes.read(tape, count * (FIELDS if drawn_from is None else REJECTION_FIELDS)).reshape(count, -1)


def _with_own_keys(fields: Tensor, tape: Tensor) -> Tensor:
    lines = fields[:, 8] + tapes.resolve(fields[:, 9], tapes.record(tape))
    return torch.cat([fields[:, :4], fields[:, 4:8].index_select(0, lines.long()), fields[:, 8:]], dim=1)


def _chosen(tape: Tensor, count: int, tokens: Tensor, overflow: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """All results have one length, so that the graphs which add to them have one shape."""
    tokens = tokens.float()
    result = torch.cat([tokens, tapes.record(tape), tokens if overflow is None else overflow])
    return result, tapes.advance(tape, count, result)


def push(tape: Tensor, count: int, *values: Tensor) -> tuple[Tensor, Tensor]:
    result = torch.cat([*values, tapes.record(tape)])
    return result, tapes.advance(tape, count, result)


def odds_after_cuts(scores: Tensor, fields: Tensor, mode: Mode) -> Tensor:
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


def cut_ranked(ranked: Tensor, fields: Tensor, only_top_p: bool) -> tuple[Tensor, Tensor]:
    """What the cuts leave of the best probabilities, which fall; and [N, 1], positive where they may leave more."""
    temperature, top_k, needed, min_p = fields[:, :4].split(1, dim=1)
    if not only_top_p:
        ranked, limited = ranked * (ranked >= _kth(ranked, top_k)), top_k <= BEST
        needed = torch.where(limited, needed * ranked.sum(-1, keepdim=True), needed)
    cut = torch.where(ranked.cumsum(-1) >= needed, ranked, min_p * ranked[:, :1]).amax(-1, keepdim=True)
    odds = ranked * (ranked >= cut)
    if only_top_p:
        return odds, odds[:, -1:]
    # A top-k whose ties go on past the best tokens has more mass than `needed` was taken from.
    return odds, torch.where(limited, ranked[:, -1:], odds[:, -1:]) * (temperature > 0)


def _kth(ranked: Tensor, top_k: Tensor) -> Tensor:
    """0 if it is not among them."""
    return (ranked * (all_ids(ranked) == top_k - 1)).amax(-1, keepdim=True)


def _among_best(odds: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """A cut that falls after the best tokens is not made. So it is exact if top-k is at most `BEST`."""
    ranked = best(odds, BEST)[0]
    kth = _kth(ranked, top_k)
    needed = top_p * odds.masked_fill(odds < kth, 0).sum(-1, keepdim=True)
    nucleus = torch.where(ranked.cumsum(-1) >= needed, ranked, 0).amax(-1, keepdim=True)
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
    line, coin = fields[:, FIELDS : FIELDS + 1], fields[:, -1:]
    q = torch.where(line >= 0, drawn_from.index_select(0, line[:, 0].clamp(min=0).long()), 0)  # 0 leaves p as it is
    q = torch.nn.functional.pad(q, (0, p.shape[1] - q.shape[1])) if q.shape != p.shape else q
    drafted = ((all_ids(p) == tapes.resolve(fields[:, -2], record)[:, None]) & (line >= 0)).float()
    accepted = coin * (q * drafted).sum(-1, keepdim=True) < (p * drafted).sum(-1, keepdim=True)
    residual = (p - q).clamp(min=0)
    return torch.where(accepted, drafted, torch.where(residual.sum(-1, keepdim=True) > 0, residual, p))


def noise(ids: Tensor, fields: Tensor) -> Tensor:
    """A greedy row has none, so its best token wins the race."""
    return torch.where(fields[:, :1] > 0, _draws(ids, fields), 1)


def _draws(ids: Tensor, fields: Tensor) -> Tensor:
    halves = fields[:, 4:8].int()
    words = (halves[:, 0::2] & 0xFFFF) | (halves[:, 1::2] << 16)
    return exponentials(ids, words[:, :1], words[:, 1:])


def all_ids(scores: Tensor) -> Tensor:
    return torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
