"""Chooses tokens on the runner's device, in fixed shapes, with one small read-back.

It makes the choices of `host_sampler`, for all positions at once. N is the number of positions, padding
included, and V the vocabulary.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.noise import exponentials
from gaudi_spec.decoding.row import Choice, Row
from gaudi_spec.decoding.settings import MAX_LOGPROBS
from gaudi_spec.runners.base import MAX_DRAFTS

_SEEN, _BANNED = 1, 2


class _Position(NamedTuple):
    row: Row
    drafts: Sequence[int]  # those between the committed text and this position


def choose(logits: Tensor, rows: Sequence[Row], drafts: Sequence[Draft]) -> list[Iterator[Choice]]:
    """For each row, the target's token at each position of its window."""
    places = [(row, draft, at) for row, draft in zip(rows, drafts, strict=True) for at in range(len(draft.tokens) + 1)]
    scores = _penalize(logits, [_Position(row, draft.tokens[:at]) for row, draft, at in places])
    if all(row.settings.greedy for row in rows):
        tokens = scores.argmax(-1)
    else:
        p = _distribution(scores, [row for row, _, _ in places])
        noise = _noise(logits, [row.noise.key(len(row.ids) + at) for row, _, at in places])
        if any(draft.drawn_from for draft in drafts):
            p = _after_rejection(p, places)
        tokens = (p / noise).argmax(-1)
    choices = iter(_read_back(tokens, logits, [row for row, _, _ in places]))
    return [iter([next(choices) for _ in range(len(draft.tokens) + 1)]) for draft in drafts]


class Chain:
    """The assistant's drafts for some rows. They stay on the device, as the next step's feed, until `drafts`."""

    def __init__(self, rows: Sequence[Row], translated: bool) -> None:
        self.feed: Tensor | None = None  # [N]
        self._rows = rows
        self._translated = translated  # the ids are not the target's, so its noise and penalties do not apply
        self._steps: list[Tensor] = []  # [2, N]: tokens, which float32 holds exactly, and confidences
        self._drawn_from: list[Tensor] = []  # [N, V]

    def extend(self, logits: Tensor) -> None:
        if not self._translated:  # the host has not seen the drafts, so these penalties cover the committed text
            logits = _penalize(logits, [_Position(row, ()) for row in self._rows])
        if self._translated or all(row.settings.greedy for row in self._rows):
            confidence, self.feed = logits.softmax(-1).max(-1)
        else:
            q = _distribution(logits, self._rows)
            race = q / _noise(logits, [row.draft_key(len(self._steps)) for row in self._rows])
            best, self.feed = race.max(-1)
            confidence = best / race.sum(-1)
            if any(row.uses_rejection for row in self._rows):
                self._drawn_from.append(q)
        self._steps.append(torch.stack([self.feed.float(), confidence]))

    def drafts(self) -> list[Draft]:
        padding = self._steps[-1:] * (MAX_DRAFTS - len(self._steps))
        steps = torch.stack(self._steps + padding).cpu()[: len(self._steps)]
        tokens, confidences = steps[:, 0].T.long().tolist(), steps[:, 1].T.tolist()
        return [
            Draft("assistant", tokens[at], confidences[at], [q[at] for q in self._drawn_from if row.uses_rejection])
            for at, row in enumerate(self._rows)
        ]


def _penalize(logits: Tensor, positions: Sequence[_Position]) -> Tensor:
    bans = [row.banned(drafts) for row, drafts in positions]
    if not any(bans) and all(row.seen is None for row, _ in positions):
        return logits
    width = logits.shape[1]
    marks = np.zeros(logits.shape, np.int8)  # a mask, since a list of ids would change shape as the text grows
    for mark, (row, drafts), banned in zip(marks, positions, bans, strict=False):
        if row.seen is not None:
            mark[:] = row.seen[:width]
            mark[list(drafts)] = _SEEN
        mark[[token for token in banned if token < width]] = _BANNED
    mask = torch.from_numpy(marks).to(logits.device)
    (penalty,) = _columns(logits, [(row.settings.repetition_penalty,) for row, _ in positions])
    penalized = torch.where(logits < 0, logits * penalty, logits / penalty)
    return torch.where(mask == _SEEN, penalized, logits).masked_fill(mask == _BANNED, -torch.inf)


