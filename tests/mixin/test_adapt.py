"""An adapted model is still the model that its owner knows."""

import copy
import json
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

import gaudi_spec
from gaudi_spec.errors import InputError, UnsupportedError
from gaudi_spec.mixin.attach import from_engine
from gaudi_spec.mixin.generate import AssistedGenerationMixin
from tests.support.tiny import greedy_reference, tiny_model, tiny_tokenizer

PROMPT = [40, 41, 42, 43]


def answer(model, **arguments):
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=10, ignore_eos=True, **arguments)[0, 4:].tolist()


def test_adapt_returns_the_model_and_leaves_its_class_alone():
    model = tiny_model()
    original = type(model)
    assert gaudi_spec.adapt(gaudi_spec.adapt(model)) is model
    assert type(model).__bases__ == (AssistedGenerationMixin, original)
    assert original.generate is transformers.GenerationMixin.generate


@pytest.mark.parametrize(("family", "runner"), [("llama", "native"), ("gptj", "torch")])
def test_runner_follows_the_model(family, runner):
    config = {"rotary_dim": 8} if family == "gptj" else {}
    model = gaudi_spec.adapt(tiny_model(family, **config), tiny_model(family, noise=0.05, **config))
    assert answer(model, num_assistant_tokens=3) == greedy_reference(model, PROMPT, 10)
    assert model.engine.target.name == runner
    assert model.engine.statistics.accepted > 0


@pytest.mark.both_envs
def test_weights_that_the_native_runner_cannot_read_go_to_torch():
    model = gaudi_spec.adapt(tiny_model().double())
    assert answer(model) == greedy_reference(model, PROMPT, 10)
    assert model.engine.target.name == "torch"


def test_pipeline(model, reference, assistant, tokenizer):
    prompts = ["The quick brown fox", "Rejected slots"]
    arguments = {"max_new_tokens": 12, "do_sample": False, "batch_size": 2}
    ours = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, assistant_model=assistant)
    theirs = transformers.pipeline("text-generation", model=copy.deepcopy(reference), tokenizer=tokenizer)
    assert ours(prompts, **arguments, num_assistant_tokens=3) == theirs(prompts, **arguments)
    assert model.engine.statistics.accepted > 0


@pytest.mark.both_envs
def test_save_pretrained_writes_an_ordinary_checkpoint(model, reference, assistant, tmp_path):
    gaudi_spec.adapt(model, assistant, runner="torch")
    expected = answer(model)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert model.state_dict().keys() == reference.state_dict().keys()
    assert greedy_reference(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), PROMPT, 10) == expected


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_adapted_and_has_its_own_engine(model, duplicate):
    expected = answer(model)
    twin = duplicate(model)
    assert answer(twin) == expected
    assert twin.engine is not model.engine


@pytest.mark.parametrize("runner", ["auto", "torch"])
def test_changed_weights_are_used(runner):
    model, other = gaudi_spec.adapt(tiny_model(), runner=runner), tiny_model(seed=5)
    before, engine = answer(model), model.engine
    assert answer(model) == before
    assert model.engine is engine
    model.load_state_dict(other.state_dict())
    assert answer(model) == greedy_reference(other, PROMPT, 10) != before


def test_forward_hooks_take_effect():
    model = gaudi_spec.adapt(tiny_model())
    before = answer(model)
    for scale in (-1, 3):
        with model.model.layers[0].mlp.register_forward_hook(lambda _, __, output, scale=scale: scale * output):
            assert answer(model) == greedy_reference(model, PROMPT, 10) != before
    assert answer(model) == before


