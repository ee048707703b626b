"""Chooses tokens in numpy, one position at a time, so that a choice never depends on the rest of the window."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch

from gaudi_spec.decoding.draft import Draft, Vote
from gaudi_spec.decoding.noise import exponentials
from gaudi_spec.decoding.request import Choice
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.runners.base import Runner, Window

_LEAST_RUNNER_UP = 0.02  # a runner-up with less confidence is hardly ever right
_TAIL = 10  # it begins where a token is e to this power less likely than the best


def choose(logits: torch.Tensor, rows: Sequence[Row], drafts: Sequence[Draft]) -> list[Iterator[Choice]]:
    """For each row, the target's token at each position of its window.

    A choice is made only when it is asked for, after the one before it was committed.
    """
    if not rows:
        return []
    lines, bounds = logits.cpu().numpy(), pairwise(accumulate((draft.size + 1 for draft in drafts), initial=0))
    return [_choices(lines[a:b], row, draft) for (a, b), row, draft in zip(bounds, rows, drafts, strict=True)]


class HostSampler:
    under_way = False

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def verify(
        self, windows: Sequence[Window], rows: Sequence[Row], drafts: Sequence[Draft], run_ahead: bool
    ) -> list[Iterator[Choice]]:
        return choose(self._runner.step(windows), rows, drafts)

    def chain(self, rows: Sequence[Row], vocab_size: int | None, runner_ups: bool) -> "HostChain":
        return HostChain(self._runner, rows, vocab_size, runner_ups)


class HostChain:
    def __init__(self, runner: Runner, rows: Sequence[Row], vocab_size: int | None, runner_ups: bool) -> None:
        self._runner, self._rows, self._vocab_size, self._runner_ups = runner, rows, vocab_size, runner_ups
        self._drafts = [Draft("assistant") for _ in rows]
        # Given a row and its drafts so far, the free drafters' votes on the next.
        self.votes: Callable[[Row, list[int]], Sequence[Vote]] = lambda *_: ()

    def extend(self, windows: Sequence[Window]) -> int:
        logits = self._runner.step(windows).numpy()[:, : self._vocab_size]
        for row, draft, scores in zip(self._rows, self._drafts, logits, strict=False):
            self.append(row, draft, scores)
        gained, (row, draft, window) = 1, (self._rows[0], self._drafts[0], windows[0])
        while gained < window.wanted and draft.tokens[-1] == window.tokens[gained - window.wanted]:
            self.append(row, draft, logits[gained])
            gained += 1
        return gained

    def latest(self) -> list[int]:
        return [draft.tokens[-1] for draft in self._drafts]

    def drafts(self) -> list[Draft]:
        return self._drafts

    def append(self, row: Row, draft: Draft, scores: np.ndarray) -> None:
        """Draft the token that these logits choose."""
        same_ids, depth = self._vocab_size is not None, len(draft.tokens)
        sampled = same_ids and not row.settings.greedy
        if same_ids:
            scores = penalize(scores, row, draft.tokens)
        if not math.isfinite(top := scores.item(scores.argmax())):  # a broken assistant must not stop the target
            scores, top = np.zeros_like(scores), 0
        if sampled and row.uses_rejection:
            ids, odds = distribution(scores, row.settings)
            draft.drawn_from.append(_spread(ids, odds, len(scores)))
        else:  # a mere guess, which can do without the long tail
            (ids,) = (scores >= top - _TAIL * (row.settings.temperature if sampled else 1)).nonzero()
            if sampled:
                kept, odds = distribution(scores[ids], row.settings)
                ids = ids[kept]
            else:
                odds = np.exp(scores[ids] - top)
        race = odds / _noise(ids, row.draft_key(depth)) if sampled and len(ids) > 1 else odds
        for token, weight in () if row.uses_rejection else self.votes(row, draft.tokens):
            if token < len(scores) and scores[token] > -np.inf:
                ids, race = _with_vote(ids, race, token, weight)
        best, total = race.argmax(), race.sum().item()
        draft.tokens.append(ids.item(best))
        draft.evidence.append(race.item(best) / total)
        if self._runner_ups and draft.evidence[-1] < 1 - _LEAST_RUNNER_UP and not row.uses_rejection:
            for other in (race > _LEAST_RUNNER_UP * total).nonzero()[0].tolist():
                if other != best:
                    draft.runner_ups[depth, ids.item(other)] = race.item(other) / total


def distribution(scores: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The ids that survive top-k, top-p and min-p, and their probabilities. Ties at a cut are all kept."""
    odds = scores - scores[scores.argmax()]
    odds /= np.float32(settings.temperature)
    np.exp(odds, out=odds)  # the best token has odds 1
    floor, least = np.float32(0), np.float32(settings.min_p)
    if 0 < settings.top_k < len(odds):
        floor = np.partition(odds, -settings.top_k)[-settings.top_k]
    if settings.top_p < 1:
        total = (odds[odds >= floor] if floor else odds).sum(dtype=np.float64)
        # Tokens below this add up to less than the tail that top-p drops, so they need no sorting.
        hopeless = np.float32(min((1 - settings.top_p) * total / len(odds), 1))
        (ids,) = (odds >= max(floor, hopeless)).nonzero()
        ranked = np.sort(likely := odds[ids])[::-1]
        last = ranked.cumsum(dtype=np.float64).searchsorted(settings.top_p * total)
        ids = ids[likely >= max(ranked[min(last, len(ranked) - 1)], least)]
    else:
        (ids,) = (odds >= max(floor, least)).nonzero()
    kept = odds[ids]
    return ids, kept / kept.sum()


