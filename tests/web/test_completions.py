"""Scoring, constraints and token ids, as evaluation harnesses and vLLM's and llama.cpp's clients ask for them."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch

from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.web.published import events
from tests.web.rig import serving

pytest.importorskip("fastapi")

TOKENIZER = tiny_tokenizer()
PROMPT = "The quick brown fox, é"
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
RECORD = r'\{"a": (true|false)\}'


@pytest.mark.parametrize("length", [0, 3])
def test_an_echo_has_the_targets_log_probabilities_of_the_prompt(api, alone, length):
    ids = TOKENIZER.encode(PROMPT)
    expected = tiny_model()(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    fields = {"echo": True, "logprobs": 1, "max_tokens": length}
    answer = api.text([PROMPT, ids], **fields)
    assert answer.usage.completion_tokens == 2 * length
    for choice in answer.choices:
        scores = choice.logprobs
        assert (choice.text, choice.finish_reason) == (PROMPT + alone(ids, max_new_tokens=length).text, "length")
        assert (len(scores.tokens), scores.token_logprobs[0], scores.top_logprobs[0]) == (len(ids) + length, None, None)
        assert torch.allclose(torch.tensor(scores.token_logprobs[1 : len(ids)]), expected, atol=2e-2)
        words = [(token, at) for token, at in zip(scores.tokens[: len(ids)], scores.text_offset, strict=False)]
        assert all(PROMPT.startswith(token, at) for token, at in words if "\\" not in token)
    chunks = [chunk.choices[0] for chunk in api.text(ids, stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [score for chunk in chunks for score in chunk.logprobs.token_logprobs] == scores.token_logprobs


def test_after_an_echo_the_last_entry_is_the_new_token_even_if_it_ends_the_text(api):
    (choice,) = api.text([5, 6], echo=True, logprobs=0, max_tokens=1, logit_bias={"0": 100}).choices
    assert (len(choice.logprobs.tokens), choice.finish_reason) == (3, "stop")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}}, RECORD),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, RECORD),
        ({"response_format": {"type": "json_object"}}, r"\{.*"),
        ({"structured_outputs": {"json_object": True}}, r"\{.*"),
        ({"json_schema": SCHEMA, "grammar": ""}, RECORD),
        ({"guided_json": json.dumps(SCHEMA)}, RECORD),
        ({"structured_outputs": {"json": SCHEMA}}, RECORD),
        ({"guided_regex": "[0-9]{4}"}, "[0-9]{4}"),
        ({"structured_outputs": {"regex": "[0-9]{4}"}}, "[0-9]{4}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"grammar": 'root ::= "x" [0-9]'}, "x[0-9]"),
        ({"guided_grammar": 'start: "x" /[0-9]/'}, "x[0-9]"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]'}}, "x[0-9]"),
    ],
)
def test_each_spelling_of_a_constraint_holds(api, fields, pattern):
    assert re.fullmatch(pattern, api.text(max_tokens=20, extra_body=fields).choices[0].text, re.DOTALL)


def test_constraints_penalties_and_a_bias_give_one_text_with_and_without_drafts(api):
    for fields in ({"guided_regex": "[a-z ]{30}"}, {"frequency_penalty": 1.5}, {"logit_bias": {"70": 4}}):
        texts = [
            api.text(temperature=0.8, seed=1, max_tokens=30, extra_body=given).choices[0].text
            for given in (fields, fields | {"num_assistant_tokens": 0}, {})
        ]
        assert texts[0] == texts[1] != texts[2]


def test_a_constraint_that_fails_on_the_way_ends_only_its_own_request(toy):
    toy.target.logits[:, TOKENIZER.encode("7")] = -math.inf
    toy.prompts = replace(toy.prompts, eos_token_ids=(0,))
    stuck = {"prompt": "a", "guided_regex": "[0-9]{3}7"}
    with serving(toy) as api, api.text(max_tokens=200, stream=True, extra_body={"ignore_eos": True}) as other:
        status, body = api.ask("/v1/completions", stuck)
        *_, last = events(api.ask("/v1/completions", stuck | {"stream": True})[1])
        assert (status, body["error"]["code"], last) == (400, "answer_failed", body)
        assert list(other)[-1].choices[0].finish_reason == "length"


def test_tokenize_gives_the_ids_that_the_model_reads_and_detokenize_the_text(api):
    text = "é 🙂 fox<|endoftext|>" * 40  # longer than the context
    ids = TOKENIZER.encode(text)
    answer = api.ask("/tokenize", {"model": "tiny", "prompt": text, "return_token_strs": True})[1]
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (ids, len(ids), 256)
    assert answer["token_strs"] == TOKENIZER.tokenize(text)
    assert [api.ask("/tokenize", {"content": one})[1]["tokens"] for one in (text, "")] == [ids, []]
    assert api.ask("/detokenize", {"tokens": ids})[1] == {"prompt": text, "content": text}
    chat = api.ask("/tokenize", {"messages": [{"role": "user", "content": "Hello"}]})[1]["tokens"]
    assert api.text(chat, max_tokens=9).choices[0].text == api.chat("Hello", max_tokens=9).choices[0].message.content
