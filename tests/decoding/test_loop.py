"""The loop over a toy model, sampling on the host and as on a device."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaudi_spec import GaudiSpecError, Settings
from tests.support.tiny import VOCAB_SIZE, sentencepiece_tokenizer, tiny_tokenizer
from tests.support.toy import ToyRunner, table, toy_engine, toy_pair

PROMPT = [3, 1, 4, 1, 5]
BLOCKS = {"num_assistant_tokens": 6, "prompt_lookup": False}
PLAIN = {"num_assistant_tokens": 0}
both_samplers = pytest.mark.parametrize("asynchronous", [False, True], ids=["host", "device"])


@both_samplers
@pytest.mark.parametrize(("noise", "low", "high"), [(0, 1, 1), (0.4, 0.1, 0.9), (100, 0, 0.1)])
def test_greedy_text_is_the_targets_with_any_assistant(noise, low, high, asynchronous):
    engine = toy_pair(noise=noise, asynchronous=asynchronous)
    tokens = list(engine.stream(PROMPT, max_new_tokens=300, **BLOCKS))
    assert [token.id for token in tokens] == engine.target.greedy(PROMPT, 300)
    assert low <= engine.statistics.acceptance <= high
    assert ("aaa" in "".join(token.origin[0] for token in tokens)) == (noise < 100)


@both_samplers
def test_a_seed_gives_one_text_at_any_draft_length(asynchronous):
    engine = toy_pair(asynchronous=asynchronous)
    settings = Settings(do_sample=True, temperature=0.8, top_p=0.95, seed=1, max_new_tokens=80)
    plain = toy_pair().generate(PROMPT, settings, **PLAIN).token_ids
    for length in (1, 4, 15, None):
        answer = engine.generate(PROMPT, settings, num_assistant_tokens=length, past_answers=False)
        assert answer.token_ids == plain
        assert 0 < answer.accepted < answer.drafted
    assert engine.generate(PROMPT, settings, seed=2).token_ids != plain
    assert (
        engine.generate(PROMPT, settings, seed=None).token_ids != engine.generate(PROMPT, settings, seed=None).token_ids
    )


@both_samplers
@pytest.mark.parametrize("rule", ["coupled", "rejection"])
def test_a_perfect_assistant_is_always_accepted_when_sampling(rule, asynchronous):
    engine = toy_pair(noise=0, asynchronous=asynchronous)
    answer = engine.generate(PROMPT, do_sample=True, top_k=10, seed=0, acceptance=rule, **BLOCKS)
    assert answer.accepted == answer.drafted > 80


def test_nothing_follows_an_end_token_inside_an_accepted_block():
    text = toy_pair().target.greedy(PROMPT, 7)
    assert text[3] not in text[:3]
    engine = toy_pair(noise=0, eos=(text[5], text[3]))
    answer = engine.generate(PROMPT, **BLOCKS)
    assert (answer.token_ids, answer.finish_reason, answer.accepted, answer.rounds) == (text[:4], "eos", 3, 1)
    assert engine.statistics.tokens == 4
    ignoring = engine.generate(PROMPT, ignore_eos=True, max_new_tokens=7, **BLOCKS)
    assert (ignoring.token_ids, ignoring.tokens_past_eos) == (text, 3)


@pytest.mark.parametrize("limit", [1, 2, 5, 8, 9])
def test_a_block_never_crosses_the_length_limit(limit):
    answer = toy_pair(noise=0).generate(PROMPT, max_new_tokens=limit, **BLOCKS)
    assert (len(answer.token_ids), answer.finish_reason) == (limit, "length")


def test_a_stop_string_cuts_anywhere_in_or_across_blocks_and_is_never_streamed():
    tokenizer = tiny_tokenizer()
    logits = table(VOCAB_SIZE)
    logits[:, :257] = -50  # leaves the merged tokens, which are readable text
    engine = toy_engine(ToyRunner(logits), ToyRunner(logits), tokenizer)
    text = engine.generate("go", max_new_tokens=25, **PLAIN).text
    for start in range(len(text) - 5):
        stop = text[start : start + 5]
        tokens = list(engine.stream("go", max_new_tokens=25, stop=["never", stop], **BLOCKS))
        assert "".join(token.text for token in tokens) == tokens[-1].completion.text == text[: text.index(stop)]
        assert tokens[-1].finish_reason == "stop"
        assert stop in tokenizer.decode([token.id for token in tokens])
        assert stop not in tokenizer.decode([token.id for token in tokens[:-1]])


@both_samplers
def test_penalties_see_the_drafts_before_each_position(asynchronous):
    engine = toy_pair(vocab_size=12, noise=0.1, eos=(2,), asynchronous=asynchronous)
    ids = list(PROMPT)
    while len(ids) == len(PROMPT) or ids[-1] != 2:
        scores = engine.target.next_logits(ids).copy()
        scores[ids] = np.where(scores[ids] < 0, scores[ids] * 1.8, scores[ids] / 1.8)
        scores[[7] + [2] * (len(ids) - len(PROMPT) < 40) + [9] * (ids[-1] == 4)] = -np.inf
        ids.append(int(scores.argmax()))
    answer = engine.generate(
        PROMPT, max_new_tokens=200, repetition_penalty=1.8, min_new_tokens=40, bad_words_ids=[[7], [4, 9]], **BLOCKS
    )
    assert answer.token_ids == ids[len(PROMPT) :]
    assert answer.accepted > 15


@both_samplers
def test_log_probabilities_of_accepted_drafts_are_the_targets(asynchronous):
    engine = toy_pair(asynchronous=asynchronous)
    ids = list(PROMPT)
    for token in engine.stream(PROMPT, max_new_tokens=30, logprobs=2, **BLOCKS):
        expected = torch.tensor(engine.target.next_logits(ids)).log_softmax(-1)
        assert token.logprob == pytest.approx(float(expected[token.id]), abs=1e-5)
        assert [other for other, _ in token.top_logprobs] == expected.topk(2).indices.tolist()
        ids.append(token.id)
    assert engine.statistics.accepted > 5


@both_samplers
def test_a_callers_processor_runs_once_for_each_committed_token(asynchronous):
    engine, seen = toy_pair(noise=0, asynchronous=asynchronous), []

    def odd_every_third(ids, scores):
        seen.append(len(ids))
        return scores.index_fill(0, torch.arange(0, 50, 2), -torch.inf) if len(seen) % 3 == 0 else scores

    request = engine.prompts.request(PROMPT, Settings(max_new_tokens=30, **BLOCKS), processor=odd_every_third)
    tokens = list(engine.run([request]))
    assert seen == list(range(5, 35))
    assert all(token.id % 2 for token in tokens[2::3])
    assert engine.statistics.accepted > 10


@both_samplers
def test_decoding_goes_past_the_assistants_context_to_the_targets(asynchronous):
    target = ToyRunner(table(50), max_context=70, asynchronous=asynchronous)
    engine = toy_engine(target, ToyRunner(table(50), max_context=30, asynchronous=asynchronous))
    short, long = engine.generate([PROMPT, PROMPT * 4], max_new_tokens=500, batch_size=2, **BLOCKS)
    assert short.token_ids == target.greedy(PROMPT, 65)
    assert (long.token_ids, long.finish_reason) == (target.greedy(PROMPT * 4, 50), "length")
    assert 0 < long.accepted == long.drafted < short.accepted == short.drafted < 25


@both_samplers
@pytest.mark.parametrize("rule", ["coupled", "rejection"])
@pytest.mark.parametrize(("target_size", "assistant_size"), [(64, 50), (50, 64)])
def test_embedding_tables_may_be_padded_differently(target_size, assistant_size, rule, asynchronous):
    target = ToyRunner(table(64)[:, :target_size], memory=1, asynchronous=asynchronous)
    engine = toy_engine(target, ToyRunner(table(64)[:, :assistant_size], memory=1, asynchronous=asynchronous))
    assert engine.generate(PROMPT, **BLOCKS).token_ids == target.greedy(PROMPT, 100)
    answer = engine.generate(PROMPT, do_sample=True, seed=0, acceptance=rule, repetition_penalty=1.1, **BLOCKS)
    assert answer.accepted > 20
    assert (max(answer.token_ids) >= 50) == (target_size > 50)


def test_a_text_is_read_again_when_it_passes_the_rope_switch():
    engine = toy_pair(noise=0)
    engine.target.change(rope_switch=20)
    assert engine.generate(PROMPT, max_new_tokens=40, **BLOCKS).token_ids == engine.target.greedy(PROMPT, 40)
    windows = [window for step in engine.target.steps for window in step]
    assert max(window.start + len(window.tokens) for window in windows if not window.long) == 20
    assert next(window for window in windows if window.long).start == 0


def test_a_turn_that_crosses_the_rope_switch_counts_no_cached_tokens():
    engine = toy_pair()
    engine.target.change(rope_switch=20)
    longer = [*PROMPT, *engine.generate(PROMPT, max_new_tokens=10).token_ids, *range(10)]
    answer = engine.generate(longer, max_new_tokens=5)
    assert (answer.cached_tokens, answer.token_ids) == (0, engine.target.greedy(longer, 5))


def test_a_conversation_reuses_its_cache_until_reset():
    engine = toy_pair()
    first = engine.generate(PROMPT, max_new_tokens=20, **BLOCKS)
    longer = [*PROMPT, *first.token_ids, 9, 9]
    second = engine.generate(longer, max_new_tokens=20, **BLOCKS)
    assert (second.cached_tokens, second.token_ids) == (24, engine.target.greedy(longer, 20))
    engine.reset()
    assert engine.generate(longer, max_new_tokens=1).cached_tokens == 0


def test_engines_that_share_a_runner_do_not_trust_each_others_cache():
    target = ToyRunner(table(50))
    first, second = toy_engine(target), toy_engine(target)
    expected = first.generate(PROMPT).token_ids
    second.generate([9] * 9)
    assert first.generate(PROMPT).token_ids == expected


def test_a_cancelled_request_frees_its_row():
    engine = toy_pair()
    dropped, kept = (engine.prompts.request(ids, Settings(max_new_tokens=20, **BLOCKS)) for ids in ([7, 7], PROMPT))
    with engine.session(1, 64) as loop:
        loop.submit(dropped)
        loop.submit(kept)
        loop.advance()
        loop.cancel(dropped)
        tokens = [token.id for _ in iter(lambda: loop.busy, False) for token in loop.advance()]
    assert tokens == engine.target.greedy(PROMPT, 20)


def test_a_second_call_during_a_stream_is_refused_and_harms_nothing():
    engine = toy_pair()
    stream = engine.stream(PROMPT, max_new_tokens=9)
    first = next(stream)
    with pytest.raises(GaudiSpecError, match="already decoding"):
        engine.generate(PROMPT)
    assert [token.id for token in (first, *stream)] == engine.generate(PROMPT, max_new_tokens=9).token_ids


@both_samplers
@pytest.mark.parametrize("rule", ["coupled", "rejection"])
def test_an_assistant_that_gives_nan_does_not_stop_the_target(rule, asynchronous):
    engine = toy_pair(asynchronous=asynchronous)
    engine.assistant.logits = np.full_like(engine.assistant.logits, np.nan)
    job = Settings(do_sample=True, top_k=1, max_new_tokens=12, acceptance=rule, **BLOCKS)
    assert engine.generate(PROMPT, job).token_ids == engine.target.greedy(PROMPT, 12)


def test_a_request_refused_for_memory_leaves_the_engine_usable(monkeypatch):
    engine = toy_pair()
    monkeypatch.setattr("gaudi_spec.host.memory.available_memory", lambda: 3000)
    with pytest.raises(GaudiSpecError, match="Too little memory"):
        engine.generate(PROMPT, max_new_tokens=2000)
    assert engine.generate(PROMPT, max_new_tokens=3).token_ids == engine.target.greedy(PROMPT, 3)


def test_a_stream_ends_with_a_message_when_its_engine_is_closed():
    engine = toy_pair()
    next(stream := engine.stream(PROMPT))
    engine.close()
    with pytest.raises(GaudiSpecError, match="closed"):
        next(stream)


def test_an_assistant_whose_tokenizer_needs_more_tokens_has_room_for_them():
    tokenizer, pieces = tiny_tokenizer(), sentencepiece_tokenizer()
    engine = toy_engine(ToyRunner(table(VOCAB_SIZE)), ToyRunner(table(len(pieces))), tokenizer, pieces)
    prompt = "The quick brown fox jumps over the lazy dog. " * 4
    engine.generate(prompt, max_new_tokens=12, **BLOCKS)
    assert len(pieces.encode(prompt)) > engine.target.capacity
    assert engine.assistant.steps


jobs = st.lists(
    st.tuples(
        st.lists(st.integers(0, 11), min_size=1, max_size=60),
        st.builds(
            Settings,
            max_new_tokens=st.integers(3, 40),
            min_new_tokens=st.integers(0, 3),
            do_sample=st.booleans(),
            top_k=st.sampled_from([0, 3]),
            top_p=st.sampled_from([1.0, 0.8]),
            min_p=st.sampled_from([0.0, 0.1]),
            repetition_penalty=st.sampled_from([1.0, 1.3]),
            seed=st.integers(0, 3),
            ignore_eos=st.booleans(),
            num_assistant_tokens=st.none() | st.integers(0, 15),
            prompt_lookup=st.booleans(),
        ),
    ),
    min_size=1,
    max_size=6,
)


@given(jobs, st.integers(1, 4), st.booleans(), st.booleans())
def test_every_row_equals_its_prompt_decoded_alone_and_plainly(jobs, batch_size, on_device, assistant_on_device):
    target = ToyRunner(table(12), asynchronous=on_device)
    assistant = ToyRunner(table(12, noise=0.4), asynchronous=assistant_on_device, cost=lambda size: 0.05)
    engine = toy_engine(target, assistant, eos=(0,))
    requests = [engine.prompts.request(*job) for job in jobs]
    answers = {token.request: token.completion for token in engine.run(requests, batch_size=batch_size)}
    for request, job in zip(requests, jobs, strict=True):
        assert (
            answers[request].token_ids == toy_engine(ToyRunner(table(12)), eos=(0,)).generate(*job, **PLAIN).token_ids
        )
