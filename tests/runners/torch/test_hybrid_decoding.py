"""Hybrids as targets and as assistants, through the engine."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gaudi_spec
from gaudi_spec import Settings
from tests.support.families import new_checkpoint, new_model
from tests.support.tiny import CORPUS, greedy_reference, tiny_tokenizer

END = 0
BLOCKS = {"num_assistant_tokens": 4, "prompt_lookup": False}
SMALL = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "max_position_embeddings": 128}


@pytest.fixture(scope="module")
def model():
    return new_model("qwen3_5", **SMALL)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """The target with each kind of hybrid assistant, and with none."""
    folder, other = tmp_path_factory.mktemp("hybrids"), tiny_tokenizer(CORPUS.upper())
    target = new_checkpoint(folder / "target", "qwen3_5", **SMALL)
    assistants = {
        None: None,
        "itself": target,
        "similar": new_checkpoint(folder / "similar", "qwen3_5", noise=0.05, **SMALL),
        "padded and short": new_checkpoint(folder / "short", "lfm2", vocab_size=384, max_position_embeddings=40),
        "another tokenizer": new_checkpoint(folder / "other", "lfm2", tokenizer=other),
    }
    return {name: gaudi_spec.load(target, path, runner="torch", device="cpu") for name, path in assistants.items()}


def test_a_conversation_is_not_read_again_and_another_shares_its_system_prompt(engines, model):
    engine, system = engines["similar"], [*range(10, 40), END]
    job = Settings(max_new_tokens=8, eos_token_ids=[END], ignore_eos=True, **BLOCKS)
    engine.reset()
    first = engine.generate([*system, *range(50, 70), END, 3, 4], job)
    history = first.prompt_ids[:-2]  # the template drops what it had put after the last message
    second = engine.generate([*history, 3, *first.token_ids, END, 80, 81, END, 3, 4], job)
    continued = engine.generate([*second.prompt_ids, *second.token_ids, 90], job)
    other = engine.generate([*system, 99, 98, END, 3, 4], job)
    assert [answer.cached_tokens for answer in (first, second, other)] == [0, len(history), len(system)]
    assert continued.cached_tokens >= len(continued.prompt_ids) - 2
    for answer in (second, continued, other):
        assert answer.token_ids == greedy_reference(model, answer.prompt_ids, 8)


def test_penalties_a_minimum_length_and_log_probabilities_are_transformers(engines, model):
    ids, job = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 30, "min_new_tokens": 20, "repetition_penalty": 1.5}
    end = greedy_reference(model, [5, 6, 7], 1)[0]
    expected = model.generate(ids, eos_token_id=end, pad_token_id=0, **job)
    assert (
        engines["itself"].generate([5, 6, 7], eos_token_ids=[end], **job, **BLOCKS).token_ids
        == expected[0, 3:].tolist()
    )

    answer = engines["itself"].generate([5, 6, 7], max_new_tokens=20, ignore_eos=True, logprobs=0, **BLOCKS)
    ids = torch.tensor([5, 6, 7, *answer.token_ids])
    logprobs = model(ids[None]).logits[0, 2:-1].log_softmax(-1).gather(1, ids[3:, None])[:, 0]
    assert answer.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
    assert answer.accepted == answer.drafted > 10


jobs = st.lists(
    st.tuples(
        st.builds(
            str.__add__, st.sampled_from(["", CORPUS[:60], CORPUS[:150]]), st.text("The fox🙂", min_size=1, max_size=8)
        ),
        st.builds(
            Settings,
            max_new_tokens=st.integers(1, 24),
            do_sample=st.booleans(),
            seed=st.integers(0, 2),
            stop=st.lists(st.sampled_from(["e", "th", "("]), max_size=1),
            eos_token_ids=st.lists(st.integers(0, 319), max_size=6),
            num_assistant_tokens=st.sampled_from([None, 0, 3, 15]),
            prompt_lookup=st.booleans(),
        ),
    ),
    min_size=2,
    max_size=4,
)


@pytest.mark.parametrize("assistant", ["itself", "similar", "padded and short", "another tokenizer"])
@settings(max_examples=3)
@given(jobs=jobs, batch_size=st.integers(1, 3))
def test_rows_with_drafts_and_shared_prefixes_equal_their_prompts_alone_and_plain(engines, assistant, jobs, batch_size):
    engine, reference = engines[assistant], engines[None]
    requests = [engine.prompts.request(*job) for job in jobs]
    answers = {token.request: token.completion for token in engine.run(requests, batch_size=batch_size)}
    for request, job in zip(requests, jobs, strict=True):
        reference.reset()
        alone, answer = reference.generate(*job, num_assistant_tokens=0), answers[request]
        assert (answer.token_ids, answer.text) == (alone.token_ids, alone.text)
        assert answer.finish_reason == alone.finish_reason
