"""What quantizing costs: perplexity on a text, and KL divergence from the unquantized model."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from gaudi_spec.bench.report import grid
from gaudi_spec.errors import require
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.runners.base import MAX_DRAFTS, Runner, Window

if TYPE_CHECKING:
    from gaudi_spec.engine.engine import Engine
    from gaudi_spec.loading.prepare import Prepared

_ROWS = 8  # pieces that are read at once
_HEADER = ("weights", "MB", "perplexity", "change", "KL divergence", "same first choice")

Pieces = list[list[int]]


def cut(text: str, tokenizer: Any, most: int, length: int) -> Pieces:
    """If the tokenizer opens a text with a token of its own, each piece gets it."""
    ids = tokenizer(text, verbose=False).input_ids
    require(len(ids) >= length, f"The text has only {len(ids)} tokens. Give a --text_file of at least {length}.")
    pieces = [ids[at * length : (at + 1) * length] for at in range(min(most, len(ids) // length))]
    return [[ids[0], *piece[1:]] for piece in pieces] if ids[0] == tokenizer.bos_token_id else pieces


def table(original: Prepared, copies: Mapping[str, Prepared], pieces: Pieces, unscored: int) -> str:
    """One model is loaded at a time. The original's predictions take gigabytes, so they wait in a file."""
    with tempfile.TemporaryFile() as file:
        with cast("Engine", original.load()) as engine:
            losses = []
            for predicted, loss in _predict(engine, pieces, unscored):
                file.write(predicted.clamp(min=-1e4).half().numpy().data)
                losses.append(loss)
            base = torch.cat(losses).double()
            rows = [("unquantized", _megabytes(engine.target), f"{base.mean().exp():.3f}", "", "", "")]
        del engine
        rows += [(name, *_compare(copy, pieces, unscored, file, base)) for name, copy in copies.items()]  # type: ignore[misc]
    return f"{grid(_HEADER, rows)}\n\n{len(base):,} tokens were scored. After ± stands the standard error."


def _compare(copy: Prepared, pieces: Pieces, unscored: int, original: IO[bytes], base: Tensor) -> tuple[str, ...]:
    original.seek(0)
    with cast("Engine", copy.load()) as engine:
        scores = []
        for found, loss in _predict(engine, pieces, unscored):
            stored = np.frombuffer(original.read(2 * found.numel()), np.float16).astype(np.float32)
            expected = torch.from_numpy(stored).view_as(found).log_softmax(1)
            divergence = (expected.exp() * (expected - found)).sum(1)
            agreed = expected.gather(1, found.argmax(1, keepdim=True))[:, 0] == expected.amax(1)  # f16 makes ties
            scores.append(torch.stack([loss, divergence, agreed]))
        loss, divergence, agreed = torch.cat(scores, 1).double()
        return (
            _megabytes(engine.target),
            f"{loss.mean().exp():.3f}",
            f"{math.expm1((loss - base).mean()):+.2%} ± {_error(loss - base):.2%}",
            f"{divergence.mean():.4f} ± {_error(divergence):.4f}",
            f"{agreed.mean():.1%}",
        )


def _predict(engine: Engine, pieces: Pieces, unscored: int) -> Iterator[tuple[Tensor, Tensor]]:
    """A step at a time: log-probabilities [positions, vocabulary], and the loss on the tokens that do come next."""
    width, last = MAX_DRAFTS + 1, len(pieces[0]) - 1
    engine.reserve(min(_ROWS, len(pieces)), last + 1)
    spans = [
        (at, min(at + width, end))
        for start, end in ((0, unscored), (unscored, last))
        for at in range(start, end, width)
    ]
    steps = [(pieces[first : first + _ROWS], *span) for first in range(0, len(pieces), _ROWS) for span in spans]
    for batch, start, end in progress_bar(steps, description="Scoring", logged=True):
        wanted = end - start if start >= unscored else 0
        logits = engine.target.step([Window(row, start, piece[start:end], wanted) for row, piece in enumerate(batch)])
        if wanted:
            predicted, tokens = logits.log_softmax(1), torch.tensor([piece[start + 1 : end + 1] for piece in batch])
            yield predicted, -predicted.gather(1, tokens.view(-1, 1))[:, 0]


def _megabytes(runner: Runner) -> str:
    return f"{runner.weight_bytes / 1e6:,.0f}"


def _error(samples: Tensor) -> float:
    return float(samples.std()) / len(samples) ** 0.5
