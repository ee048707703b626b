"""Requests in the shapes that agents send."""

import json

import pytest

from gaudi_spec.cli import serve
from gaudi_spec.cli.parser import Parser
from gaudi_spec.web.server.responses import OwnResponses, ResponseStore
from tests.web.published import events, validated
from tests.web.rig import Api, serving
from tests.web.speaker import CALLS, QUESTION, WEATHER

pytest.importorskip("fastapi")
openai, anthropic = pytest.importorskip("openai"), pytest.importorskip("anthropic")

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
FUNCTION = {"type": "function", **WEATHER}
TOOL = {"name": "weather", "input_schema": WEATHER["parameters"]}
LONG = {"city": "Llanfair " * 20}
LEFT_OUT = "[The image here was left out"


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_round_with_namespaces_custom_tools_and_hints(speaker):
    edit = {
        "type": "custom",
        "name": "edit",
        "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+"'},
    }
    tools = [
        {"type": "namespace", "name": "sky", "description": "Above.", "tools": [FUNCTION | {"defer_loading": True}]}
    ]
    body = {
        "input": [{"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]}, *QUESTION],
        "tools": [*tools, edit, {"type": "web_search", "external_web_access": False}],
        "text": {"verbosity": "low"},
        "reasoning": {"effort": "high", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"thread": "1"},
        "store": False,
    }
    speaker.say(call("sky__weather", {"city": "Oslo"}) + call("edit", {"input": "+\n"}))
    chunks = events(speaker.ask(RESPONSES, body | {"stream": True})[1])
    first, second = output = [validated(openai.types.responses.ResponseStreamEvent, one) for one in chunks][
        -1
    ].response.output
    assert (first.name, first.namespace, second.type, second.input) == ("weather", "sky", "custom_tool_call", "+\n")
    assert "web_search" not in speaker.heard and "Above." in speaker.heard and "Lark" in speaker.heard

    body["input"] += [one.model_dump() for one in output] + [
        {
            "type": "function_call_output",
            "call_id": first.call_id,
            "output": [{"type": "input_image", "image_url": "a"}],
        },
        {"type": "custom_tool_call_output", "call_id": second.call_id, "output": "Edited."},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
    ]
    speaker.say("Done.")
    assert speaker.ask(RESPONSES, body)[0] == 200
    assert all(part in speaker.heard for part in (call("sky__weather", {"city": "Oslo"}), LEFT_OUT, "Edited."))


def test_a_chats_custom_tool_is_held_to_its_pattern(speaker):
    digits = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]{3}"}}
    tools = [
        {"type": "function", "function": WEATHER},
        {"type": "custom", "custom": {"name": "dial", "format": digits}},
    ]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    speaker.say(call("dial", {"input": "12x"}))
    fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "verbosity": "low"}
    message = speaker.chat(QUESTION, **fields).choices[0].message
    (made,) = message.tool_calls
    assert (made.custom.input[:2], made.custom.input.isdigit(), "weather" in speaker.heard) == ("12", True, False)
    speaker.chat([*QUESTION, message, {"role": "tool", "tool_call_id": made.id, "content": "Busy"}], max_tokens=1)
    assert call("dial", {"input": made.custom.input}) in speaker.heard


def test_a_round_with_a_billing_line_a_late_system_message_and_a_picture(speaker):
    result = [{"type": "image", "source": {"type": "base64"}}, {"type": "tool_reference", "tool_name": "weather"}]
    used = [{"type": "redacted_thinking", "data": "a"}, {"type": "tool_use", "id": "a", "name": "weather", "input": {}}]
    body = {
        "messages": [
            *QUESTION,
            {"role": "system", "content": "It is Monday."},
            {"role": "assistant", "content": used},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}]},
        ],
        "tools": [TOOL | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": []},
        "max_tokens": 32000,
    }
    speaker.say("Done.")
    heard = set()
    for version in "12":
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: v={version};", "Be brief.")]
        assert speaker.ask(f"{MESSAGES}?beta=true", body | {"system": system})[0] == 200
        heard.add(speaker.heard)
    (prompt,) = heard
    assert all(part in prompt for part in ("Be brief.", "It is Monday.", LEFT_OUT, "weather can be called"))


