"""The general runner on the stand-in, with transformers 5."""

import pytest

import gaudi_spec
from tests.gaudi.on_card.models import PROMPTS
from tests.support.zoo import own_text, zoo_checkpoint, zoo_model


@pytest.mark.parametrize("family", ["nemotron_h", "kimi_linear"])
def test_a_family_outside_the_torch_runner_gets_drafts_and_its_own_text_in_a_batch(tmp_path, family):
    model, prompts = zoo_model(family), [[5, 6, 7] * 6, PROMPTS[1]]
    engine = gaudi_spec.load(zoo_checkpoint(tmp_path, model))
    assert engine.runner_name == "general"
    answers = engine.generate(
        prompts, batch_size=2, max_new_tokens=6, ignore_eos=True, prompt_lookup=True, num_assistant_tokens=3
    )
    assert [answer.token_ids for answer in answers] == [own_text(model, prompt, 6)[0] for prompt in prompts]
    assert engine.target.traits.drafts, engine.target.why_no_drafts
