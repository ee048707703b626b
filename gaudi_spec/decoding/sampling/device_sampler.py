"""Chooses tokens on the runner's device, in fixed shapes, with one small read-back.

It makes the choices of `host_sampler`, for all positions at once. N is the number of positions, padding
included, and V the vocabulary. An HPU compiles each new sequence of operations, so whatever varies from round to
round (rows, depths, token ids) travels in tensors, never in slices or shapes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.noise import exponentials
from gaudi_spec.decoding.request import Choice
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling import host_sampler
from gaudi_spec.decoding.settings import MAX_LOGPROBS
from gaudi_spec.runners.base import MAX_DRAFTS, Runner, Window

_LEAST_BIASES = 64
HOST_NOISE: set[str] = set()  # kinds of device whose integer arithmetic failed the self-check


class _Position(NamedTuple):
    row: Row
    drafts: Sequence[int]  # those between the committed text and this position


@dataclass(frozen=True)
class _Line:
    """A draft's distribution, as a line of a table that stays on the device."""

    table: Tensor  # [steps * N, V]
    index: int

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.table[self.index].cpu().numpy()


def choose(logits: Tensor, rows: Sequence[Row], drafts: Sequence[Draft]) -> list[Iterator[Choice]]:
    """For each row, the target's token at each position of its window."""
    places = [(row, draft, at) for row, draft in zip(rows, drafts, strict=True) for at in range(len(draft.tokens) + 1)]
    scores = _Penalties(logits, [_Position(row, draft.tokens[:at]) for row, draft, at in places]).apply(logits)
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


class DeviceSampler:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def verify(self, windows: Sequence[Window], rows: Sequence[Row], drafts: Sequence[Draft]) -> list[Iterator[Choice]]:
        logits = self._runner.step(windows)
        on_host = not rows or any(row.request.processor for row in rows)  # a caller's processor runs there
        return (host_sampler.choose if on_host else choose)(logits, rows, drafts)

    def chain(self, rows: Sequence[Row], vocab_size: int | None, runner_ups: bool) -> "DeviceChain":
        return DeviceChain(self._runner, rows, vocab_size)


class DeviceChain:
    """Its tokens stay on the device, as the next step's feed, until `drafts`."""

    def __init__(self, runner: Runner, rows: Sequence[Row], vocab_size: int | None) -> None:
        self._runner, self._rows, self._vocab_size = runner, rows, vocab_size
        self._feed: Tensor | None = None  # [N]
        self._translated = vocab_size is None
        self._depth = 0
        self._record = torch.empty(0)  # [MAX_DRAFTS, 2, N]: tokens, which float32 holds exactly, and confidences
        self._drawn_from: list[Tensor] = []  # [N, V]

    def extend(self, windows: Sequence[Window]) -> int:
        logits = self._runner.step(windows, self._feed)[:, : self._vocab_size]
        if not self._depth:
            self._record = logits.new_zeros((MAX_DRAFTS, 2, len(logits)))
            # The host has not seen the drafts, so these penalties cover the committed text.
            self._penalties = _Penalties(logits, [] if self._translated else [_Position(row, ()) for row in self._rows])
        elif not self._translated and any(row.penalties.constraint for row in self._rows):  # masks cannot do without
            drafts = zip(self._rows, self.drafts(), strict=True)
            self._penalties = _Penalties(logits, [_Position(row, draft.tokens) for row, draft in drafts])
        logits = self._penalties.apply(logits)
        if self._translated or all(row.settings.greedy for row in self._rows):
            confidence, self._feed = logits.softmax(-1).max(-1)
        else:
            q = _distribution(logits, self._rows)
            race = q / _noise(logits, [row.draft_key(self._depth) for row in self._rows])
            best, self._feed = race.max(-1)
            confidence = best / race.sum(-1)
            if any(row.uses_rejection for row in self._rows):
                self._drawn_from.append(q)
        depth = torch.tensor([self._depth]).to(logits.device)
        self._record.index_copy_(0, depth, torch.stack([self._feed.float(), confidence]).unsqueeze(0))
        self._depth += 1
        return 1

    def latest(self) -> list[int]:
        return [0] * len(self._rows)

    def drafts(self) -> list[Draft]:
        table = torch.cat(self._drawn_from) if self._drawn_from else torch.empty(0)
        steps = self._record.cpu().numpy()[: self._depth]
        tokens, confidences = steps[:, 0].T.astype(int).tolist(), steps[:, 1].T.tolist()
        firsts = range(0, len(table), steps.shape[2])
        return [
            Draft(
                "assistant", tokens[at], confidences[at], [_Line(table, i + at) for i in firsts if row.uses_rejection]
            )
            for at, row in enumerate(self._rows)
        ]