def test_a_long_call_is_streamed_in_each_format(speaker):
    speaker.say(call("weather", LONG) + call("weather", {}))
    with speaker.client.chat.completions.stream(
        model="tiny", messages=QUESTION, tools=[{"type": "function", "function": WEATHER}]
    ) as stream:
        pieces = [one.arguments_delta for one in stream if one.type == "tool_calls.function.arguments.delta"]
        (choice,) = stream.get_final_completion().choices
    assert [json.loads(one.function.arguments) for one in choice.message.tool_calls] == [LONG, {}]
    assert len(pieces) > 5 and choice.finish_reason == "tool_calls"

    chunks = list(speaker.client.responses.create(input="Hi", tools=[FUNCTION], stream=True))
    pieces = [
        one.delta for one in chunks if one.type == "response.function_call_arguments.delta" and not one.output_index
    ]
    assert len(pieces) > 5 and "".join(pieces) == chunks[-1].response.output[0].arguments == json.dumps(LONG)

    with speaker.anthropic.messages.stream(model="tiny", messages=QUESTION, tools=[TOOL], max_tokens=500) as stream:
        assert len([one for one in stream if one.type == "input_json"]) > 5
        assert [block.input for block in stream.get_final_message().content] == [LONG, {}]


def test_a_call_that_breaks_while_it_is_streamed_is_not_to_be_run_and_may_be_sent_back(speaker):
    tools = [{"type": "function", "function": WEATHER}]
    speaker.say(call("weather", LONG).replace('"}}', '" oops}}'))
    assert speaker.chat(QUESTION, tools=tools).choices[0].message.tool_calls is None
    choices = [chunk.choices[0] for chunk in speaker.chat(QUESTION, tools=tools, stream=True)]
    arguments = "".join(one.function.arguments for choice in choices for one in choice.delta.tool_calls or ())
    assert (arguments, choices[-1].finish_reason) == (json.dumps(LONG)[:-1], "length")
    broken = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "weather", "arguments": arguments}}]}
    assert speaker.chat([*QUESTION, broken, {"role": "tool", "content": "Not JSON"}], max_tokens=1).choices


def test_a_full_context_is_refused_in_each_apis_own_words(api):
    long = [{"role": "user", "content": "a " * 300}]
    size = api.ask("/tokenize", {"messages": long})[1]["count"]
    status, body = api.ask(MESSAGES, {"messages": long, "max_tokens": 5, "stream": True})
    assert status == 400 and body["error"]["message"].startswith(f"prompt is too long: {size} tokens > 256 maximum")
    error = api.ask(CHAT, {"messages": long})[1]["error"]
    assert error["code"] == "context_length_exceeded"
    assert all(
        part in error["message"] for part in ("maximum context length is 256 tokens", str(size), "--max_context")
    )
    status, body = api.ask(RESPONSES, {"input": long})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    with pytest.raises(openai.APIError, match="maximum context length is 256"):
        list(api.client.responses.create(input=long, stream=True))


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"input": "a " * 300}, "failed"),
        ({}, "failed"),
        ({"max_output_tokens": 3}, "incomplete"),
        ({"truncation": "auto"}, "incomplete"),
    ],
)
def test_a_streamed_response_fails_where_its_prompt_or_its_answer_fills_the_context(toy, fields, status):
    with serving(toy, max_context=64) as api:
        _, stream = api.ask(RESPONSES, {"input": "a", "stream": True, "ignore_eos": True} | fields)
    last = json.loads(stream.rpartition("data: ")[2])
    assert (last["type"], last["response"]["status"]) == (f"response.{status}", status)
    assert (last["response"]["error"] or {}).get("code") == ("context_length_exceeded" if status == "failed" else None)


def test_a_turn_of_codex_learns_its_size_once_and_never_in_place_of_a_summary(api):
    def ending(kind, *items):
        metadata = {"x-codex-turn-metadata": json.dumps({"request_kind": kind})}
        stream = api.ask(RESPONSES, {"input": items, "stream": True, "client_metadata": metadata})[1]
        return json.loads(stream.rpartition("data: ")[2])["response"]

    long = {"role": "user", "content": "a " * 300}
    chat = [*QUESTION, {"role": "assistant", "content": "No."}, long]
    told, size = ending("turn", *chat), api.ask("/tokenize", {"messages": chat})[1]["count"]
    assert (told["status"], told["end_turn"], told["usage"]["total_tokens"]) == ("completed", False, size)
    assert "--max_context" in told["output"][0]["content"][0]["text"]
    for failed in (ending("compaction", *chat), ending("turn", *chat, *told["output"]), ending("turn", long)):
        assert failed["error"]["code"] == "context_length_exceeded"


