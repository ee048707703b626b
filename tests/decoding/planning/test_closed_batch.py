"""A batch of 8 that no further prompt joins, on a make-believe clock. It lasts as long as its slowest row."""

import pytest

from gaudi_spec import Settings
from tests.support.toy import Clock, ToyRunner, table, toy_engine

HARD = 199  # the assistant is wrong about any text that starts with this token
COSTS = {
    "cpu": lambda size: max(1, 0.7 + 0.11 * size),
    "weak cpu": lambda size: max(1, size / 3),
    "roomy": lambda size: 1 + 0.01 * size,
}


class Assistant(ToyRunner):
    def next_logits(self, ids):
        return -super().next_logits(ids) if ids[0] == HARD else super().next_logits(ids)


def over_plain(cost, first=1, length=None, noise=0.05, tokens=128):
    """The batch's time. Its first row starts with `first`, and has this draft length."""

    def elapsed(lengths):
        shared = {"clock": Clock(), "chunk": 64}
        assistant = Assistant(table(200, noise=noise, scale=6), cost=lambda size: 0.08 * COSTS[cost](size), **shared)
        engine = toy_engine(ToyRunner(table(200, scale=6), cost=COSTS[cost], **shared), assistant)
        prompts = [[start, *range(start, 30)] for start in (first, *range(2, 9))]
        settings = [Settings(tokens, prompt_lookup=False, num_assistant_tokens=one) for one in lengths]
        list(engine.run(list(map(engine.prompts.request, prompts, settings)), batch_size=8))
        return engine.target.clock.now

    return elapsed([length, *[None] * 7]) / elapsed([0] * 8)


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("row", [{"length": 0}, {"first": HARD}], ids=["not drafted", "not guessed"])
def test_one_row_that_cannot_be_drafted_does_not_make_the_batch_slower(cost, row):
    assert over_plain(cost, **row) <= 1.02


def test_a_mediocre_assistant_does_not_prefill_eight_prompts_in_vain():
    assert over_plain("cpu", noise=0.25, tokens=64) <= 1.02


def test_drafts_still_shorten_a_batch_that_has_positions_to_spare():
    assert over_plain("roomy") < 0.6
