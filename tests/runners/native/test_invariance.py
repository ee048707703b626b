"""A token's logits depend on the tokens before it and on nothing else, bit for bit."""

import random

import pytest
import torch

from gaudi_spec.runners.base import Path, Window
from tests.runners.native.rig import build, read, start, text
from tests.support.families import NEW_FAMILIES
from tests.support.trees import read_trees

PRECISIONS = [(torch.float32, "none"), (torch.bfloat16, "none"), (torch.float16, "none")]
PRECISIONS += [(torch.float32, "int8"), (torch.float32, "int4")]
EVERY_PART = ["smollm2", "dynamic", "mistral", "gemma-3", "gpt2", "qwen3_5_moe", "gemma4-e2b", "lfm3", "gpt_oss"]
LATER_PARTS = ["qwen4-ngrams", "nemotron_h", "granite4-h"]


@pytest.mark.parametrize(
    ("name", "dtype", "quantize"),
    [
        *((name, *precision) for name in EVERY_PART for precision in PRECISIONS),
        *((name, torch.float32, "int8") for name in (*NEW_FAMILIES, *LATER_PARTS) if name not in EVERY_PART),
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
@pytest.mark.parametrize("name", EVERY_PART + LATER_PARTS)
def test_a_node_of_a_tree_gets_the_logits_of_its_own_text_and_only_the_kept_path_leaves_a_trace(name, quantize):
    """Three rows' trees take two passes, cross the edges of pages, and go around a sliding layer's ring."""
    model, texts = build(name), [text(length, seed) for seed, length in enumerate((200, 137, 65))]
    alone, runner = start(model, quantize, capacity=1024), start(model, quantize, threads=3, rows=3, capacity=1024)
    known = {tuple(ids[:end]): line for ids in texts for end, line in enumerate(read(alone, ids), 1)}

    def logits_after(ids):
        return known[tuple(ids)] if tuple(ids) in known else read(alone, ids)[-1]

    def same(got, expected):
        assert torch.equal(got, expected)

    read_trees(runner, texts, random.Random(name + quantize), [0, 0, 0], logits_after, same)


@pytest.mark.parametrize(("parents", "drafts"), [([-1, 1], 2), ([-1, -2], 2), ([-1], 2), ([-1] * 32, 32)])
def test_a_window_that_is_no_tree_is_refused(parents, drafts):
    with pytest.raises(ValueError, match="draft"):
        start(build("smollm2")).step([Window(0, 0, [1] * 40, 1, parents=parents, drafts=drafts)])


@pytest.mark.parametrize("path", [Path(1, 3, [2]), Path(0, -1, [2]), Path(0, 10**6, [2]), Path(0, 3, [31])])
def test_a_path_outside_the_cache_is_refused(path):
    with pytest.raises(ValueError, match="cannot hold"):
        start(build("smollm2")).keep([path])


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
