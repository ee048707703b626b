"""The faults that speculative decoders are known for, tried on hybrids through the public API."""

from functools import cache

import pytest
import torch

import gaudi_spec
from gaudi_spec import Settings
from tests.support.families import NEW_FAMILIES, new_checkpoint, new_model
from tests.support.tiny import CORPUS, greedy_reference, tiny_checkpoint, tiny_tokenizer

PROMPT = "The quick brown fox"
PLAIN = {"num_assistant_tokens": 0}
BLOCKS = {"num_assistant_tokens": 4, "prompt_lookup": False}
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 20, "seed": 3}
LONG = {"max_position_embeddings": 2048}  # so that sliding layers get a ring
HYBRID = "qwen3_5"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tokenizer = tiny_tokenizer()

    @cache
    def saved(name=HYBRID, **changes):
        return new_checkpoint(tmp_path_factory.mktemp(name), name, **{"tokenizer": tokenizer, **LONG, **changes})

    return saved


def load(*models, **options):
    return gaudi_spec.load(*models, runner="native", threads=1, **options)


@pytest.fixture(scope="module")
def twins(saved):
    """The target is its own assistant, so whole blocks are accepted, and every way of stopping falls inside one."""
    return load(saved(), saved(), assistant_quantize="none")


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("name", NEW_FAMILIES)
def test_quantized_text_is_the_same_with_and_without_drafts(saved, name, quantize):
    engine = load(saved(name), saved(name, noise=0.02), quantize=quantize)
    job = Settings(max_new_tokens=50, ignore_eos=True, **SAMPLED if quantize == "int4" else {})
    engine.reserve(1, 1024)
    plain, answer = engine.generate(CORPUS, job, **PLAIN), engine.generate(CORPUS, job, **BLOCKS)
    assert answer.token_ids == plain.token_ids == engine.generate(CORPUS, job).token_ids
    assert 0 < answer.accepted < answer.drafted


@pytest.mark.parametrize("length", [1, 15, None])
def test_a_hybrid_and_a_llama_draft_for_each_other_and_may_be_always_wrong(saved, tiny_target, length):
    for target, assistant in [(saved(), tiny_target), (tiny_target, saved()), (saved("lfm3"), saved())]:
        engine, job = load(target, assistant), Settings(max_new_tokens=40, ignore_eos=True)
        answer = engine.generate(PROMPT, job, num_assistant_tokens=length)
        assert answer.token_ids == engine.generate(PROMPT, job, **PLAIN).token_ids
        assert answer.drafted > answer.accepted or length is None


def test_end_tokens_stop_strings_and_limits_cut_as_in_plain_decoding(twins):
    plain = twins.generate(PROMPT, max_new_tokens=20, ignore_eos=True, **PLAIN)
    stop = max(plain.text.split("\ufffd"), key=len)
    cases = [({"eos_token_ids": plain.token_ids[2:4]}, "eos"), ({"stop": stop}, "stop")]
    for changes, reason in [*cases, ({"max_new_tokens": 8}, "length")]:
        expected, counted = twins.generate(PROMPT, **changes, **PLAIN), twins.statistics.tokens
        tokens = list(twins.stream(PROMPT, **changes, **BLOCKS))
        assert twins.statistics.tokens - counted == len(expected.token_ids)
        answer = tokens[-1].completion
        assert (answer.token_ids, answer.text, answer.finish_reason) == (expected.token_ids, expected.text, reason)
        assert ([token.id for token in tokens], "".join(token.text for token in tokens)) == (
            answer.token_ids,
            answer.text,
        )
        assert 0 < answer.accepted < len(tokens)


def test_penalties_and_minimum_length_give_transformers_text(twins):
    ids = torch.tensor([twins.prompts.encode(PROMPT)])
    end = twins.generate(PROMPT, max_new_tokens=3, repetition_penalty=1.5).token_ids[-1]
    job = {"max_new_tokens": 40, "min_new_tokens": 30, "repetition_penalty": 1.5}
    expected = new_model(HYBRID).generate(ids, eos_token_id=end, pad_token_id=0, **job)[0, ids.shape[1] :]
    assert twins.generate(PROMPT, eos_token_ids=[end], **job, **BLOCKS).token_ids == expected.tolist()


