"""Drafters that the pacer has never heard of."""

import pytest

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.drafter import Calibration, Drafter, Proposal
from gaudi_spec.engine.engine import Engine
from tests.support.toy import ToyRunner, table, toy_pair

PROMPT = [3, 1, 4, 1, 5]


class Oracle(Drafter):
    """Drafts a whole block in one step, from the table of a model."""

    calibration = Calibration(grade=lambda _: 0, priors=[0.7])

    def __init__(self, seed, clock, seconds):
        self.model, self.clock, self.seconds, self.calls = (
            ToyRunner(table(50, seed), cost=lambda _: seconds),
            clock,
            seconds,
            0,
        )
        self.runner = self.model if seconds else None

    def propose(self, rows, budget):
        self.clock.now += self.seconds
        self.calls += 1
        blocks = [self.model.greedy(row.ids, length) for row, length in zip(rows, budget.lengths, strict=True)]
        return Proposal([Draft("oracle", block, [1.0] * len(block)) for block in blocks], steps=1)


def decode(seed, seconds):
    pair = toy_pair(noise=0.6)
    oracle = Oracle(seed, pair.target.clock, seconds)
    engine = Engine(pair.target, pair.prompts, pair.assistant, clock=pair.target.clock, drafters=[oracle])
    tokens = list(engine.stream(PROMPT, max_new_tokens=600, prompt_lookup=False))
    assert [token.id for token in tokens] == pair.target.greedy(PROMPT, 600)
    return [token.origin for token in tokens], oracle.calls


@pytest.mark.parametrize("seconds", [0, 0.1], ids=["free", "paid"])
def test_a_better_drafter_takes_over_from_the_assistant(seconds):
    origins, _ = decode(0, seconds)
    assert origins.count("oracle") > 450


def test_a_wrong_one_that_costs_time_is_left_idle_beside_it():
    origins, calls = decode(1, 0.1)
    assert origins.count("assistant") > 200 and calls < 50
