"""The native runner's perplexity on a text, at each precision.

python scripts/perplexity.py MODEL TEXT_FILE PIECES

As in llama-perplexity, the text is cut into pieces of 512 tokens, and the second half of each is scored.
"""

import math
import sys
from pathlib import Path

import torch

import gaudi_spec
from gaudi_spec.runners.base import MAX_DRAFTS, Runner, Window

_PIECE = 512


def losses(runner: Runner, ids: list[int]) -> torch.Tensor:
    for start in range(0, _PIECE // 2, runner.traits.chunk):
        runner.step([Window(0, start, ids[start : start + runner.traits.chunk], 0)])
    logits = []
    for start in range(_PIECE // 2, _PIECE - 1, MAX_DRAFTS + 1):
        tokens = ids[start : min(start + MAX_DRAFTS + 1, _PIECE - 1)]
        logits.append(runner.step([Window(0, start, tokens, len(tokens))]))
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.tensor(ids[_PIECE // 2 + 1 :]), reduction="none")


def main(model: str, path: str, pieces: int) -> None:
    unquantized = None
    for quantize in ("none", "int8", "int4"):
        with gaudi_spec.load(model, runner="native", quantize=quantize) as engine:
            ids = engine.prompts.tokenizer(Path(path).read_text(encoding="utf-8"), verbose=False).input_ids
            starts = range(0, min(pieces, len(ids) // _PIECE) * _PIECE, _PIECE)
            engine.reserve(1, _PIECE)
            loss = torch.cat([losses(engine.target, ids[start : start + _PIECE]) for start in starts])
        unquantized = loss if unquantized is None else unquantized
        extra = loss - unquantized
        change, error = math.expm1(extra.mean()), extra.std() / len(extra) ** 0.5
        print(f"{quantize}: {math.exp(loss.mean()):.4f} over {len(loss)} tokens, {change:+.2%} ± {error:.2%}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