def _distribution(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    """Probabilities [N, V] after temperature and truncation. A greedy row's are one-hot."""
    width = scores.shape[1]
    settings = [row.settings for row in rows]
    temperature, top_k, top_p, min_p, greedy = _columns(
        scores, [(1 if s.greedy else s.temperature, s.top_k or width, s.top_p, s.min_p, s.greedy) for s in settings]
    )
    best, best_id = scores.max(-1, keepdim=True)
    odds = ((scores - best) / temperature).exp()
    floor = min_p
    if any(not s.greedy and (s.top_k or s.top_p < 1) for s in settings):
        ranked = odds.sort(descending=True).values
        kth = ranked.masked_fill(_ids(scores) >= top_k, 1).amin(-1, keepdim=True)
        kept = ranked.masked_fill(ranked < kth, 0)
        above = kept.cumsum(-1) - kept
        dropped = (above >= top_p * kept.sum(-1, keepdim=True)) & (top_p < 1)
        nucleus = ranked.masked_fill(dropped, 1).amin(-1, keepdim=True)
        floor = torch.maximum(floor, torch.maximum(kth, nucleus))
    odds = odds.masked_fill(odds < floor, 0)
    if any(s.greedy for s in settings):
        odds = odds.masked_fill((greedy > 0) & (_ids(scores) != best_id), 0)
    return odds / odds.sum(-1, keepdim=True)


def _after_rejection(p: Tensor, places: Sequence[tuple[Row, Draft, int]]) -> Tensor:
    """What to draw from under the rejection rule: the draft alone if it is accepted, else what p has over q."""
    sources = [draft.drawn_from[at] if at < len(draft.drawn_from) else None for _, draft, at in places]
    nothing = p.new_zeros(len(next(q for q in sources if q is not None)))  # q = 0 leaves p as it is
    sources += [None] * (len(p) - len(sources))
    q = torch.stack([nothing if q is None else torch.as_tensor(q).to(p.device) for q in sources])
    q = torch.nn.functional.pad(q, (0, p.shape[1] - q.shape[1]))
    tests = [
        (draft.tokens[at] if at < len(draft.drawn_from) else -1, row.noise.coin(len(row.ids) + at))
        for row, draft, at in places
    ]
    token, coin = _columns(p, tests)
    drafted = (_ids(p) == token).float()
    accepted = coin * (q * drafted).sum(-1, keepdim=True) < (p * drafted).sum(-1, keepdim=True)
    residual = (p - q).clamp(min=0)
    return torch.where(accepted, drafted, torch.where(residual.sum(-1, keepdim=True) > 0, residual, p))


def _read_back(tokens: Tensor, logits: Tensor, rows: Sequence[Row]) -> list[Choice]:
    if all(row.settings.logprobs is None for row in rows):
        return [Choice(token) for token in tokens.cpu().tolist()]
    count = min(MAX_LOGPROBS, logits.shape[1])
    logprobs = logits.log_softmax(-1)
    top, top_ids = logprobs.topk(count)
    table = torch.cat([tokens[:, None].float(), logprobs.gather(1, tokens[:, None]), top_ids.float(), top], 1)
    choices = []
    for row, (token, logprob, *rest) in zip(rows, table.cpu().tolist(), strict=False):
        wanted = row.settings.logprobs
        others = tuple(zip(map(int, rest[:count][: wanted or 0]), rest[count:], strict=False))
        choices.append(Choice(int(token), None if wanted is None else logprob, others))
    return choices


def _noise(logits: Tensor, keys: Sequence[tuple[int, int]]) -> Tensor:
    return exponentials(_ids(logits), *_columns(logits, keys, torch.int32))


def _ids(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)


def _columns(logits: Tensor, values: Sequence[tuple[float, ...]], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Upload a tuple for each position at once, padded like the logits, as columns [N, 1]."""
    padded = [*values, *values[-1:] * (len(logits) - len(values))]
    return list(torch.tensor(padded, dtype=dtype).to(logits.device).split(1, dim=1))
