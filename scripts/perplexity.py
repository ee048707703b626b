"""What quantizing costs: perplexity on a text, and KL divergence from the unquantized model.

python scripts/perplexity.py MODEL TEXT_FILE PIECES [--also MODEL.gguf]

As in llama-perplexity, the text is cut into pieces of 512 tokens, and by default the second half of each is scored.
"""

import argparse
import hashlib
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import gaudi_spec
from gaudi_spec.errors import GaudiSpecError, require
from gaudi_spec.host.files import atomic_file
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.options import PRECISIONS
from gaudi_spec.runners.base import MAX_DRAFTS, Window

_PIECE = 512
_ROWS = 8  # pieces that are read at once


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", help="an unquantized model")
    add("text_file", type=Path)
    add("pieces", type=int, help="at most this many")
    add("--quantize", nargs="*", choices=PRECISIONS[1:], default=PRECISIONS[1:], help="by default, all")
    add("--also", nargs="+", default=[], metavar="MODEL", help="copies of the model that are quantized already")
    add("--context", type=int, default=_PIECE // 2, help="how many predictions of each piece are not scored")
    add("--keep", type=Path, metavar="FOLDER", help="keep the unquantized model's predictions here, for the next run")
    add("--bf16", action="store_true", help="run the unquantized model in torch's bf16: quick with AMX, and less exact")
    add("--threads", type=int)
    return parser.parse_args()


def cut(engine: gaudi_spec.Engine, path: Path, count: int) -> list[list[int]]:
    tokenizer = engine.prompts.tokenizer
    ids = tokenizer(path.read_text(encoding="utf-8-sig"), verbose=False).input_ids
    require(len(ids) >= _PIECE, f"{path} has only {len(ids)} tokens. Give a text of at least {_PIECE}.")
    pieces = [ids[start : start + _PIECE] for start in range(0, min(count, len(ids) // _PIECE) * _PIECE, _PIECE)]
    return [[ids[0], *piece[1:]] for piece in pieces] if ids[0] == tokenizer.bos_token_id else pieces


def predict(
    engine: gaudi_spec.Engine, pieces: list[list[int]], context: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Log-probabilities and the tokens that do come next, a step at a time. Every runner gives them in one order."""
    runner, width = engine.target, MAX_DRAFTS + 1
    engine.reserve(min(_ROWS, len(pieces)), _PIECE)
    spans = [(start, min(start + width, context)) for start in range(0, context, width)]
    spans += [(start, min(start + width, _PIECE - 1)) for start in range(context, _PIECE - 1, width)]
    steps = [(pieces[first : first + _ROWS], *span) for first in range(0, len(pieces), _ROWS) for span in spans]
    for batch, start, end in progress_bar(steps, description="Scoring"):
        wanted = end - start if start >= context else 0
        logits = runner.step([Window(row, start, piece[start:end], wanted) for row, piece in enumerate(batch)])
        if wanted:
            yield logits.log_softmax(1), torch.tensor([piece[start + 1 : end + 1] for piece in batch]).flatten()


def measure_unquantized(options: argparse.Namespace, folder: Path) -> tuple[list[list[int]], np.ndarray]:
    """The pieces, and the log-probabilities. Those are mapped from a file, as they take gigabytes."""
    how = {"device": "cpu", "runner": "torch", "bf16": True} if options.bf16 else {"runner": "native"}
    with gaudi_spec.load(options.model, threads=options.threads, **how) as engine:
        pieces, runner = cut(engine, options.text_file, options.pieces), engine.target
        key = repr((options.model, options.bf16, options.context, _ROWS, pieces))
        path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.f16"
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_file(path) as file:
                for predicted, _ in predict(engine, pieces, options.context):
                    file.write(predicted.clamp(min=-1e4).half().numpy().data)
        return pieces, np.memmap(path, np.float16, "r").reshape(-1, runner.vocab_size)


def compare(engine: gaudi_spec.Engine, pieces: list[list[int]], context: int, unquantized: np.ndarray) -> torch.Tensor:
    """For each token: its loss, the unquantized model's, the divergence, and whether their first choices agree."""
    scores, done = [], 0
    for found, tokens in predict(engine, pieces, context):
        expected = torch.from_numpy(unquantized[done : done + len(tokens)].astype(np.float32)).log_softmax(1)
        losses = [torch.nn.functional.nll_loss(x, tokens, reduction="none") for x in (found, expected)]
        divergence = (expected.exp() * (expected - found)).sum(1)
        scores.append(torch.stack([*losses, divergence, found.argmax(1) == expected.argmax(1)]))
        done += len(tokens)
    return torch.cat(scores, 1).double()


def main(options: argparse.Namespace, folder: Path) -> None:
    require(options.pieces > 0 and 0 <= options.context < _PIECE - 1, "Give 1 piece or more, and --context 0 to 510.")
    require(options.quantize or options.also, "There is nothing to compare. Give --quantize or --also a value.")
    require(options.text_file.is_file(), f"{options.text_file} is not a file. Give a text in UTF-8.")
    pieces, unquantized = measure_unquantized(options, folder)
    entrants = [(quantize, options.model, quantize) for quantize in options.quantize]
    for index, (label, model, quantize) in enumerate(entrants + [(other, other, "none") for other in options.also]):
        with gaudi_spec.load(model, runner="native", quantize=quantize, threads=options.threads) as engine:
            require(engine.target.vocab_size == unquantized.shape[1], f"{model} is not a copy of {options.model}.")
            loss, base, divergence, agreed = compare(engine, pieces, options.context, unquantized)
            size = engine.target.weight_bytes
        if not index:
            print(f"none: {base.mean().exp():.4f} over {len(base)} tokens")
        print(
            f"{label}: {loss.mean().exp():.4f} over {len(loss)} tokens, "
            f"{math.expm1((loss - base).mean()):+.2%} ± {_error(loss - base):.2%}, "
            f"KL {divergence.mean():.4f} ± {_error(divergence):.4f}, "
            f"same first choice {agreed.mean():.1%}, {size / 1e6:.0f} MB",
            flush=True,
        )


def _error(samples: torch.Tensor) -> float:
    return float(samples.std()) / len(samples) ** 0.5


if __name__ == "__main__":
    arguments = parse()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            main(arguments, arguments.keep or Path(scratch))
    except (GaudiSpecError, OSError, UnicodeError) as error:
        sys.exit(str(error))
