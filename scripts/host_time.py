"""The loop's own time a round, at a short and a long context, over runners that cost next to nothing."""

import random
import time
from collections.abc import Sequence
from statistics import median

import torch

from gaudi_spec.engine.engine import Engine
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.runners.base import Runner, Window

VOCABULARY = 1024


class Table(Runner):
    """Its logits follow from the slot alone."""

    name = description = "table"
    vocab_size, max_context, weight_bytes = VOCABULARY, 8192, 1
    logits = torch.randn(max_context, VOCABULARY, generator=torch.Generator().manual_seed(0))

    def cache_bytes(self, rows: int, capacity: int) -> int:
        return 0

    def _allocate(self, rows: int, capacity: int) -> None:
        pass

    def _copy_prefix(self, source: int, row: int, length: int) -> None:
        pass

    def _step(self, windows: Sequence[Window]) -> torch.Tensor:
        ((_, start, tokens, wanted, *_),) = windows
        return self.logits[start + len(tokens) - wanted : start + len(tokens)]


def round_seconds(engine: Engine, context: int) -> float:
    """The median round, so that reading and indexing the prompt, which happen once, are left out."""
    ends: dict[int, float] = {}
    prompt = random.choices(range(VOCABULARY), k=context)
    for token in engine.stream(prompt, max_new_tokens=200, num_assistant_tokens=4):
        ends.setdefault(token.completion.rounds, time.perf_counter())
    return median(ends[number + 1] - ends[number] for number in range(len(ends) - 1))


if __name__ == "__main__":
    engine = Engine(Table(), PromptEncoder(None, Table.max_context, ()), Table())
    pairs = [(round_seconds(engine, 400), round_seconds(engine, 4000)) for _ in range(15)]
    short, long = (1000 * median(column) for column in zip(*pairs, strict=True))
    print(f"A round takes the host {short:.2f} ms at 400 tokens and {long:.2f} ms at 4,000: {long / short:.2f}x")
