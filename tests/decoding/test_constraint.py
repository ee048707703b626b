"""Schemas, patterns, penalties and biases: with drafts the text is the same, and every finished answer is valid."""

import json
import pickle
import re
from collections import Counter

import jsonschema
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaudi_spec import GaudiSpecError, Settings
from gaudi_spec.decoding.request import NO_TOKEN
from tests.support.tiny import VOCAB_SIZE, tiny_tokenizer
from tests.support.toy import ToyRunner, table, toy_engine, toy_pair

TOKENIZER = tiny_tokenizer()
PROMPT = [3, 1, 4, 1, 5]
PLAIN = {"num_assistant_tokens": 0}
BLOCKS = {"num_assistant_tokens": 6, "prompt_lookup": False}
RECORD = {
    "type": "object",
    "properties": {"the quick fox": {"enum": ["jumps", "checks"]}, "tokens": {"type": "boolean"}},
    "required": ["the quick fox", "tokens"],
    "additionalProperties": False,
}
both_samplers = pytest.mark.parametrize("asynchronous", [False, True], ids=["host", "device"])


def pair(noise=0.4, **runner):
    return toy_pair(VOCAB_SIZE, noise, TOKENIZER, eos=(0,), **runner)


def _objects(values):
    properties = st.dictionaries(st.sampled_from(["a", "the fox", 'é"', "🙂"]), values, max_size=3)
    return properties.map(
        lambda some: {"type": "object", "properties": some, "required": [*some][:2], "additionalProperties": False}
    )


schemas = st.recursive(
    st.sampled_from(
        [
            {"type": "boolean"},
            {"type": ["null", "integer"], "minimum": -20, "maximum": 300},
            {"type": "string", "minLength": 1, "maxLength": 4},
            {"type": "string", "pattern": "^[a-f]{2}-[0-9]$"},
            {"enum": ["the", "the fox", 1.5, None]},
            {"const": {"k": [1, "🙂"]}},
        ]
    ),
    lambda inner: (
        _objects(inner)
        | inner.map(lambda items: {"type": "array", "items": items, "maxItems": 3})
        | st.lists(inner, min_size=2, max_size=2).map(lambda some: {"anyOf": some})
    ),
    max_leaves=4,
)
jobs = st.builds(
    Settings,
    max_new_tokens=st.just(60),
    json_schema=schemas | st.none(),
    do_sample=st.booleans(),
    top_p=st.sampled_from([1.0, 0.8]),
    seed=st.integers(0, 9),
    acceptance=st.just("coupled"),
    presence_penalty=st.sampled_from([0, 1.5]),
    frequency_penalty=st.sampled_from([0, -0.3]),
    logit_bias=st.none() | st.dictionaries(st.integers(1, VOCAB_SIZE - 1), st.integers(-5, 5), max_size=80),
    num_assistant_tokens=st.none() | st.integers(0, 15),
)


@both_samplers
@given(jobs=st.lists(jobs, min_size=1, max_size=3))
def test_rows_of_a_mixed_batch_are_valid_and_as_alone_without_drafts(jobs, asynchronous):
    engine = pair(asynchronous=asynchronous)
    requests = [engine.prompts.request([*PROMPT, at], job) for at, job in enumerate(jobs)]
    answers = {token.request: token.completion for token in engine.run(requests, batch_size=3)}
    for at, (request, job) in enumerate(zip(requests, jobs, strict=True)):
        answer = answers[request]
        assert answer.token_ids == pair().generate([*PROMPT, at], job, **PLAIN).token_ids
        assert answer.finish_reason in ("eos", "length")
        if job.json_schema and answer.finish_reason == "eos":
            jsonschema.validate(json.loads(answer.text), job.json_schema)


@both_samplers
def test_an_assistants_drafts_obey_the_mask(asynchronous):
    engine = pair(noise=0, asynchronous=asynchronous)
    answer = engine.generate(PROMPT, regex="([a-f][0-9] ){20}", **BLOCKS)
    assert re.fullmatch("([a-f][0-9] ){20}", answer.text)
    assert answer.accepted > 0.85 * answer.drafted > 30  # a forced text may be spelt with other tokens


def test_forced_tokens_are_drafted_without_an_assistant():
    engine = toy_engine(ToyRunner(table(VOCAB_SIZE)), tokenizer=TOKENIZER, eos=(0,))
    tokens = list(engine.stream(PROMPT, json_schema=RECORD, ignore_eos=True))
    answer, origins = tokens[-1].completion, Counter(token.origin for token in tokens)
    assert json.loads(answer.text).keys() == RECORD["properties"].keys() and answer.finish_reason == "eos"
    assert origins["grammar"] == answer.drafted > origins["target"]


def test_a_choice_or_a_grammar_gives_one_of_its_texts_also_under_the_rejection_rule():
    engine, choices = pair(), ["the", "the fox", 'a "b"\n', "🙂|.*"]
    sampled = {"do_sample": True, "temperature": 9, "seed": 0, "acceptance": "rejection"}
    assert {answer.text for answer in engine.generate([PROMPT] * 40, choices=choices, **sampled)} == set(choices)
    assert engine.generate(PROMPT, grammar='start: "x" ("1" | "2") "y"').text in ("x1y", "x2y")