def test_truncation_drops_the_oldest_turns_only_when_it_must(speaker):
    speaker.say("Yes.")
    turns = [
        {"role": role, "content": f"{role} {at}. " + "x " * 20} for at in range(20) for role in ("user", "assistant")
    ]
    for earlier in (turns[:4], turns):
        speaker.client.responses.create(instructions="Be brief.", input=earlier + QUESTION, truncation="auto")
        assert ("user 0." in speaker.heard) == (earlier is not turns)
        assert all(part in speaker.heard for part in ("Be brief.", earlier[-1]["content"], "Is it dry?"))
    with pytest.raises(openai.BadRequestError, match="maximum context"):
        speaker.client.responses.create(input="x " * 2000, truncation="auto")


def test_an_earlier_response_stands_for_its_conversation_or_its_items(speaker):
    speaker.say(CALLS)
    *_, last = speaker.client.responses.create(input=QUESTION, instructions="Not kept.", tools=[FUNCTION], stream=True)
    first = last.response
    results = [{"type": "function_call_output", "call_id": one.call_id, "output": "Rain"} for one in first.output[2:]]
    references = [{"type": "item_reference", "id": one.id} for one in first.output]
    speaker.say("Wet.")
    for fields in ({"input": results, "previous_response_id": first.id}, {"input": [*QUESTION, *references, *results]}):
        second = speaker.client.responses.create(tools=[FUNCTION], **fields)
        assert speaker.heard == speaker.second_prompt
    speaker.client.responses.delete(first.id)
    speaker.client.responses.create(input="And now?", previous_response_id=second.id, tools=[FUNCTION])
    assert "Łódź" in speaker.heard and "Wet." in speaker.heard
    assert speaker.client.responses.retrieve(second.id) == second
    assert speaker.ask(f"{RESPONSES}/{first.id}")[0] == 404


def test_a_stored_response_is_only_its_owners(toy):
    with serving(toy, api_keys=("one", "two")) as server:
        own, other = Api(server.url, "one"), Api(server.url, "two")
        made, unstored = (
            own.ask(RESPONSES, {"input": "a", "max_output_tokens": 9, "store": one})[1] for one in (True, False)
        )

        def statuses(api, response=made, **fields):
            fields["max_output_tokens"] = 1
            previous = {"input": "b", "previous_response_id": response["id"]}
            item = {"input": [{"id": response["output"][0]["id"]}, *QUESTION]}
            return [api.ask(RESPONSES, body | fields)[0] for body in (previous, item)]

        assert statuses(own) == [200, 200]
        assert statuses(other) == statuses(own, cache_salt="x") == statuses(own, unstored) == [400, 404]
        assert [api.ask(f"{RESPONSES}/{made['id']}")[0] for api in (own, other)] == [200, 404]


def test_the_store_is_bounded_and_a_busy_client_loses_only_its_own():
    store = ResponseStore(max_bytes=20_000)
    quiet, busy = OwnResponses(store, "quiet"), OwnResponses(store, "busy")
    quiet.keep({"id": "first"}, [])
    for at in range(50):
        busy.keep({"id": str(at)}, [{"text": "x" * 1000}])
    assert quiet.response("first") and [at for at in range(50) if busy.response(str(at))] == list(range(41, 50))


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "[0-9]{2}"},
        {"ebnf": "root ::= [0-9] [0-9]"},
        {"extra_body": {"guided_regex": "[0-9]{2}"}},
        {"structured_outputs": {"json_schema": {"type": "integer", "minimum": 10, "maximum": 99}}},
    ],
)
def test_another_engines_spelling_of_a_constraint_is_honoured(api, fields):
    text = api.ask(CHAT, {"messages": QUESTION} | fields)[1]["choices"][0]["message"]["content"]
    assert text.isdigit() and len(text) == 2


def test_each_chunk_has_a_null_usage_if_usage_is_asked_for(api):
    body = {"messages": QUESTION, "max_tokens": 3, "stream": True, "stream_options": {"include_usage": True}}
    lines = [line[6:] for line in api.ask(CHAT, body)[1].splitlines() if line.startswith("data: {")]
    assert [json.loads(line)["usage"] is None for line in lines] == [True] * (len(lines) - 1) + [False]


def test_the_servers_flags_give_names_and_sampling(toy):
    parser = Parser()
    serve.add_arguments(parser)
    options = serve.read_options(
        parser.parse_args(["--model", "a", "--served_model_name", "tiny", "b", "--top_k", "1"])
    )
    with serving(toy, aliases=options.aliases, drafting=options.drafting) as api:
        assert [model.id for model in api.client.models.list()] == ["tiny", "b"]
        greedy = api.text(model="b").choices[0].text
        assert api.text(temperature=2).choices[0].text == greedy
        assert api.text(temperature=2, seed=1, extra_body={"top_k": 0}).choices[0].text != greedy
