"""What a trained drafter's config says, where no oracle here can save that dialect."""

from types import SimpleNamespace

import pytest

from gaudi_spec.models.config import rope_parameters
from gaudi_spec.models.trained.dialects import is_trained_drafter, read_drafter
from gaudi_spec.models.trained.spec import FINAL, Sight
from tests.support.drafters import LAYER

pytestmark = pytest.mark.both_envs

TARGET = SimpleNamespace(model_type="qwen3", num_hidden_layers=36, hidden_size=64, vocab_size=320)
DFLASH = LAYER | {"num_hidden_layers": 5, "dflash_config": {"block_size": 16, "mask_token_id": 3}}


def test_an_ordinary_model_is_no_drafter():
    assert not is_trained_drafter(LAYER | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]})
    assert not is_trained_drafter({"model_type": "eagle_chat", "architectures": ["Eagle2ChatModel"]})


def test_default_taps_are_those_published_for_qwen3_8b():
    assert read_drafter("d", DFLASH, TARGET).taps == (2, 10, 18, 26, 34)
    assert read_drafter("d", LAYER | {"num_hidden_layers": 1, "draft_vocab_size": 100}, TARGET).taps == (2, 18, 33)


def test_the_last_layers_output_is_normed_as_in_transformers():
    assert read_drafter("d", DFLASH | {"target_layer_ids": [0, 35]}, TARGET).taps == (1, FINAL)


def test_z_labs_sliding_layers_are_causal_unless_it_says_otherwise():
    keys = DFLASH | {"layer_types": ["sliding_attention"] * 4 + ["full_attention"], "sliding_window": 99}
    assert read_drafter("d", keys, TARGET).sights[3:] == (Sight(99), Sight(both_ways=True))
    assert read_drafter("d", keys | {"is_causal": False}, TARGET).sights[0] == Sight(99, both_ways=True)


@pytest.mark.parametrize(
    "rope", [{"rope_theta": 5e5}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}]
)
def test_rope_is_read_whichever_transformers_saved_it(rope):
    config = read_drafter("d", DFLASH | rope, TARGET).config
    assert (rope_parameters(config).get("rope_theta") or config.rope_theta) == 5e5
