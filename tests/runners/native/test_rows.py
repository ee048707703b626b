"""Where a row can go on from, when its layers forget: drafts, checkpoints and copied prefixes."""

import random

import pytest
import torch

from gaudi_spec.runners.base import Window
from gaudi_spec.runners.native import library
from tests.runners.native.rig import build, read, start, text

IDS = text(400)
FORGETFUL = ["qwen3_5", "lfm2", "gemma4-e2b"]


def begin(name, rows=2):
    runner = start(build(name, max_position_embeddings=4096), "int8", rows=rows, capacity=1024)
    assert runner.traits.checkpoints
    return runner


def read_to(runner, *checkpoints, row=0, at=0):
    for end in checkpoints:
        read(runner, IDS[: end - 1], row=row, begin=at)
        runner.step([Window(row, end - 1, IDS[end - 1 : end], 0, checkpoint=True)])
        at = end


@pytest.mark.parametrize("name", [*FORGETFUL, "llama-3"])
def test_a_window_where_the_row_cannot_go_on_is_refused_and_spoils_nothing(name):
    runner = start(build(name, max_position_embeddings=4096), rows=2, capacity=1024)
    expected = read(runner, IDS[:310])
    read(runner, IDS[:300])
    for slot in (301, 100) if runner.traits.checkpoints else (301,):
        with pytest.raises(ValueError, match="cannot go on"):
            runner.step([Window(1, 0, [1], 1), Window(0, slot, [1], 1)])
    with pytest.raises(ValueError, match="cannot copy"):
        runner.copy_prefix(0, 1, 301)
    assert torch.equal(read(runner, IDS[:310], begin=300), expected[300:])


def test_drafts_cannot_reach_back_into_what_was_kept():
    runner = begin("qwen3_5")
    read(runner, IDS[:20])
    runner.step([Window(0, 20, [1], 1, drafts=10)])
    with pytest.raises(ValueError, match="cannot go on"):
        runner.step([Window(0, 19, [1], 1)])


def test_a_row_keeps_its_first_checkpoint_and_the_latest_three():
    runner = begin("qwen3_5")
    read_to(runner, 10, 20, 30, 40, 50, 60)
    read(runner, IDS[:70], begin=60)
    lengths = (9, 10, 39, 40, 55, 69, 70, 99)
    assert [runner.reusable(0, length) for length in lengths] == [0, 10, 10, 40, 50, 60, 70, 70]
    runner.copy_prefix(0, 1, 50)
    read(runner, IDS[:70], row=1, begin=50)
    assert [runner.reusable(1, length) for length in (49, 69)] == [0, 50]
    runner.copy_prefix(0, 0, 40)
    assert [runner.reusable(0, length) for length in (39, 99)] == [10, 40]
    read(runner, text(30, seed=1))
    assert runner.reusable(0, 29) == 0


@pytest.mark.parametrize("name", FORGETFUL)
def test_whatever_is_called_reusable_gives_the_bits_of_a_fresh_reading(name):
    runner, alone, dice = begin(name, rows=3), begin(name), random.Random(0)
    texts, reused = [[], [], []], 0
    for turn in range(40):
        source, row = dice.randrange(3), dice.randrange(3)
        length = runner.reusable(source, len(texts[source]) - dice.choice([0, 3, 40, 150]) if texts[source] else 0)
        if length:
            runner.copy_prefix(source, row, length)
        ids, reused = texts[source][:length], reused + (length > 0)
        for piece in range(dice.randint(1, 3) if length < 500 else 1):
            tokens, checkpoint = text(dice.choice([4, 20, 64]), seed=3 * turn + piece), dice.random() < 0.5
            drafts = 0 if checkpoint else dice.randrange(5)
            logits = runner.step([Window(row, len(ids), tokens, 1, drafts=drafts, checkpoint=checkpoint)])
            ids = ids + tokens
        texts[row] = ids
        for at in range(0, len(ids), 64):
            expected = alone.step([Window(0, at, ids[at : at + 64], 1)])
        assert torch.equal(logits, expected)
    assert reused > 15


def test_a_sliding_layer_keeps_its_window_and_its_checkpoints_however_long_the_text():
    runner = start(build("mixtral", max_position_embeddings=1 << 17))
    assert runner.cache_bytes(1, 1 << 17) == runner.cache_bytes(1, 1024) == 5 * runner.cache_bytes(1, 128)
    assert not start(build("mixtral")).traits.checkpoints


def test_a_sliding_row_is_reusable_anywhere_until_its_ring_wraps():
    runner = begin("gemma4-e2b")
    read_to(runner, 100)
    assert runner.reusable(0, 37) == 37
    read(runner, IDS, begin=100)
    assert [runner.reusable(0, length) for length in (37, 200, 390)] == [37, 100, 390]


def test_an_interrupted_step_leaves_a_recurrent_row_its_checkpoints(monkeypatch):
    runner = begin("qwen3_5")
    expected, replay = read(runner, IDS[:40]), runner._library._c.replay
    read_to(runner, 10)
    read(runner, IDS[:20], begin=10)

    def interrupted(ops, done, *rest):
        if done > len(ops) / 3:
            raise KeyboardInterrupt
        return replay(ops, done, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(library, "_SEGMENT_SECONDS", 0)
        patch.setattr(runner._library._c, "replay", interrupted)
        read(runner, IDS[:40], begin=20)
    with pytest.raises(ValueError, match="cannot go on"):
        read(runner, IDS[:40], begin=20)
    assert runner.reusable(0, 20) == 10
    runner.copy_prefix(0, 0, 10)
    assert torch.equal(read(runner, IDS[:40], begin=10), expected[10:])
