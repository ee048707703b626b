"""Chooses tokens in numpy, one position at a time, so that a choice never depends on the rest of the window."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.noise import exponentials
from gaudi_spec.decoding.row import Choice, Row
from gaudi_spec.decoding.settings import Settings

_LEAST_SECOND = 0.02  # a runner-up with less confidence is hardly ever right


def choose(logits: torch.Tensor, rows: Sequence[Row], drafts: Sequence[Draft]) -> list[Iterator[Choice]]:
    """For each row, the target's token at each position of its window.

    A choice is made only when it is asked for, after the one before it was committed.
    """
    ends = np.cumsum([draft.size + 1 for draft in drafts])
    windows = np.split(logits.cpu().numpy(), ends)
    return [_choices(window, row, draft) for window, row, draft in zip(windows, rows, drafts, strict=False)]


class Chain:
    """The assistant's drafts for some rows, one token longer after each step."""

    feed = None

    def __init__(self, rows: Sequence[Row], translated: bool) -> None:
        self._rows = rows
        self._translated = translated  # the ids are not the target's, so its noise and penalties do not apply
        self._drafts = [Draft("assistant") for _ in rows]

    def extend(self, logits: torch.Tensor) -> None:
        for row, draft, scores in zip(self._rows, self._drafts, logits.numpy(), strict=True):
            if not self._translated:
                scores = _penalize(scores, row, draft.tokens)
            if not np.isfinite(scores.max()):  # a broken assistant must not stop the target
                scores = np.zeros_like(scores)
            ids = None
            if not (self._translated or row.settings.greedy):
                ids, odds = distribution(scores, row.settings)
                if row.uses_rejection:
                    draft.drawn_from.append(_spread(ids, odds, len(scores)))
                race = odds / _noise(ids, row.draft_key(len(draft.tokens)))
            else:
                race = np.exp(scores - scores.max())
            best, total = int(race.argmax()), float(race.sum())
            paced_alone = len(self._rows) == 1 and row.settings.num_assistant_tokens is None
            if paced_alone and not (self._translated or row.uses_rejection):
                for other in np.flatnonzero(race > _LEAST_SECOND * total).tolist():
                    if other != best:
                        token = other if ids is None else int(ids[other])
                        draft.seconds[len(draft.tokens), token] = float(race[other]) / total
            draft.tokens.append(best if ids is None else int(ids[best]))
            draft.evidence.append(float(race[best]) / total)

    def drafts(self) -> list[Draft]:
        return self._drafts


def distribution(scores: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The ids that survive top-k, top-p and min-p, and their probabilities. Ties at a cut are all kept."""
    odds = np.exp((scores - scores.max()) / np.float32(settings.temperature))  # the best token has odds 1
    floor = np.float32(0)
    if 0 < settings.top_k < len(odds):
        floor = np.partition(odds, -settings.top_k)[-settings.top_k]
    if settings.top_p < 1:
        total = odds[odds >= floor].sum(dtype=np.float64)
        # Tokens below this add up to less than the tail that top-p drops, so they need no sorting.
        hopeless = np.float32(min((1 - settings.top_p) * total / len(odds), 1))
        ranked = np.sort(odds[odds >= max(floor, hopeless)])[::-1]
        last = np.searchsorted(ranked.cumsum(dtype=np.float64), settings.top_p * total)
        floor = ranked[min(last, len(ranked) - 1)]
    ids = np.flatnonzero(odds >= max(floor, np.float32(settings.min_p)))
    kept = odds[ids]
    return ids, kept / kept.sum()


def accept_or_resample(p: np.ndarray, q: np.ndarray, draft: int, coin: float, noise: np.ndarray) -> int:
    """The rejection rule: keep the draft with probability min(1, p/q), else draw from what p has over q."""
    residual = np.maximum(p - q, 0)
    if coin * q[draft] < p[draft]:
        return draft
    return int(((residual if residual.any() else p) / noise).argmax())


def _choices(window: np.ndarray, row: Row, draft: Draft) -> Iterator[Choice]:
    """`window` has the logits after the text, after each draft, and then after each second."""
    after_second = dict(zip(draft.seconds, window[len(draft.tokens) + 1 :], strict=True))
    for depth in range(len(draft.tokens) + 1):
        yield (choice := _choice(window[depth], row, draft, depth))
        if (depth, choice.token) in after_second:
            yield _choice(after_second[depth, choice.token], row, draft, depth + 1)


def _choice(logits: np.ndarray, row: Row, draft: Draft, depth: int) -> Choice:
    scores = _penalize(logits, row)
    if row.request.processor:
        scores = row.request.processor(row.ids, torch.tensor(scores)).detach().float().cpu().numpy()
    token = int(scores.argmax())
    if not row.settings.greedy and np.isfinite(scores[token]):
        token = _sample(scores, row, draft, depth)
    return Choice(token) if row.settings.logprobs is None else _with_logprobs(token, logits, row.settings.logprobs)


def _sample(scores: np.ndarray, row: Row, draft: Draft, depth: int) -> int:
    ids, p = distribution(scores, row.settings)
    key = row.noise.key(len(row.ids))
    if depth >= len(draft.drawn_from):  # the coupled rule, which for a one-hot draft is the rejection rule too
        return int(ids[(p / _noise(ids, key)).argmax()])
    q = np.asarray(draft.drawn_from[depth])
    q = np.pad(q, (0, len(scores) - len(q)))
    noise = _spread(ids, _noise(ids, key), len(scores), fill=1)
    return accept_or_resample(_spread(ids, p, len(scores)), q, draft.tokens[depth], row.noise.coin(len(row.ids)), noise)


def _penalize(logits: np.ndarray, row: Row, drafts: Sequence[int] = ()) -> np.ndarray:
    banned = [token for token in row.banned(drafts) if token < len(logits)]
    if row.seen is None and not banned:
        return logits
    scores = logits.copy()
    if row.seen is not None:
        seen = np.concatenate([np.flatnonzero(row.seen[: len(logits)]), np.array(drafts, int)])
        penalty = np.float32(row.settings.repetition_penalty)
        scores[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    scores[banned] = -np.inf
    return scores


def _with_logprobs(token: int, logits: np.ndarray, count: int) -> Choice:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    count = min(count, len(logits))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((other, float(logprobs[other])) for other in best), key=lambda pair: (-pair[1], pair[0]))
    return Choice(token, float(logprobs[token]), tuple(top))


def _noise(ids: np.ndarray, key: tuple[int, int]) -> np.ndarray:
    return exponentials(ids.astype(np.int32), np.array(key[:1], np.int32), np.array(key[1:], np.int32))


def _spread(ids: np.ndarray, values: np.ndarray, size: int, fill: float = 0) -> np.ndarray:
    dense = np.full(size, fill, np.float32)
    dense[ids] = values
    return dense