def test_log_probabilities_of_accepted_drafts_are_transformers(twins):
    answer = twins.generate(PROMPT, max_new_tokens=20, ignore_eos=True, logprobs=0, **SAMPLED, **BLOCKS)
    ids = torch.tensor([*answer.request.prompt_ids, *answer.token_ids])
    expected = new_model(HYBRID)(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    assert answer.logprobs == pytest.approx(expected[-20:].tolist(), abs=1e-4)
    assert answer.accepted > 10


@pytest.mark.parametrize("assistant", [True, False], ids=["sampled drafts", "looked-up drafts"])
def test_rejection_sampling_draws_from_transformers_truncated_distribution(saved, assistant):
    """Given the text so far, how often each rank is drawn has a known mean and variance."""
    engine = load(saved(), saved(noise=0.1) if assistant else None)
    job = {"do_sample": True, "top_k": 3, "seed": 0, "acceptance": "rejection", "num_assistant_tokens": 4}
    answer = engine.generate([*range(320)], max_new_tokens=600, ignore_eos=True, prompt_lookup=not assistant, **job)
    ids = torch.tensor([*answer.request.prompt_ids, *answer.token_ids])
    best = new_model(HYBRID, **LONG)(ids[None]).logits[0, -601:-1].topk(3)
    drawn, chances = best.indices == ids[-600:, None], best.values.softmax(-1)
    assert drawn.any(1).all()
    assert ((drawn.sum(0) - chances.sum(0)).abs() < 4 * (chances * (1 - chances)).sum(0).sqrt()).all()
    assert 0 < answer.accepted < answer.drafted


@pytest.mark.parametrize("drafts", [BLOCKS, {"num_assistant_tokens": 3}, {}], ids=["assistant", "lookup too", "paced"])
def test_seeded_rows_of_different_lengths_are_each_as_alone_and_plain(saved, drafts):
    engine = load(saved(), saved(noise=0.03))
    prompts = [[0, 0, 5], [7, 8] * 40, [7, 8] * 30 + [0], [9, 0], [1]]
    together = engine.generate(prompts, max_new_tokens=25, batch_size=3, **SAMPLED, **drafts)
    alone = load(saved()).generate(prompts, max_new_tokens=25, **SAMPLED, **PLAIN)
    assert [answer.token_ids for answer in together] == [answer.token_ids for answer in alone]


@pytest.mark.parametrize(("target_size", "assistant_size"), [(384, 320), (320, 384)])
def test_padded_tables_and_a_shorter_context_do_not_stop_the_target(saved, target_size, assistant_size):
    target = saved(vocab_size=target_size, max_position_embeddings=40)
    assistant = saved("lfm2", vocab_size=assistant_size, max_position_embeddings=24)
    answer = load(target, assistant).generate([5, 6, 7], ignore_eos=True, **BLOCKS)
    assert answer.token_ids == greedy_reference(new_model(HYBRID, vocab_size=target_size), [5, 6, 7], 37)
    assert 0 < answer.drafted <= 4 * 21


def test_a_hybrid_with_another_tokenizer_drafts_in_any_script(saved, tmp_path):
    other = tiny_tokenizer(CORPUS[::-1])
    for models in [(saved(), saved(tokenizer=other)), (tiny_checkpoint(tmp_path, tokenizer=other), saved())]:
        engine, job = load(*models), Settings(max_new_tokens=60, ignore_eos=True)
        for prompt in (PROMPT, " 🎉🎉 我喜欢 🎉🎉"):
            tokens, plain = list(engine.stream(prompt, job, **BLOCKS)), engine.generate(prompt, job, **PLAIN)
            assert ([token.id for token in tokens], "".join(token.text for token in tokens)) == (
                plain.token_ids,
                plain.text,
            )
            assert tokens[-1].completion.drafted > 0


@pytest.mark.parametrize("name", [HYBRID, "lfm3", "gemma4-e2b"])
def test_a_next_turn_that_drops_the_last_answer_reuses_its_history(saved, name):
    engine, fresh = load(saved(name), saved(name, noise=0.02)), load(saved(name))
    engine.reserve(1, 1024)
    history, job = [*range(1, 200), 0], Settings(max_new_tokens=130, min_new_tokens=130)
    for turn in range(5):
        prompt = [*history, 7, 8]  # a template's opening of the answer, which the next turn rewrites
        answer = engine.generate(prompt, job, **PLAIN if turn % 2 else BLOCKS)
        assert answer.cached_tokens >= (len(history) - 31 if turn else 0)
        history += [*range(20 + turn, 50 + turn), 0]
    assert answer.token_ids == fresh.generate(prompt, job, **PLAIN).token_ids