def test_a_padded_vocabularys_spare_ids_are_never_chosen():
    logits = table(VOCAB_SIZE + 70)
    logits[:, VOCAB_SIZE:] += 50
    answer = toy_engine(ToyRunner(logits), tokenizer=TOKENIZER, eos=(0,)).generate(PROMPT, regex="[a-z]{9}")
    assert re.fullmatch("[a-z]{9}", answer.text)


@both_samplers
def test_a_constraint_that_cannot_be_met_ends_only_its_own_request(asynchronous):
    engine = pair(asynchronous=asynchronous)
    stuck = Settings(regex="[0-9]{3}7", bad_words_ids=[TOKENIZER.encode("7")])
    requests = [engine.prompts.request(PROMPT, one) for one in (stuck, Settings(max_new_tokens=20, ignore_eos=True))]
    answers = {token.request: token.completion for token in engine.run(requests, batch_size=2)}
    failed, other = (answers[request] for request in requests)
    assert failed.finish_reason == "error" and "new token 4" in failed.error
    assert re.fullmatch("[0-9]{3}", failed.text)
    assert other.token_ids == engine.target.greedy(PROMPT, 20)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"json_schema": {"type": "text"}}, "json_schema cannot be used"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 3}}, "json_schema cannot be used"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema cannot be used"),
        ({"json_schema": {"enum": list(range(99_999))}}, "limit is 262,144"),
        ({"json_schema": {"const": {1, 2}}}, "cannot be read"),
        ({"json_schema": '{"type": "object"}'}, "must be a dict"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "(?<=a)b"}, "regex cannot be used"),
        ({"grammar": "begin: 1"}, "grammar cannot be used"),
        ({"regex": "a", "choices": ["b"]}, "Keep one"),
        ({"choices": ["a", ""]}, "non-empty"),
        ({"choices": ["\ud800"]}, "choices cannot be read"),
        ({"regex": "a", "min_new_tokens": 3}, "Drop min_new_tokens"),
        ({"regex": "a", "eos_token_ids": []}, "end-of-text"),
        ({"logit_bias": {VOCAB_SIZE: 1}}, "outside the model's vocabulary"),
        ({"logit_bias": {1: 101}}, "from -100 to 100"),
        ({"logit_bias": {"a": 1}}, "token ids"),
    ],
)
def test_what_cannot_be_kept_is_refused(bad, message):
    with pytest.raises(GaudiSpecError, match=message):
        pair().generate(PROMPT, **bad)


@both_samplers
def test_presence_and_frequency_count_the_answer_as_openai_does(asynchronous):
    engine, ids = toy_pair(vocab_size=12, noise=0.1, asynchronous=asynchronous), list(PROMPT)
    for _ in range(60):
        counts = np.bincount(ids[len(PROMPT) :], minlength=12)
        scores = engine.target.next_logits(ids) - 0.4 * counts - 1.1 * (counts > 0) + 3 * (np.arange(12) == 5)
        ids.append(int(scores.argmax()))
    penalties = {"frequency_penalty": 0.4, "presence_penalty": 1.1, "logit_bias": {5: 3}}
    answer = engine.generate(PROMPT, max_new_tokens=60, **penalties, **BLOCKS)
    assert answer.token_ids == ids[len(PROMPT) :] and answer.accepted > 20


@both_samplers
@pytest.mark.parametrize("new_tokens", [0, 3])
def test_a_prompt_is_scored_whole_though_it_is_cached(new_tokens, asynchronous):
    engine, prompt = toy_pair(asynchronous=asynchronous), list(range(45))
    engine.generate(prompt, max_new_tokens=3)
    tokens = list(engine.stream(prompt, max_new_tokens=new_tokens, prompt_logprobs=True, logprobs=2))
    answer = tokens[-1].completion
    expected = [torch.tensor(engine.target.next_logits(prompt[:end])).log_softmax(-1) for end in range(1, 45)]
    for scored, token, logprobs in zip(answer.prompt_logprobs, prompt[1:], expected, strict=True):
        assert (scored.token, scored.logprob) == (token, pytest.approx(float(logprobs[token]), abs=1e-5))
        assert [other for other, _ in scored.top_logprobs] == logprobs.topk(2).indices.tolist()
    assert (answer.token_ids, answer.finish_reason) == (engine.target.greedy(prompt, new_tokens), "length")
    assert [token.id for token in tokens] == (answer.token_ids or [NO_TOKEN])


@both_samplers
def test_prompts_that_are_scored_together_share_their_steps(asynchronous):
    engine, job = toy_pair(asynchronous=asynchronous, chunk=64), {"max_new_tokens": 0, "prompt_logprobs": True}
    prompts = [list(range(first, first + 9 + first)) for first in range(3)]
    together = engine.generate(prompts, batch_size=3, **job)
    assert [len(step) for step in engine.target.steps] == [3, 3]
    assert [one.prompt_logprobs for one in together] == [one.prompt_logprobs for one in engine.generate(prompts, **job)]


def test_a_request_that_has_lost_its_matcher_is_refused():
    engine = pair()
    request = pickle.loads(pickle.dumps(engine.prompts.request(PROMPT, Settings(regex="[0-9]+"))))
    with pytest.raises(GaudiSpecError, match="regex is not compiled"):
        list(engine.run([request]))