def accept_or_resample(p: np.ndarray, q: np.ndarray, draft: int, coin: float, noise: np.ndarray) -> int:
    """The rejection rule: keep the draft with probability min(1, p/q), else draw from what p has over q."""
    residual = np.maximum(p - q, 0)
    if coin * q[draft] < p[draft]:
        return draft
    return int(((residual if residual.any() else p) / noise).argmax())


def _choices(window: np.ndarray, row: Row, draft: Draft) -> Iterator[Choice]:
    """`window` has the logits after the text, after each draft, and then after each runner-up."""
    after_runner_up = dict(zip(draft.runner_ups, window[len(draft.tokens) + 1 :], strict=True))
    for depth in range(len(draft.tokens) + 1):
        yield (choice := _choice(window[depth], row, draft, depth))
        if (depth, choice.token) in after_runner_up:
            yield _choice(after_runner_up[depth, choice.token], row, draft, depth + 1)


def _choice(logits: np.ndarray, row: Row, draft: Draft, depth: int) -> Choice:
    scores = penalize(logits, row)
    if row.preference:
        scores = row.preference.steer(logits, row.penalties.bias(), scores)
    if row.request.processor:
        scores = row.request.processor(row.ids, torch.tensor(scores)).detach().float().cpu().numpy()
    token = int(scores.argmax())
    if not row.settings.greedy and np.isfinite(scores[token]):
        token = _sample(scores, row, draft, depth)
    return Choice(token) if row.settings.logprobs is None else with_logprobs(token, logits, row.settings.logprobs)


def _sample(scores: np.ndarray, row: Row, draft: Draft, depth: int) -> int:
    ids, p = distribution(scores, row.settings)
    key = row.noise.key(len(row.ids))
    if depth >= len(draft.drawn_from):  # the coupled rule, which for a one-hot draft is the rejection rule too
        return ids.item((p / _noise(ids, key)).argmax() if len(ids) > 1 else 0)
    q = np.asarray(draft.drawn_from[depth])
    q = np.pad(q, (0, len(scores) - len(q)))
    noise = _spread(ids, _noise(ids, key), len(scores), fill=1)
    return accept_or_resample(_spread(ids, p, len(scores)), q, draft.tokens[depth], row.noise.coin(len(row.ids)), noise)


def penalize(logits: np.ndarray, row: Row, drafts: Sequence[int] = ()) -> np.ndarray:
    """An assistant's logits may cover fewer tokens than the target's."""
    penalties, size = row.penalties, len(logits)
    banned = [token for token in penalties.banned(drafts) if token < size]
    if penalties.seen is None and not (banned or penalties.shapes):
        return logits
    scores = logits.copy()
    if penalties.seen is not None:
        seen = np.concatenate([np.flatnonzero(penalties.seen[:size]), np.array(drafts, int)])
        factor = np.float32(row.settings.repetition_penalty)
        scores[seen] = np.where(logits[seen] < 0, logits[seen] * factor, logits[seen] / factor)
    scores[banned] = -np.inf
    shape(scores, row, drafts)
    return scores


def shape(scores: np.ndarray, row: Row, drafts: Sequence[int] = ()) -> None:
    """Apply the row's biases and its constraint, in place."""
    bias = {token: value for token, value in row.penalties.bias(drafts).items() if token < len(scores)}
    scores[list(bias)] += np.array(list(bias.values()), np.float32)
    if (mask := row.penalties.mask(drafts)) is not None:
        np.putmask(scores, np.unpackbits(~mask, count=len(scores), bitorder="little").view(bool), -np.inf)


def with_logprobs(token: int, logits: np.ndarray, count: int) -> Choice:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    count = min(count, len(logits))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((other, float(logprobs[other])) for other in best), key=lambda pair: (-pair[1], pair[0]))
    return Choice(token, float(logprobs[token]), tuple(top))


def _noise(ids: np.ndarray, key: bytes) -> np.ndarray:
    words = np.frombuffer(key, "<i4")
    return exponentials(ids.astype(np.int32), words[:1], words[1:])


def _with_vote(ids: np.ndarray, odds: np.ndarray, token: int, weight: float) -> tuple[np.ndarray, np.ndarray]:
    """`ids` are sorted. `odds` may be changed in place."""
    at = ids.searchsorted(token)
    if at == len(ids) or ids[at] != token:
        ids, odds = np.concatenate([ids[:at], [token], ids[at:]]), np.concatenate([odds[:at], [0], odds[at:]])
    odds[at] += odds.sum() * weight / (1 - weight)
    return ids, odds


def _spread(ids: np.ndarray, values: np.ndarray, size: int, fill: float = 0) -> np.ndarray:
    dense = np.full(size, fill, np.float32)
    dense[ids] = values
    return dense
