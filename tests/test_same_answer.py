"""The first promise, through the public API and the real runners."""

from functools import cache

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import gaudi_spec
from gaudi_spec import Settings
from tests.support.sessions import arrivals, assert_as_alone, come_and_go
from tests.support.tiny import DISTILGPT2, GPT2, SMOL_135M, SMOL_360M, greedy_reference, tiny_checkpoint, tiny_model

PROMPT = "The quick brown fox"
PLAIN = {"num_assistant_tokens": 0}
BLOCKS = {"num_assistant_tokens": 4, "prompt_lookup": False}
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "seed": 3}
ALPHABETS = [
    "The history of the steam engine began when",
    "def fibonacci(n):\n    if n < 2:\n        return n\n   ",
    "Party time 🎉🎉 🙂 🎉🎉 🙂 🎉🎉 🙂",
    "我喜欢学习中文。我喜欢学习中文。我喜欢",
]
load = cache(gaudi_spec.load)


@pytest.fixture(scope="module")
def useless(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("useless"), "qwen2", seed=9)


@pytest.fixture(scope="module", autouse=True)
def _unload():
    yield
    load.cache_clear()


@pytest.mark.parametrize("sampling", [{}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_native_tokens_depend_on_no_assistant_length_or_thread_count(
    tiny_target, tiny_assistant, useless, quantize, sampling
):
    job = Settings(max_new_tokens=200, ignore_eos=True, **sampling)
    plain = load(tiny_target, quantize=quantize, threads=1).generate(PROMPT, job)
    assert (plain.drafted, len(plain.token_ids)) == (0, 200)
    for assistant, threads, length in [
        (tiny_assistant, 2, 15),
        (tiny_assistant, 3, 2),
        ("self", 1, 4),
        (useless, 2, 3),
    ]:
        engine = load(tiny_target, assistant, quantize=quantize, threads=threads, runner="native")
        answer = engine.generate(PROMPT, job, num_assistant_tokens=length, prompt_lookup=False)
        assert answer.token_ids == engine.generate(PROMPT, job).token_ids == plain.token_ids
        assert answer.accepted > 40 or assistant == useless
        assert answer.accepted < answer.drafted or assistant == "self"


@pytest.mark.both_envs
@pytest.mark.parametrize("runner", ["native", "torch"])
class TestTheTargetAsItsOwnAssistant:
    """Whole blocks are accepted, so every way of stopping falls inside one."""

    @pytest.fixture
    def engine(self, tiny_target, runner):
        return load(tiny_target, tiny_target, runner=runner, assistant_quantize="none")

    def test_end_tokens_stop_strings_and_limits_cut_as_in_plain_decoding(self, engine):
        plain = engine.generate(PROMPT, max_new_tokens=20, ignore_eos=True, **PLAIN)
        stop = engine.prompts.tokenizer.decode(plain.token_ids).split("\ufffd")
        cases = [({"eos_token_ids": plain.token_ids[2:4]}, "eos"), ({"stop": max(stop, key=len)}, "stop")]
        for changes, reason in [*cases, ({"max_new_tokens": 8}, "length")]:
            expected, answer = (engine.generate(PROMPT, **changes, **drafts) for drafts in (PLAIN, BLOCKS))
            assert (answer.token_ids, answer.text, answer.finish_reason) == (expected.token_ids, expected.text, reason)
            assert answer.accepted > 0

    def test_penalties_and_minimum_length_give_transformers_text(self, engine):
        ids = torch.tensor([engine.prompts.encode(PROMPT)])
        end = engine.generate(PROMPT, max_new_tokens=3, repetition_penalty=1.5).token_ids[-1]
        job = {"max_new_tokens": 50, "min_new_tokens": 30, "repetition_penalty": 1.5}
        expected = tiny_model().generate(ids, eos_token_id=end, pad_token_id=0, **job)[0, ids.shape[1] :]
        assert engine.generate(PROMPT, eos_token_ids=[end], **job, **BLOCKS).token_ids == expected.tolist()

    def test_log_probabilities_are_transformers(self, engine):
        answer = engine.generate(PROMPT, max_new_tokens=20, logprobs=0, **SAMPLED, **BLOCKS)
        ids = torch.tensor([*answer.request.prompt_ids, *answer.token_ids])
        expected = tiny_model()(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert answer.logprobs == pytest.approx(expected[-len(answer.logprobs) :].tolist(), abs=1e-4)
        assert answer.accepted > 10

    def test_rows_of_different_lengths_with_end_tokens_inside_are_each_as_alone(self, engine):
        prompts = [[0, 0, 5], [7] * 70, [9, 0], [1]]
        together = engine.generate(prompts, max_new_tokens=15, batch_size=3, **SAMPLED, **BLOCKS)
        alone = engine.generate(prompts, max_new_tokens=15, **SAMPLED, **PLAIN)
        assert [answer.token_ids for answer in together] == [answer.token_ids for answer in alone]


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize(("target_size", "assistant_size"), [(384, 320), (320, 384)])
def test_padded_tables_and_a_shorter_context_do_not_stop_the_target(tmp_path, runner, target_size, assistant_size):
    target = tiny_checkpoint(tmp_path / "target", vocab_size=target_size, max_position_embeddings=64)
    assistant = tiny_checkpoint(tmp_path / "assistant", "gpt2", vocab_size=assistant_size, max_position_embeddings=24)
    answer = gaudi_spec.load(target, assistant, runner=runner).generate([5, 6, 7], ignore_eos=True, **BLOCKS)
    assert answer.token_ids == greedy_reference(tiny_model(vocab_size=target_size), [5, 6, 7], 61)
    assert 0 < answer.drafted <= 4 * 21


# Prompts of several chunks, which often begin alike.
prompts = st.builds(
    str.__add__, st.sampled_from(["", "🙂" * 20, "🙂" * 35]), st.text("The quick fox", min_size=1, max_size=45)
)
jobs = st.builds(
    Settings,
    max_new_tokens=st.integers(1, 30),
    do_sample=st.booleans(),
    top_p=st.sampled_from([1.0, 0.9]),
    seed=st.integers(0, 2),
    stop=st.lists(st.sampled_from(["e", "th", " a", "("]), max_size=2),
    eos_token_ids=st.lists(st.integers(0, 319), max_size=12),
    num_assistant_tokens=st.none() | st.integers(0, 15),
    prompt_lookup=st.booleans(),
    frequency_penalty=st.sampled_from([0, 0.7]),
)


@settings(max_examples=30)
@given(data=st.data(), rows=st.integers(1, 5), assisted=st.booleans())
def test_native_rows_on_two_threads_equal_their_prompts_alone_on_one(tiny_target, tiny_assistant, data, rows, assisted):
    engine = load(tiny_target, tiny_assistant if assisted else None, quantize="int8", threads=2, runner="native")
    tokens = come_and_go(engine, data.draw(arrivals(st.builds(engine.prompts.request, prompts, jobs), 7)), rows, 256)
    assert_as_alone(load(tiny_target, quantize="int8", threads=1), tokens)


@cache
def transformers_greedy(name, ids, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    output = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count, pad_token_id=0)
    return output[0, len(ids) :].tolist()


@pytest.mark.real_model
@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize(("target", "assistant"), [(SMOL_135M, DISTILGPT2), (GPT2, DISTILGPT2)])
def test_real_models_give_transformers_greedy_tokens(target, assistant, runner):
    engine = gaudi_spec.load(target, assistant, runner=runner, threads=1)
    answer = engine.generate("Alan Turing theorized that computers would one day become", max_new_tokens=24, **BLOCKS)
    assert answer.token_ids == transformers_greedy(target, answer.request.prompt_ids, 24)
    assert 3 < answer.accepted < answer.drafted


@pytest.mark.real_model
@pytest.mark.parametrize(("target", "assistant"), [(SMOL_360M, DISTILGPT2), (GPT2, SMOL_135M)])
def test_an_assistant_with_another_tokenizer_drafts_in_any_script(target, assistant):
    engine = gaudi_spec.load(target, assistant, quantize="int8", assistant_quantize="int8", threads=1)
    for prompt, sampling in [*((prompt, {}) for prompt in ALPHABETS), (ALPHABETS[0], SAMPLED)]:
        job = Settings(max_new_tokens=16, ignore_eos=True, **sampling)
        tokens = list(engine.stream(prompt, job, **BLOCKS))
        plain = engine.generate(prompt, job, **PLAIN)
        assert [token.id for token in tokens] == plain.token_ids
        assert "".join(token.text for token in tokens) == plain.text
        assert "\ufffd" not in plain.text
        assert tokens[-1].completion.accepted > 0
