"""The language model of a multimodal wrapper, by the wrapper's name or from the loaded wrapper."""

import json

import pytest
import torch
import transformers

import gaudi_spec
from gaudi_spec.errors import InputError
from gaudi_spec.runners.native.families import FAMILIES
from tests.support.tiny import greedy_reference
from tests.support.wrappers import WRAPPERS, save, wrapper

EVERY = [pytest.param(name, marks=[pytest.mark.both_envs] * (name in ("mistral3", "gemma3"))) for name in WRAPPERS]
PROMPT = [5, 6, 7, 40, 41, 42, 43, 9, 10, 11, 12, 13, 14]


def tokens(engine):
    return engine.generate(PROMPT, max_new_tokens=8, ignore_eos=True, prompt_lookup=True).token_ids


@pytest.mark.parametrize("family", EVERY)
def test_a_wrappers_name_gives_its_text_without_the_vision_weights(tmp_path, family):
    model = wrapper(family)
    expected = greedy_reference(model, PROMPT, 8)
    assert len(set(expected)) > 2
    on_torch = gaudi_spec.load(save(model, tmp_path), runner="torch", device="cpu")
    assert tokens(on_torch) == expected
    assert not [name for name, _ in on_torch.target.model.named_parameters() if "vis" in name]
    if on_torch.target.model.config.model_type in FAMILIES:
        assert tokens(gaudi_spec.load(tmp_path, runner="native")) == expected


@pytest.mark.parametrize("family", EVERY)
def test_an_adapted_wrapper_decodes_text_in_the_loop(family):
    model, ids = wrapper(family), torch.tensor([PROMPT])
    expected = greedy_reference(model, PROMPT, 8)
    output = gaudi_spec.adapt(model).generate(ids, token_type_ids=0 * ids, max_new_tokens=8, prompt_lookup=True)
    assert output[0, len(PROMPT) :].tolist() == expected
    assert model.engine.runner_name == "native" or family not in ("mistral3", "qwen3_vl", "gemma3")


def test_experts_that_are_stored_inputs_first_are_turned(tmp_path):
    model = wrapper("qwen3_vl_moe")
    weights = {name: w.transpose(1, 2) if "experts" in name else w for name, w in model.state_dict().items()}
    (save(model, tmp_path) / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert tokens(gaudi_spec.load(tmp_path, device="cpu")) == greedy_reference(model, PROMPT, 8)


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_an_adapter_trained_on_the_wrapper_applies(tmp_path, runner):
    import peft

    model = wrapper("mistral3")
    base, plain = save(model, tmp_path / "base"), greedy_reference(model, PROMPT, 8)
    config = peft.LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "lora")  # the vision tower has such layers too
    engine = gaudi_spec.load(base, peft_model=tmp_path / "lora", runner=runner, device="cpu")
    assert tokens(engine) == greedy_reference(adapted, PROMPT, 8) != plain


def test_the_processors_chat_template_is_used(tmp_path):
    (save(wrapper("mistral3"), tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "fox{{ messages[0].content }}"}))
    engine = gaudi_spec.load(tmp_path, device="cpu")
    assert engine.tokenizer.decode(engine.generate("!", chat=True, max_new_tokens=1).prompt_ids) == "fox!"


def test_an_image_goes_to_the_wrapper_and_is_refused_by_a_text_model():
    model = wrapper("llava", image_token_index=3)
    inputs = {"input_ids": torch.tensor([[3] * 49 + PROMPT]), "pixel_values": torch.randn(1, 3, 224, 224)}
    expected = model.generate(**inputs, max_new_tokens=3)
    assert torch.equal(gaudi_spec.adapt(model).generate(**inputs, max_new_tokens=3), expected)
    text_only = gaudi_spec.adapt(transformers.LlamaForCausalLM(model.config.text_config))
    with pytest.raises(InputError, match=r"reads only text.*pixel_values"):
        text_only.generate(**inputs, max_new_tokens=3)


def test_an_engine_refuses_an_image_as_a_keyword_and_in_a_processors_output(tiny_target):
    engine, image = gaudi_spec.load(tiny_target), {"pixel_values": torch.zeros(1, 3, 8, 8)}
    for prompt, keywords in ((PROMPT, image), ({"input_ids": [PROMPT], **image}, {})):
        with pytest.raises(InputError, match="reads only text"):
            engine.generate(prompt, **keywords)
