"""Drafters that the planner has never heard of."""

import pytest

from gaudi_spec.decoding.draft import Draft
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


@pytest.mark.parametrize("stray", [-3, 50])
def test_a_guess_outside_the_vocabulary_is_merely_wrong(stray):
    class Stray(Drafter):
        def grow(self, nodes, depth):
            for node in nodes:
                node.add(stray, self, confidence=0.9)

    pair = toy_pair()
    engine = Engine(pair.target, pair.prompts, drafters=[Stray()])
    answer = engine.generate(PROMPT, max_new_tokens=9, num_assistant_tokens=3)
    assert answer.token_ids == pair.target.greedy(PROMPT, 9) and not answer.drafted


class Useless(Drafter):
    """It takes time, though it claims to be free."""

    def __init__(self, clock):
        self.clock, self.depths = clock, set()

    def room(self, row):
        return 2

    def grow(self, nodes, depth):
        self.clock.now += 0.05
        for node in nodes:
            self.depths.add(len(node.path))
            node.add(0, self, confidence=0.9)


def test_planning_rests_while_it_finds_nothing_and_a_drafter_is_not_asked_past_its_room():
    pair = toy_pair()
    pair.target.cost = lambda size: 1 + (size - 1) / 5
    useless = Useless(pair.target.clock)
    engine = Engine(pair.target, pair.prompts, clock=pair.target.clock, drafters=[useless])
    assert engine.generate(PROMPT, max_new_tokens=500).decoding_seconds < 1.015 * 499
    assert useless.depths == {0, 1}


class Chain(SlowOracle):
    whole_branch = True

    def grow(self, nodes, depth):
        for node in nodes:
            node.tree.graft(Draft([3], [0.9]), self, depth)


def test_a_second_model_leaves_a_sampled_draft_alone():
    """A sibling, or a draft that lost its distribution, would bias the rejection rule."""
    job = {"do_sample": True, "acceptance": "rejection", "seed": 0, "num_assistant_tokens": 1}
    pair, other = toy_pair(vocab_size=4), toy_pair(vocab_size=4)
    second = Chain(ToyRunner(table(4), cost=lambda _: 0.01), pair.target.clock)
    engine = Engine(pair.target, pair.prompts, pair.assistant, clock=pair.target.clock, drafters=[second])
    assert engine.generate([1], **job).token_ids == other.generate([1], **job).token_ids
