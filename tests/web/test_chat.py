"""Tools, reasoning and JSON in chat completions."""

from typing import Literal

import pytest

from tests.web.published import events, validated
from tests.web.rig import VALID, serving
from tests.web.speaker import CALLS, QUESTION, WEATHER

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": WEATHER}]


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


def test_reasoning_text_and_calls_come_apart_and_alike_whole_and_streamed(speaker):
    speaker.say(CALLS)
    answer = speaker.chat(QUESTION, tools=TOOLS)
    with speaker.client.chat.completions.stream(model="tiny", messages=QUESTION, tools=TOOLS) as stream:
        rebuilt = stream.get_final_completion()
    for (choice,) in (answer.choices, rebuilt.choices):
        assert (choice.message.reasoning_content, choice.message.content) == ("Two cities.", "Let me look.")
        assert calls_of(choice.message) == [("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Łódź"}')]
        assert len({call.id for call in choice.message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens


def test_a_message_is_taken_back_as_it_came_with_the_results(speaker):
    speaker.say(CALLS)
    message = speaker.chat(QUESTION, tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in message.tool_calls]
    speaker.say("Wet.")
    (choice,) = speaker.chat([*QUESTION, message, *results], tools=TOOLS).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("Wet.", None, "stop")
    assert speaker.heard == speaker.second_prompt


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_tool_choice_makes_an_unwilling_model_call(speaker, choice):
    speaker.say("No.")
    tools = [{"type": "function", "function": {"name": "weather", "parameters": Verdict.model_json_schema()}}]
    answer = speaker.chat(tools=tools, tool_choice=choice, parallel_tool_calls=False, reasoning_effort="none")
    ((name, arguments),) = calls_of(answer.choices[0].message)
    assert name == "weather" and Verdict.model_validate_json(arguments)


class Verdict(pydantic.BaseModel, extra="forbid"):
    sky: Literal["clear", "grey"]
    dry: bool


def test_the_clients_parse_gets_its_class_from_a_random_model(api):
    answer = api.client.chat.completions.parse(model="tiny", messages=QUESTION, response_format=Verdict, n=3, seed=1)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Verdict] * 3


@pytest.mark.parametrize("fields", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_reasoning_is_turned_off_in_the_template(speaker, fields):
    speaker.chat(max_tokens=1, extra_body=fields)
    assert speaker.heard.endswith("</think>\n\n")


def test_a_final_message_of_the_assistants_is_continued_unless_told_otherwise(speaker):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    speaker.chat(messages, max_tokens=1)
    assert speaker.heard.endswith("It is")
    for fields in ({"continue_final_message": False}, {"add_generation_prompt": True}):
        speaker.chat(messages, max_tokens=1, extra_body=fields)
        assert speaker.heard.endswith("assistant\n")


def test_tools_are_refused_where_the_template_would_drop_them(api):
    with pytest.raises(openai.BadRequestError, match="tools"):
        api.chat(tools=TOOLS)


@pytest.mark.parametrize("said", [CALLS, "Hello."], ids=["calls", "text"])
def test_answers_fit_the_published_schema(speaker, said):
    speaker.say(said)
    body = {"messages": QUESTION, "tools": TOOLS, "n": 2, "logprobs": True, "top_logprobs": 1}
    validated(openai.types.chat.ChatCompletion, speaker.ask(CHAT, body)[1])
    chunks = events(speaker.ask(CHAT, body | {"stream": True, "stream_options": {"include_usage": True}})[1])
    assert [validated(openai.types.chat.ChatCompletionChunk, chunk) for chunk in chunks][-1].usage
    validated(openai.types.Completion, speaker.ask("/v1/completions", {"prompt": "a", "logprobs": 1})[1])


def test_usage_can_come_with_every_chunk(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [chunk.usage.completion_tokens for chunk in api.chat(max_tokens=12, stream=True, stream_options=options)]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (1, 12)


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
def test_no_chunk_leaves_before_the_prompt_is_read(toy, path):
    with serving(toy) as api:
        toy.valve.failures = 1
        first, *rest = events(api.ask(path, VALID[path] | {"stream": True})[1])
        assert "Decoding has failed" in first["error"]["message"]
        assert [one["type"] for one in rest] == (["response.failed"] if path == "/v1/responses" else [])