class _Penalties:
    """The tokens that each position has seen or may not choose. They travel as bits: a list would change shape."""

    def __init__(self, logits: Tensor, positions: Sequence[_Position]) -> None:
        self._seen = self._banned = None  # bool [N, V]
        self._bias = None  # ids and values, each [N, a power of 4]
        count, width = logits.shape
        if any(row.penalties.seen is not None for row, _ in positions):
            bits = np.zeros((count, -(-width // 8)), np.uint8)
            rows = {row for row, _ in positions}
            packed = {
                row: np.packbits(row.penalties.seen[:width], bitorder="little")
                for row in rows
                if row.penalties.seen is not None
            }
            for line, (row, drafts) in zip(bits, positions, strict=False):
                if row in packed:
                    line[:] = packed[row]
                    _set_bits(line, drafts)
            self._seen = _unpack(bits, logits)
            (self._factor,) = _columns(logits, [(row.settings.repetition_penalty,) for row, _ in positions])
        biases = [row.penalties.bias(drafts) for row, drafts in positions]
        if any(biases):
            self._bias = _bias_table(biases, logits)
        bans = [row.penalties.banned(drafts) for row, drafts in positions]
        masks = [row.penalties.mask(drafts) for row, drafts in positions]
        if any(bans) or any(mask is not None for mask in masks):
            bits = np.zeros((count, -(-width // 8)), np.uint8)
            for line, banned, mask in zip(bits, bans, masks, strict=False):
                if mask is not None:
                    line[:] = ~mask[: len(line)]
                _set_bits(line, [token for token in banned if token < width])
            self._banned = _unpack(bits, logits)

    def apply(self, logits: Tensor) -> Tensor:
        if self._seen is not None:
            penalized = torch.where(logits < 0, logits * self._factor, logits / self._factor)
            logits = torch.where(self._seen, penalized, logits)
        if self._bias is not None:
            logits = logits.scatter_add(1, *self._bias)
        return logits if self._banned is None else logits.masked_fill(self._banned, -torch.inf)


def _bias_table(biases: Sequence[dict[int, float]], logits: Tensor) -> tuple[Tensor, Tensor]:
    """Padded with zeros to one of a few sizes."""
    size = _LEAST_BIASES
    while size < max(map(len, biases)):
        size *= 4
    ids, values = np.zeros((len(logits), size), np.int64), np.zeros((len(logits), size), np.float32)
    for at, bias in enumerate(biases):
        known = {token: value for token, value in bias.items() if token < logits.shape[1]}
        ids[at, : len(known)], values[at, : len(known)] = list(known), list(known.values())
    return torch.from_numpy(ids).to(logits.device), torch.from_numpy(values).to(logits.device)


def _set_bits(line: np.ndarray, tokens: Sequence[int]) -> None:
    for token in tokens:
        line[token >> 3] |= 1 << (token & 7)


def _unpack(bits: np.ndarray, logits: Tensor) -> Tensor:
    weights = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8).to(logits.device)
    marks = (torch.from_numpy(bits).to(logits.device).unsqueeze(-1) & weights) != 0
    return marks.reshape(len(bits), -1)[:, : logits.shape[1]]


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
    q = _gather(sources, p)
    tests = [
        (draft.tokens[at] if at < len(draft.drawn_from) else -1, row.noise.coin(len(row.ids) + at))
        for row, draft, at in places
    ]
    token, coin = _columns(p, tests)
    drafted = (_ids(p) == token).float()
    accepted = coin * (q * drafted).sum(-1, keepdim=True) < (p * drafted).sum(-1, keepdim=True)
    residual = (p - q).clamp(min=0)
    return torch.where(accepted, drafted, torch.where(residual.sum(-1, keepdim=True) > 0, residual, p))


def _gather(sources: Sequence[Any], p: Tensor) -> Tensor:
    """The drafts' distributions, shaped like p. Where there is none, q = 0 leaves p as it is."""
    first = next(source for source in sources if source is not None)
    if isinstance(first, _Line):
        lines = [0 if source is None else source.index for source in sources]
        picks = torch.tensor(lines + [0] * (len(p) - len(lines))).to(p.device)
        (present,) = _columns(p, [(source is not None,) for source in sources])
        q = first.table.index_select(0, picks) * present
    else:  # the assistant samples on the host
        padded = [*sources, *[None] * (len(p) - len(sources))]
        arrays = [np.zeros(len(first)) if source is None else np.asarray(source) for source in padded]
        q = torch.from_numpy(np.stack(arrays, dtype=np.float32)).to(p.device)
    return torch.nn.functional.pad(q, (0, p.shape[1] - q.shape[1])) if q.shape != p.shape else q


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
    if logits.device.type in HOST_NOISE:
        words = np.array([*keys, *[keys[-1]] * (len(logits) - len(keys))], np.int32)
        draws = exponentials(np.arange(logits.shape[1], dtype=np.int32), words[:, :1], words[:, 1:])
        return torch.from_numpy(draws).to(logits.device)
    return exponentials(_ids(logits), *_columns(logits, keys, torch.int32))


def _ids(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)


def _columns(logits: Tensor, values: Sequence[tuple[float, ...]], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Upload a tuple for each position at once, padded like the logits, as columns [N, 1]."""
    padded = [*values, *[values[-1]] * (len(logits) - len(values))]
    return list(torch.tensor(padded, dtype=dtype).to(logits.device).split(1, dim=1))
