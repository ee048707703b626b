"""The model writes its own calibration text, so that no data set and no tokenizer is needed."""

from __future__ import annotations

import torch

from gaudi_spec.host.memory import available_memory
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.runners.base import Runner, Window


def write_texts(runner: Runner, count: int, length: int, bos: int | None) -> list[list[int]]:
    """Sampled at temperature 1 from a fixed seed. As many are written at once as memory allows, to the same result."""
    dice = torch.Generator().manual_seed(0)
    openers = torch.randint(runner.vocab_size, (count,), generator=dice).tolist()
    draws = torch.rand(length, count, 1, generator=dice)
    texts = [[opener] for opener in openers]
    if bos is not None:  # after it a chat model writes only chats, and without it some models write nonsense
        texts = [([bos], [bos, *text], text, [bos, *text])[index % 4] for index, text in enumerate(texts)]

    rows = max(1, min(count, available_memory() // 2 // runner.cache_bytes(1, length)))
    runner.reserve(rows, length)
    steps = [(first, slot) for first in range(0, count, rows) for slot in range(length - 1)]
    for first, slot in progress_bar(steps, description="Writing calibration text"):
        batch = texts[first : first + rows]
        logits = runner.step([Window(row, slot, [text[slot]], 1) for row, text in enumerate(batch)])
        drawn = torch.searchsorted(logits.softmax(1).cumsum(1), draws[slot, first : first + rows])
        for text, token in zip(batch, drawn.clamp(max=runner.vocab_size - 1).flatten().tolist(), strict=True):
            if len(text) == slot + 1:
                text.append(token)
    return [text[:length] for text in texts]
