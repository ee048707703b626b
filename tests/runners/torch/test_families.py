"""Each family over slots, against transformers' own uncached logits."""

import random

import pytest
import torch

from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.backend import TorchBackend
from gaudi_spec.runners.torch.support import TESTED_FAMILIES
from tests.support.families import TORCH_FAMILIES
from tests.support.slots import FAMILIES, check_against, family_model, fixed_runner

pytestmark = pytest.mark.both_envs


def test_every_family_that_skips_the_self_check_is_tested_here():
    assert {family for family, _ in (*FAMILIES.values(), *TORCH_FAMILIES.values())} >= TESTED_FAMILIES


@pytest.mark.parametrize("name", FAMILIES)
def test_uneven_rows_give_transformers_logits_after_rollbacks_and_past_the_sliding_window(name):
    model = family_model(name)
    check_against(model, TorchBackend().from_model(model, LoadOptions(), "none"), random.Random(1))


@pytest.mark.parametrize("name", FAMILIES)
def test_fixed_shapes_with_eager_attention_give_the_same_logits(name):
    model = family_model(name, attn_implementation="eager")
    check_against(model, fixed_runner(model), random.Random(2))


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "phi3-longrope"])
def test_the_users_model_is_left_as_it_was(name):
    model = family_model(name)
    ids = torch.tensor([[5, 6, 7, 8]])

    def state():
        text = model.generate(ids, max_new_tokens=6, do_sample=False, pad_token_id=0).tolist()
        return text, model(ids).logits.tolist(), model.config._attn_implementation, [*map(type, model.modules())]

    before = state()
    TorchBackend().from_model(model, LoadOptions(), "none").reserve(2, 32)
    assert state() == before