class Contrary(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = -output.logits
        return output


@pytest.mark.parametrize("change", ["forward", "activation", "subclass"])
def test_changed_modules_take_effect(change):
    model = gaudi_spec.adapt(tiny_model())
    before, mlp = answer(model), model.model.layers[0].mlp
    if change == "forward":
        mlp.forward = torch.neg
    elif change == "activation":
        mlp.act_fn = torch.nn.Tanh()
    else:
        model.__class__ = Contrary
        gaudi_spec.adapt(model)
    assert answer(model) == greedy_reference(model, PROMPT, 10) != before


def test_a_refusal_is_remembered(model, monkeypatch):
    attempts = []

    def refuse(*arguments, **keywords):
        attempts.append(arguments)
        raise UnsupportedError("It failed the self-check.")

    monkeypatch.setattr("gaudi_spec.loading.choose.from_model", refuse)
    for _ in range(2):
        assert model.generate(torch.tensor([PROMPT]), max_new_tokens=2).shape == (1, 6)
    assert len(attempts) == 1


def test_lora_adapter_can_be_switched_off_and_on():
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False)
    model = gaudi_spec.adapt(peft.get_peft_model(tiny_model(), config).eval())
    tuned = greedy_reference(model, PROMPT, 10)
    assert answer(model) == tuned
    with model.disable_adapter():
        assert answer(model) == greedy_reference(tiny_model(), PROMPT, 10) != tuned
    assert answer(model) == tuned
    assert model.engine.target.name == "torch"


def test_an_activated_lora_applies_only_from_its_invocation_on():
    import peft

    if not hasattr(peft.LoraConfig, "alora_invocation_tokens"):
        pytest.skip("this peft has no aLoRA")
    options = {"alora_invocation_tokens": PROMPT[2:], "lora_alpha": 64, "init_lora_weights": False}
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], **options)
    model, arguments = peft.get_peft_model(tiny_model(), config).eval(), {"input_ids": torch.tensor([PROMPT])}
    expected = model.generate(**arguments, max_new_tokens=10)
    output = gaudi_spec.adapt(model, tiny_model()).generate(**arguments, max_new_tokens=10)
    assert torch.equal(output, expected)


def test_assistant_with_another_tokenizer(model, tokenizer):
    other = tiny_tokenizer(
        "Pack my box with five dozen liquor jugs, and sphinx of black quartz, judge my vow. " * 2
        + "zebra mimics wolves while juggling"
    )
    arguments = {"tokenizer": tokenizer, "assistant_tokenizer": other, "num_assistant_tokens": 3}
    assert answer(model, assistant_model=tiny_model(seed=3), **arguments) == greedy_reference(model, PROMPT, 10)
    assert model.engine.assistant is not None


def test_a_recurrent_model_gets_drafts_on_the_general_runner(assistant):
    config = transformers.MambaConfig(vocab_size=320, hidden_size=16, num_hidden_layers=1)
    model = transformers.MambaForCausalLM(config).eval()
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=3)
    assert torch.equal(gaudi_spec.adapt(model, assistant).generate(torch.tensor([PROMPT]), max_new_tokens=3), expected)
    assert model.engine.runner_name == "general" and model.engine.assistant


def test_the_general_runner_checks_an_adapted_model_against_its_own_generate(caplog):
    model, assistant = (gaudi_spec.adapt(tiny_model(seed=seed), runner="general") for seed in (0, 1))
    with caplog.at_level(logging.INFO, "gaudi_spec"):
        assert answer(model, assistant_model=assistant) == greedy_reference(model, PROMPT, 10)
    assert (model.engine.runner_name, model.engine.assistant.name) == ("general", "general")
    assert "own generate" not in caplog.text and assistant.engine is None


@pytest.fixture
def no_general_runner(monkeypatch):
    monkeypatch.setattr(
        "gaudi_spec.runners.general.backend.GeneralBackend.check", mock.Mock(side_effect=UnsupportedError("no"))
    )


@pytest.mark.parametrize("target", ["bloom", "llama"])
def test_the_parent_drafts_where_the_loop_cannot_take_a_model(target, caplog, no_general_runner):
    model, helper, passes = tiny_model(target), tiny_model("bloom"), []
    helper.register_forward_hook(lambda *_: passes.append(1))
    output = gaudi_spec.adapt(model, helper).generate(torch.tensor([PROMPT]), max_new_tokens=10)
    assert output[0, 4:].tolist() == greedy_reference(model, PROMPT, 10)
    assert passes and "without drafts" not in caplog.text


