"""A pair's record: at each token of the target's answers, how the assistant ranked it. It holds no text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from gaudi_spec.decoding.noise import Noise, exponentials
from gaudi_spec.decoding.request import Completion, Request
from gaudi_spec.decoding.sampling.host_sampler import distribution
from gaudi_spec.runners.base import MAX_DRAFTS, Runner, Window

if TYPE_CHECKING:
    from gaudi_spec.loading.prepare import Prepared

CHOICES = 8


class Record(TypedDict):
    sampled: bool
    ranks: list[int]  # of the target's token, from 0; `CHOICES` if it is not among the assistant's best
    shares: list[list[float]]  # of those best, in falling order


def same_tokenizer(prepared: Prepared) -> bool:
    """Whether it has an assistant whose ids are the target's."""
    if not prepared.assistant:
        return False
    other = prepared.assistant.tokenizer
    return other is None or other.get_vocab() == prepared.prompts.tokenizer.get_vocab()


def record_ranks(assistant: Runner, answers: Iterable[Completion]) -> Record:
    """The assistant must have the target's tokenizer, and sampled answers a seed. This replaces its cache.

    Shares are probabilities for a greedy answer. For a sampled one they are those of the race under the request's
    noise, by which both models choose.
    """
    answers = list(answers)
    capacity = max(len(one.request.prompt_ids) + len(one.token_ids) for one in answers)
    assistant.reserve(1, min(capacity, assistant.max_context))
    assistant.last_user = None
    record = Record(sampled=not answers[0].request.settings.greedy, ranks=[], shares=[])
    for answer in answers:
        first = len(answer.request.prompt_ids)
        text = [*answer.request.prompt_ids, *answer.token_ids][: assistant.capacity]
        for position, logits in enumerate(logits_along(assistant, text, first), first):
            ids, race = race_at(answer.request, position, logits)
            best = np.argsort(-race)[:CHOICES]
            tokens = ids[best].tolist()
            record["ranks"].append(tokens.index(text[position]) if text[position] in tokens else CHOICES)
            record["shares"].append([float(f"{share:.3g}") for share in race[best] / race.sum()])
    return record


def race_at(request: Request, position: int, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that may stand at this position of the text, and their scores. The highest is chosen."""
    if request.settings.greedy:
        return np.arange(len(logits)), np.exp(logits - logits.max())
    (ids, odds), key = distribution(logits, request.settings), np.frombuffer(Noise(request).key(position), "<i4")
    return ids, odds / exponentials(ids.astype(np.int32), key[:1], key[1:])


def logits_along(runner: Runner, text: list[int], first: int) -> Iterator[np.ndarray]:
    """Those that predict each token from the `first` on. This overwrites row 0."""
    known = [min(token, runner.vocab_size - 1) for token in text[:-1]]  # the target's table may be padded further
    for start in range(0, min(first - 1, len(known)), runner.traits.chunk):
        runner.step([Window(0, start, known[start : min(start + runner.traits.chunk, first - 1)], 0)])
    for start in range(first - 1, len(known), MAX_DRAFTS + 1):
        tokens = known[start : start + MAX_DRAFTS + 1]
        yield from runner.step([Window(0, start, tokens, len(tokens))]).numpy()
