"""`adapt` in a process that optimum-habana has patched."""

import pytest
import torch
import transformers

import gaudi_spec
from gaudi_spec.gaudi.classes import adapt_transformers
from gaudi_spec.mixin.attach import from_engine
from tests.support.tiny import greedy_reference

pytestmark = pytest.mark.gaudi_env
PROMPTS = [[5, 6, 7, 8], [9, 10]]
LENGTH = 8


@pytest.fixture
def inputs():
    ids = torch.tensor([PROMPTS[0], [0, 0, *PROMPTS[1]]])
    return {"input_ids": ids.to("hpu"), "attention_mask": (ids > 0).long().to("hpu"), "pad_token_id": 0}


@pytest.fixture
def pair(checkpoint):
    """A target and an assistant, loaded as optimum-habana's users load them."""
    adapt_transformers()
    import habana_frameworks.torch.core  # noqa: F401

    folders = [checkpoint("llama", noise)[0] for noise in (0.0, 0.08)]
    return [
        transformers.AutoModelForCausalLM.from_pretrained(one, attn_implementation="eager").to("hpu") for one in folders
    ]


@pytest.fixture
def expected(checkpoint):
    return [greedy_reference(checkpoint("llama")[1], prompt, LENGTH) for prompt in PROMPTS]


def test_adapted_model_is_a_gaudi_generation_mixin_that_drafts_in_graphs(pair, inputs, expected):
    from optimum.habana.transformers.generation import GaudiGenerationMixin

    model, times = gaudi_spec.adapt(pair[0]), []
    theirs = {"lazy_mode": True, "hpu_graphs": True, "ignore_eos": True, "iteration_times": times, "trim_logits": True}
    sequences = model.generate(
        **inputs, **theirs, max_new_tokens=LENGTH, assistant_model=pair[1], num_assistant_tokens=3
    )
    assert isinstance(model, GaudiGenerationMixin)
    assert isinstance(from_engine(model.engine), GaudiGenerationMixin)
    assert (sequences.device.type, sequences[:, 4:].tolist(), len(times)) == ("hpu", expected, LENGTH)
    assert "HPU graphs, optimum-habana's class" in model.engine.target.description
    assert model.engine.statistics.accepted > 0


def test_patched_criteria_stop_rows_and_static_shapes_keep_the_length(pair, inputs, expected):
    criteria = transformers.StoppingCriteriaList([transformers.EosTokenCriteria(expected[0][2])])
    sequences = gaudi_spec.adapt(*pair).generate(
        **inputs, max_new_tokens=LENGTH, max_time=600, stopping_criteria=criteria
    )
    assert sequences[0, 4:].tolist() == expected[0][:3] + [0] * (LENGTH - 3)
    assert sequences[1, 4:7].tolist() == expected[1][:3]


@pytest.mark.parametrize(
    "arguments",
    [{"logits_processor": [lambda input_ids, scores: -scores]}, {}],
    ids=["own processor", "nothing drafts"],
)
def test_optimum_habanas_generate_takes_the_rest_and_works_after_our_loop(pair, inputs, arguments):
    model, assistant = pair
    arguments = {**inputs, **arguments, "max_new_tokens": LENGTH, "lazy_mode": True, "ignore_eos": True}
    before = model.generate(**arguments).tolist()
    gaudi_spec.adapt(model).generate(**inputs, max_new_tokens=3, assistant_model=assistant)
    assert (
        model.generate(**arguments, assistant_model=assistant if "logits_processor" in arguments else None).tolist()
        == before
    )
    assert model.engine.statistics.requests == 2
