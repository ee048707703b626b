"""Constraints, penalties and fields that cross from one API to another."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gaudi_spec
from gaudi_spec.engine import grammar
from tests.support.chats import ASKED, chat_tokenizer
from tests.support.tiny import tiny_model
from tests.web.rig import PATIENCE, VALID, Valve, receive, serving, until

pytest.importorskip("fastapi")

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, "two"]}, "s": {"type": "string"}}, "required": ["n", "s"]}


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="the limit is on processor time")
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_json": {"patternProperties": {f"^a{n}$": {"type": "null"} for n in range(4000)}}}, "to compile"),
        ({"grammar": "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(12000))}, "too deeply"),
        ({"guided_json": {"$ref": "#/d/0", "d": {n: {"$ref": f"#/d/{n + 1}"} for n in range(8000)}}}, "too deeply"),
    ],
    ids=["slow", "rules", "references"],
)
def test_a_constraint_that_would_stall_or_crash_the_compiler_is_refused(api, fields, cause):
    status, body = api.ask(TEXT, VALID[TEXT] | fields)
    assert status == 400 and cause in body["error"]["message"]


def test_grammars_that_are_being_compiled_hold_up_no_other_request(toy, monkeypatch):
    begun, release = threading.Event(), threading.Event()
    monkeypatch.setattr(grammar, "danger", lambda _: begun.set() or (release.wait(PATIENCE) and "it is slow"))
    toy.prompts = replace(toy.prompts, eos_token_ids=(0,))
    with serving(toy) as api:
        body = VALID[TEXT] | {"guided_regex": "slow"}
        slow = [api.send(TEXT, body | {"seed": seed}) for seed in range(40)]
        try:
            until(begun.is_set)
            assert api.text(max_tokens=2, timeout=20).choices
        finally:
            release.set()
        assert {receive(one)[0] for one in slow} == {400}


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_mixed_batch_with_drafts_gives_each_request_its_plain_answer(tmp_path, temperature):
    tokenizer = chat_tokenizer("qwen")
    tokenizer.save_pretrained(tmp_path)
    tiny_model(vocab_size=len(tokenizer) + 8).save_pretrained(tmp_path)
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    mixed = [
        {"guided_json": SCHEMA, "reasoning_effort": "none"},
        {"tools": tools, "tool_choice": "required", "thinking_token_budget": 3},
        {"presence_penalty": 1.5, "frequency_penalty": 0.5},
        {"logit_bias": {"70": 3, "71": -100}},
        {},
    ]
    with serving(gaudi_spec.load(str(tmp_path), str(tmp_path), runner="native", threads=1), rows=5) as api:

        def ask(fields, drafts):
            common = {"messages": ASKED, "max_tokens": 60, "seed": 7, "temperature": temperature, "logprobs": True}
            _, answer = api.ask(CHAT, common | fields | {"num_assistant_tokens": drafts})
            accepted = answer["usage"]["completion_tokens_details"]["accepted_prediction_tokens"]
            assert bool(accepted) == bool(drafts)
            return answer["choices"][0]["logprobs"]

        plain = [ask(fields, 0) for fields in mixed]
        valve = Valve(api.running.service._worker._engine.target)
        valve.allow(0)
        with ThreadPoolExecutor(len(mixed)) as clients:
            drafted = clients.map(ask, mixed, [3] * len(mixed))
            until(lambda: api.metric("sequences_running") == len(mixed))
            valve.allow()
            assert list(drafted) == plain


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
def test_each_name_of_the_length_holds_in_each_api(api, name):
    for path, prompt in ((TEXT, {"prompt": "a"}), (CHAT, {"messages": ASKED}), ("/v1/responses", {"input": "a"})):
        usage = api.ask(path, prompt | {name: 3, "ignore_eos": True})[1]["usage"]
        assert usage.get("completion_tokens", usage.get("output_tokens")) == 3


def test_anthropics_budget_limits_the_thinking(speaker):
    speaker.say("<think>The quick brown fox jumps.</think>Yes.")
    thinking = {"type": "enabled", "budget_tokens": 2}
    message = speaker.anthropic.messages.create(model="tiny", messages=ASKED, max_tokens=9, thinking=thinking)
    assert [block.type for block in message.content] == ["thinking", "text"] and message.content[0].thinking == "The"


_GBNF = [*'()|*+?"[]^-{},.#\\ \n', "root", "a", " ::= ", '"x"', "[a-z]", "{1,2}", "\\x4", "é", "root ::= ", "\na ::= "]


@given(st.lists(st.sampled_from(_GBNF), max_size=10).map("".join))
def test_any_gbnf_is_converted_or_refused(text):
    from pydantic import ValidationError

    from gaudi_spec.apis.completions import CompletionsBody

    with suppress(ValidationError):
        assert CompletionsBody(prompt="a", grammar=f"root ::= {text}").grammar  # an empty one would be no constraint
