"""The store of prefixes, with a cache on the card."""

import habana_frameworks.torch  # noqa: F401
import pytest
from habana_frameworks import card

from gaudi_spec.prefixes import store
from tests.gaudi.on_card.models import load
from tests.support.families import new_checkpoint
from tests.support.tiny import tiny_checkpoint

JOB = {"max_new_tokens": 5, "ignore_eos": True, "eos_token_ids": [0], "num_assistant_tokens": 0}


@pytest.mark.parametrize(("hybrid", "reused"), [(False, 64), (True, 81)])
def test_a_long_prefix_leaves_the_card_and_comes_back_with_no_new_graph(tmp_path, monkeypatch, hybrid, reused):
    monkeypatch.setattr(store, "_LEAST_FROM_A_CARD", 80)
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    engine = load(new_checkpoint(tmp_path, "qwen3_5", **layers) if hybrid else tiny_checkpoint(tmp_path))
    engine.keep_prefixes(kept := store.PrefixStore(10**8, tmp_path, 10**8))
    engine.reserve(1, 128)
    graphs, long, short = card.counts["graphs"], [*range(10, 90), 0, 3], [*range(100, 166), 0, 3]
    answers = [engine.generate(prompt, **JOB) for prompt in (long, short, long, short)]
    kept.close()
    assert [answer.cached_tokens for answer in answers] == [0, 0, reused, 0]
    assert (answers[2].token_ids, card.counts["graphs"]) == (answers[0].token_ids, graphs)
