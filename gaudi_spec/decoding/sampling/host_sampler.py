"""Chooses tokens in numpy, one position at a time, so that a choice never depends on the rest of the window."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch

from gaudi_spec.decoding.draft import ROOT, Draft
from gaudi_spec.decoding.noise import exponentials
from gaudi_spec.decoding.request import Choice
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.runners.base import Runner, Window, unless_chain

_GUESSES = 8  # the most children that a model gives a node; the right token is among so many 96% of the time
_LEAST_GUESS = 0.003  # one with less confidence is hardly ever right
_TAIL = 5  # it begins where a token is e to this power less likely than the best
_SHARPER = 1.25  # the target's best token is more often an assistant's best than that one's probability says


def choose(logits: torch.Tensor, rows: Sequence[Row], drafts: Sequence[Draft]) -> list[Iterator[Choice]]:
    """For each row, the target's tokens down its tree.

    A choice is made only when it is asked for, after the one before it was committed.
    """
    if not rows:
        return []
    lines, bounds = logits.cpu().numpy(), pairwise(accumulate((len(draft.tokens) + 1 for draft in drafts), initial=0))
    for draft, (start, end) in zip(drafts, bounds, strict=True):
        draft.logits = lines[start:end]
    return list(map(_choices, rows, drafts))


class HostSampler:
    under_way = False

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def verify(
        self, windows: Sequence[Window], rows: Sequence[Row], drafts: Sequence[Draft], run_ahead: bool
    ) -> list[Iterator[Choice]]:
        windows = list(windows)
        for at, draft in enumerate(drafts):  # windows with drafts come first
            if draft.unread:
                draft.settle()
                tokens = windows[at].tokens[: -len(draft.tokens)] + draft.tokens
                windows[at] = windows[at]._replace(tokens=tokens, parents=unless_chain(draft.parents))
        return choose(self._runner.step(windows), rows, drafts)


class HostChain:
    """A model's drafts in one branch for each row. Without a `vocab_size`, the ids are not the target's."""

    def __init__(self, runner: Runner, rows: Sequence[Row], vocab_size: int | None) -> None:
        self._runner, self._rows, self._vocab_size = runner, rows, vocab_size
        self._drafts = [Draft() for _ in rows]

    def extend(self, windows: Sequence[Window]) -> None:
        logits = self._runner.step(windows).numpy()[:, : self._vocab_size]
        for row, draft, scores in zip(self._rows, self._drafts, logits, strict=True):
            self.append(row, draft, scores)

    def latest(self) -> list[int]:
        return [draft.tokens[-1] for draft in self._drafts]

    def drafts(self) -> list[Draft]:
        return self._drafts

    def append(self, row: Row, draft: Draft, scores: np.ndarray) -> None:
        """Draft the token that these logits choose."""
        ((token, confidence), *_), drawn_from = guess(scores, None if self._vocab_size is None else row, draft.tokens)
        draft.tokens.append(token)
        draft.confidences.append(confidence)
        draft.drawn_from += [] if drawn_from is None else [drawn_from]


def guess(
    scores: np.ndarray, row: Row | None, path: Sequence[int] = ()
) -> tuple[list[tuple[int, float]], np.ndarray | None]:
    """What these logits expect the target to choose after the path: tokens with their confidences, the best first.

    Without a `row`, no penalty and no noise applies. Under the rejection rule there is one token, which comes with
    the distribution that it was drawn from.
    """
    scores, drawn_from = penalize(scores, row, path) if row else scores, None
    if not math.isfinite(top := scores.item(scores.argmax())):  # a broken assistant must not stop the target
        scores, top = np.zeros_like(scores), 0
    if not row or row.greedy:
        (ids,) = (scores >= top - _TAIL).nonzero()
        race = np.exp(_SHARPER * (scores[ids] - top))
    else:
        if row.uses_rejection:
            ids, odds = distribution(scores, row.settings)
            drawn_from = _spread(ids, odds, len(scores))
        else:  # a mere guess, which can do without the long tail
            (ids,) = (scores >= top - 2 * _TAIL * row.settings.temperature).nonzero()
            kept, odds = distribution(scores[ids], row.settings)
            ids = ids[kept]
        race = odds / _noise(ids, row.draft_key(len(path))) if len(ids) > 1 else odds
    if len(ids) == 1:
        return [(ids.item(), 1.0)], drawn_from
    race = race / race.sum()
    (best,) = (race >= min(_LEAST_GUESS, race[race.argmax()])).nonzero()
    best = best[(-race[best]).argsort(kind="stable")[: _GUESSES if drawn_from is None else 1]]
    return list(zip(ids[best].tolist(), race[best].tolist(), strict=True)), drawn_from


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


def _choices(row: Row, draft: Draft) -> Iterator[Choice]:
    at: int | None = ROOT
    while at is not None:  # under the rejection rule the drafts are a chain, so a place is a depth
        yield (choice := _choice(draft.logits[at + 1], row, draft, at + 1))
        at = draft.child(at, choice.token)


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
        seen = np.concatenate(
            [np.flatnonzero(penalties.seen[:size]), np.array([at for at in drafts if at < size], int)]
        )
        factor = np.float32(row.settings.repetition_penalty)
        scores[seen] = np.where(logits[seen] < 0, logits[seen] * factor, logits[seen] / factor)
    scores[banned] = -np.inf
    shape(scores, row, drafts)
    return scores


def shape(scores: np.ndarray, row: Row, drafts: Sequence[int] = ()) -> None:
    """Apply the row's biases and its constraint, in place."""
    if bias := {token: value for token, value in row.penalties.bias(drafts).items() if token < len(scores)}:
        scores[list(bias)] += np.array(list(bias.values()), np.float32)
    if (mask := row.penalties.mask(drafts)) is not None:
        np.copyto(scores, -np.inf, where=np.unpackbits(~mask, count=len(scores), bitorder="little").view(bool))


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


def _spread(ids: np.ndarray, values: np.ndarray, size: int, fill: float = 0) -> np.ndarray:
    dense = np.full(size, fill, np.float32)
    dense[ids] = values
    return dense
