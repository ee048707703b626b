"""transformers' own arguments for trained drafters."""

import pytest
import torch
import transformers

import gaudi_spec
from gaudi_spec.errors import InputError
from tests.support import drafters
from tests.support.random_drafters import drafts_of, same_drafts

PROMPTS = [list(range(30, 53)), [7, 8, 9]]
INPUTS = {"input_ids": torch.tensor(PROMPTS[:1]), "max_new_tokens": 8, "do_sample": False, "eos_token_id": None}


def _loaded(name, folder):
    case = drafters.CASES[name](folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(case.target)
    if name == "mtp":
        return case, model, {"use_mtp": True}
    if name in ("gemma4", "pard2"):
        return case, model, {"assistant_model": transformers.AutoModelForCausalLM.from_pretrained(case.assistant)}
    assistant = transformers.MuseGlimmerAssistantModel.from_pretrained(case.assistant)
    return case, model, {"assistant_model": assistant, "speculation_type": "dflash"}


@pytest.mark.parametrize(
    ("name", "runner"), [("mtp", "native"), ("gemma4", "native"), ("dflash-muse", "torch"), ("pard2", "native")]
)
def test_they_give_the_drafts_of_load_and_the_models_own_text(name, runner, tmp_path):
    case, model, arguments = _loaded(name, tmp_path)
    expected = model.generate(**INPUTS)
    gaudi_spec.adapt(model, runner=runner)
    for drafting in ({}, arguments, {}, arguments):
        assert torch.equal(model.generate(**INPUTS, **drafting, num_assistant_tokens=3), expected)
        assert (model.engine.assistant is not None) == bool(drafting)
    loaded = gaudi_spec.load(case.target, case.assistant, runner=runner)
    assert same_drafts(drafts_of(model.engine, PROMPTS)[1], drafts_of(loaded, PROMPTS)[1])


def test_a_drafter_follows_its_target_through_a_change_of_weights(tmp_path):
    _, model, arguments = _loaded("dflash-muse", tmp_path)
    gaudi_spec.adapt(model, arguments["assistant_model"], runner="torch").generate(**INPUTS)
    first = model.engine.assistant
    with torch.no_grad():
        model.lm_head.weight.neg_()
    assert torch.equal(model.generate(**INPUTS), transformers.GenerationMixin.generate(model, **INPUTS))
    assert model.engine.assistant is not first and model.engine.assistant.target is model.engine.target


def test_arguments_that_cannot_be_honoured_are_refused(tmp_path):
    _, model, arguments = _loaded("dflash-muse", tmp_path / "dflash")
    case, other, _ = _loaded("mtp", tmp_path / "mtp")
    drafters.rewrite(case.target, tensors=lambda stored: {k: v for k, v in stored.items() if "mtp" not in k})
    for target, wrong, message in (
        (model, {"speculation_type": "dflash"}, "needs a DFlash drafter"),
        (model, arguments | {"use_mtp": True}, "Drop it, or assistant_model"),
        (other, arguments, "cannot draft for this target"),
        (other, {"use_mtp": True}, "saved without its mtp"),
    ):
        with pytest.raises(InputError, match=message):
            gaudi_spec.adapt(target).generate(**INPUTS, **wrong)