def test_a_call_that_the_parent_cannot_draft_for_is_decoded_and_streamed_once(caplog, no_general_runner):
    model, ids, streams = tiny_model("bloom"), torch.tensor([PROMPT, PROMPT[::-1]]), [mock.Mock(), mock.Mock()]
    expected = model.generate(ids, max_new_tokens=3, streamer=streams[0])
    output = gaudi_spec.adapt(model, tiny_model("bloom")).generate(ids, max_new_tokens=3, streamer=streams[1])
    assert torch.equal(output, expected) and str(streams[0].mock_calls) == str(streams[1].mock_calls)
    assert "without drafts" in caplog.text


def test_an_open_stream_is_not_overwritten_by_a_call_with_another_assistant(assistant):
    model = gaudi_spec.adapt(tiny_model())
    expected = answer(model)
    stream = model.engine.stream(PROMPT, max_new_tokens=10, ignore_eos=True)
    first = next(stream)
    with pytest.raises(gaudi_spec.GaudiSpecError, match="already decoding"):
        model.generate(torch.tensor([[9, 8, 7]]), assistant_model=assistant, max_new_tokens=3)
    assert [token.id for token in (first, *stream)] == expected


def test_threads_take_turns(model):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, [model] * 3)) == [greedy_reference(model, PROMPT, 10)] * 3


def test_a_processor_may_call_generate(model):
    inner = []

    def look_ahead(input_ids, scores):
        inner.append(int(model.generate(input_ids, max_new_tokens=1)[0, -1]))
        return scores

    assert answer(model, logits_processor=[look_ahead]) == inner


def test_compiled_wrapper_is_adapted_through():
    wrapper = torch.compile(tiny_model(), backend="eager")
    assert gaudi_spec.adapt(wrapper, runner="torch") is wrapper
    assert answer(wrapper) == greedy_reference(tiny_model(), PROMPT, 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt2"}, "causal language model"),
        ({"bf16": True}, "settled when the model is loaded"),
        ({"quantise": "int8"}, "not an option"),
        ({"runner": "stock"}, "unadapted"),
    ],
)
def test_bad_options_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        gaudi_spec.adapt(**{"model": tiny_model(), **arguments})


@pytest.fixture(scope="module")
def weightless(tiny_target, tiny_assistant):
    with gaudi_spec.load(tiny_target, tiny_assistant, device="cpu", runner="torch") as engine:
        yield from_engine(engine)


def test_engine_model_takes_settings_and_reports_tokens(weightless, reference):
    prompts, completions = [PROMPT, [9], [50, 60]], {}
    settings = gaudi_spec.Settings(max_new_tokens=8, ignore_eos=True, num_assistant_tokens=3)
    sequences = weightless.generate(
        prompts,
        settings=settings,
        num_return_sequences=2,
        batch_size=2,
        on_token=lambda row, token: completions.update({row: token.completion}),
    )
    expected = [greedy_reference(reference, prompt, 8) for prompt in prompts for _ in range(2)]
    assert [completions[row].token_ids for row in range(6)] == sequences[:, -8:].tolist() == expected
    assert not isinstance(weightless, torch.nn.Module)
    with pytest.raises(InputError, match="Pass settings"):
        weightless.generate([PROMPT], max_new_tokens=3)


def test_interrupt_keeps_the_tokens_so_far_and_frees_the_engine(weightless, reference):
    seen = []

    def interrupt(row, token):
        seen.append(token.id)
        if len(seen) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        weightless.generate([PROMPT], settings=gaudi_spec.Settings(), on_token=interrupt)
    again = weightless.generate([PROMPT], settings=gaudi_spec.Settings(max_new_tokens=3))
    assert seen == again[0, -3:].tolist() == greedy_reference(reference, PROMPT, 3)


def test_a_masked_language_model_is_refused():
    config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    with pytest.raises(InputError, match="must be a causal language model"):
        gaudi_spec.adapt(transformers.BertLMHeadModel(config))
