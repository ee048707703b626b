"""A token's logits depend on the tokens before it and on nothing else, bit for bit."""

import random

import pytest
import torch

from gaudi_spec.runners.base import Window
from tests.runners.native.rig import build, read, start, text
from tests.support.families import NEW_FAMILIES

PRECISIONS = [(torch.float32, "none"), (torch.bfloat16, "none"), (torch.float16, "none")]
PRECISIONS += [(torch.float32, "int8"), (torch.float32, "int4")]
EVERY_PART = ["smollm2", "dynamic", "mistral", "gemma-3", "gpt2", "qwen3_5_moe", "gemma4-e2b", "lfm3", "gpt_oss"]


@pytest.mark.parametrize(
    ("name", "dtype", "quantize"),
    [
        *((name, *precision) for name in EVERY_PART for precision in PRECISIONS),
        *((name, torch.float32, "int8") for name in NEW_FAMILIES if name not in EVERY_PART),
    ],
)
def test_logits_do_not_depend_on_widths_rows_rejections_or_threads(name, dtype, quantize):
    model, dice = build(name).to(dtype), random.Random(name + quantize)
    texts = [text(length, seed) for seed, length in enumerate((200, 137, 65))]
    alone = start(model, quantize)
    expected = [read(alone, ids, 1) for ids in texts]

    runner = start(model, quantize, threads=dice.choice([2, 3, 5]), rows=3, capacity=1024)
    slots, compared = [0, 0, 0], 0
    while rows := [row for row in range(3) if slots[row] < len(texts[row])]:
        windows, kept = [], []
        for row in dice.sample(rows, dice.randint(1, len(rows))):
            right = texts[row][slots[row] :][: dice.choice([1, 2, 3, 5, 7, 9, 16, 55])]
            tokens = right + text(dice.choice([0, 0, 1, 9]), seed=slots[row])  # drafts to be rejected
            wanted = dice.randint(0, min(len(tokens), 16))
            drafts = min(len(tokens) - len(right) + dice.choice([0, 1, 6]), slots[row] + len(tokens))
            windows.append(Window(row, slots[row], tokens, wanted, drafts=drafts))
            kept.append(len(right))
        pieces = runner.step(windows).split([window.wanted for window in windows])
        for (row, at, tokens, wanted, *_), count, logits in zip(windows, kept, pieces, strict=True):
            right = expected[row][at + len(tokens) - wanted : at + count]
            assert torch.equal(logits[: len(right)], right)
            slots[row], compared = at + count, compared + len(right)
    assert compared > 20


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("name", EVERY_PART)
@pytest.mark.parametrize("first", [0, 60], ids=["at the start", "across a page's edge"])
def test_a_second_choice_gets_the_logits_of_its_own_text_and_leaves_no_trace(name, quantize, first):
    model, ids = build(name), text(first + 12)
    alone, runner = start(model, quantize), start(model, quantize, threads=3, rows=2)
    seconds = [(first + depth, token) for depth, token in [(0, 9), (1, 9), (3, 7), (4, 8), (4, 9), (7, 1)]]
    expected = [read(alone, [*ids[:slot], token])[-1:] for slot, token in seconds]
    straight = read(alone, ids)
    for beside, drafts in [(1, 7), (57, 0), (60, 3)]:  # a wide neighbour spreads the window over two passes
        read(runner, text(9, seed=1) if not first else ids[:first])
        window = Window(0, first, ids[first : first + 8], 6, runner_ups=seconds, drafts=drafts)
        logits = runner.step([Window(1, 0, text(beside), 0), window])
        assert torch.equal(logits, torch.cat([straight[first + 2 : first + 8], *expected]))
        assert torch.equal(read(runner, ids, begin=first + 8), straight[first + 8 :])


@pytest.mark.parametrize("second", [(1, 5), (4, 5), (2, -1), (2, 10**6)])
def test_a_second_choice_outside_its_window_or_the_vocabulary_is_refused(second):
    with pytest.raises(ValueError, match=r"runner-up|vocabulary"):
        start(build("smollm2")).step([Window(0, 2, [1, 2], 1, runner_ups=[second])])


def test_long_rope_follows_each_window_alone():
    model, short, long = build("phi-4-mini"), text(10), text(70)
    runner = start(model, rows=2)
    expected = torch.cat([read(runner, short), read(runner, long)[:10]])
    assert runner.traits.rope_switch == 64
    assert torch.equal(runner.step([Window(0, 0, short, 10), Window(1, 0, long[:10], 10, long=True)]), expected)
    assert not torch.equal(expected[:10], expected[10:])


@pytest.mark.parametrize("name", ["llama-3", "qwen3_5_moe", "gpt_oss"])
def test_overflow_in_a_rejected_draft_does_not_reach_the_text(name):
    model, ids = build(name), text(20)
    model.model.embed_tokens.weight[300] = torch.nan
    runner = start(model)
    expected = read(runner, ids)
    assert torch.equal(runner.step([Window(0, 0, [*ids[:5], 300, 300], 7, drafts=2)])[:5], expected[:5])
    assert torch.equal(read(runner, ids, 1, begin=5), expected[5:])


def test_logits_belong_to_the_caller():
    runner = start(build("smollm2"))
    logits = runner.step([Window(0, 0, [1, 2], 2)])
    before = logits.clone()
    runner.step([Window(0, 0, [3, 4], 2)])
    assert torch.equal(logits, before)
