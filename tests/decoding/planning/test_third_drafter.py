"""Drafters that the planner has never heard of."""

import pytest

from gaudi_spec.decoding.drafter import Drafter, ModelDrafter
from gaudi_spec.engine.engine import Engine
from tests.support.toy import ToyRunner, table, toy_pair

PROMPT = [3, 1, 4, 1, 5]


class Oracle(Drafter):
    """Reads the table of a model."""

    origin = "oracle"

    def __init__(self, model):
        self.model, self.calls = model, 0

    def grow(self, nodes, depth):
        self.calls += 1
        for node in nodes:
            (token,) = self.model.greedy([*node.row.ids, *node.path], 1)
            node.add(token, self, confidence=0.7)


class SlowOracle(Oracle, ModelDrafter):
    def __init__(self, model, clock):
        super().__init__(model)
        self.runner, self.clock = model, clock

    def grow(self, nodes, depth):
        self.clock.now += self.runner.cost(1)
        super().grow(nodes, depth)


def decode(seed, seconds, assisted):
    pair, model = toy_pair(noise=0.6), ToyRunner(table(50, seed), cost=lambda _: seconds)
    pair.target.cost = lambda size: max(1, size / 12)
    oracle = SlowOracle(model, pair.target.clock) if seconds else Oracle(model)
    assistant = pair.assistant if assisted else None
    engine = Engine(pair.target, pair.prompts, assistant, clock=pair.target.clock, drafters=[oracle])
    tokens = list(engine.stream(PROMPT, max_new_tokens=400, prompt_lookup=False))
    assert [token.id for token in tokens] == pair.target.greedy(PROMPT, 400)
    return [token.origin for token in tokens], oracle.calls


@pytest.mark.parametrize(("seconds", "assisted"), [(0, True), (0.1, False)], ids=["free", "paid"])
def test_a_good_drafter_is_used(seconds, assisted):
    origins, _ = decode(0, seconds, assisted)
    assert origins.count("oracle") > 250 and origins.count("target") < 60


def test_a_wrong_one_that_costs_time_is_left_idle_beside_the_assistant():
    origins, calls = decode(1, 0.1, assisted=True)
    assert origins.count("assistant") > 150 and calls < 40
