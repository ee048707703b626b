"""The planner with a drafter whose one step gives a whole block, on a make-believe clock."""

import random

import pytest
import torch

from gaudi_spec.engine.engine import Engine
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.models.trained.dialects import read_drafter
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.runners.trained import Blocks, TrainedRunner
from tests.support.drafters import LAYER
from tests.support.tiny import tiny_model
from tests.support.toy import Clock, ToyRunner, table

VOCABULARY, PROMPT = 50, [3, 1, 4, 1, 5] * 40


class ToyBlocks(ToyRunner, TrainedRunner):
    """Each draft is right by chance, and it is confident of just those, unless it always `bluffs`."""

    def __init__(self, acceptance, seconds, bluffs=False):
        clock = Clock()
        super().__init__(table(VOCABULARY), clock=clock, cost=lambda size: 0.002 * size)
        keys = LAYER | {"num_hidden_layers": 1, "dflash_config": {"block_size": 16, "mask_token_id": 0}}
        spec = read_drafter("toy", keys, tiny_model(vocab_size=VOCABULARY).config)
        TrainedRunner.__init__(self, spec, DrafterTensors("toy", spec, {}))
        self.target = ToyRunner(table(VOCABULARY), clock=clock, cost=lambda size: 1 + 0.12 * (size - 1))
        self.weight_bytes, self.prefill_bytes = 130_000, 6_000
        self._acceptance, self._seconds, self._bluffs, self._dice = acceptance, seconds, bluffs, random.Random(0)

    def draft_blocks(self, windows, sizes):
        drafts = max(sizes)
        self.step(windows)
        self.clock.now += self._seconds
        logits = torch.zeros(len(windows), drafts, VOCABULARY)
        for block, window in zip(logits, windows, strict=True):
            for scores, token in zip(block, self.greedy(self.cache[window.row][: window.end], drafts), strict=True):
                right = self._dice.random() < self._acceptance
                scores[token if right else token - 1] = 9 if right or self._bluffs else 1
        return Blocks(logits, torch.zeros(len(windows), drafts, 1))


def decode(drafter, count):
    """The speed-up of decoding, and the engine."""
    engine = Engine(drafter.target, PromptEncoder(None, 8192, ()), drafter, clock=drafter.clock)
    answer = engine.generate(PROMPT, max_new_tokens=count, ignore_eos=True, prompt_lookup=False)
    assert answer.token_ids == drafter.greedy(PROMPT, count)
    return (count - 1) / answer.decoding_seconds, engine


def test_a_block_is_priced_as_one_step_and_cut_where_its_confidence_ends():
    # At best a round gives 4.16 tokens, for 0.3 + 1 + 0.12 * 3.16 steps: 2.48x.
    speedup, engine = decode(ToyBlocks(acceptance=0.8, seconds=0.3), 400)
    assert speedup > 2.3 and engine.statistics.acceptance > 0.9
    assert engine.advice() is None


@pytest.mark.parametrize("bluffs", [False, True])
def test_a_useless_block_drafter_costs_little(bluffs):
    speedup, engine = decode(ToyBlocks(acceptance=0, seconds=0.3, bluffs=bluffs), 256)
    assert speedup > 0.97
    assert engine.advice()
