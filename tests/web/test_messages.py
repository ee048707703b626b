"""Anthropic's API, through its own client."""

import pytest

from tests.web.published import events, validated
from tests.web.rig import serving
from tests.web.speaker import CALLS, QUESTION, WEATHER
from tests.web.test_chat import Verdict

pytest.importorskip("fastapi")
anthropic = pytest.importorskip("anthropic")

TOOLS = [{"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}]
ASK = {"model": "tiny", "messages": QUESTION, "max_tokens": 200}


def test_the_text_and_the_count_are_the_chat_completions(api):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    chat = api.chat([{"role": "system", "content": "Be brief."}, *QUESTION], max_tokens=20)
    message = api.anthropic.messages.create(**ASK | {"max_tokens": 20}, system=system, extra_body={"temperature": 0})
    assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "max_tokens")
    counted = api.anthropic.messages.count_tokens(model="tiny", messages=QUESTION, system=system).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens == chat.usage.prompt_tokens


def test_blocks_are_taken_back_with_the_results(speaker):
    speaker.say(CALLS)
    with speaker.anthropic.messages.stream(**ASK, tools=TOOLS, thinking={"type": "adaptive"}) as stream:
        streamed = stream.get_final_message()
    for message in (speaker.anthropic.messages.create(**ASK, tools=TOOLS), streamed):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Two cities.", "Let me look.", "tool_use")
        assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Łódź"}]

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain"} for call in calls]
    messages = [*QUESTION, {"role": "assistant", "content": streamed.content}, {"role": "user", "content": results}]
    speaker.say("Wet.")
    second = speaker.anthropic.messages.create(**ASK | {"messages": messages}, tools=TOOLS)
    assert (second.content[0].text, second.stop_reason) == ("Wet.", "end_turn")
    assert speaker.heard == speaker.second_prompt


def test_the_stop_sequence_is_named(speaker):
    speaker.say("One, two, three.")
    message = speaker.anthropic.messages.create(**ASK, stop_sequences=["three", "two", "never"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("One, ", "stop_sequence", "two")


def test_any_tool_must_be_called_and_thinking_is_turned_off(speaker):
    speaker.say("No.")
    tools = [{"name": "judge", "input_schema": Verdict.model_json_schema()}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    message = speaker.anthropic.messages.create(**ASK, tools=tools, tool_choice=choice, thinking={"type": "disabled"})
    (call,) = message.content
    assert Verdict(**call.input) and speaker.heard.endswith("</think>\n\n")


def test_the_clients_parse_gets_its_class(api):
    assert type(api.anthropic.messages.parse(**ASK, output_format=Verdict).parsed_output) is Verdict


def test_messages_fit_the_published_schema(speaker):
    speaker.say(CALLS)
    validated(anthropic.types.Message, speaker.ask("/v1/messages", ASK | {"tools": TOOLS})[1])
    chunks = events(speaker.ask("/v1/messages", ASK | {"tools": TOOLS, "stream": True})[1])
    kinds = [validated(anthropic.types.RawMessageStreamEvent, chunk).type for chunk in chunks]
    assert kinds.count("content_block_start") == kinds.count("content_block_stop") == 4


def test_its_key_header_and_its_errors(toy):
    with serving(toy, api_key="open-sesame") as api:
        assert api.anthropic.messages.create(**ASK | {"max_tokens": 2}).usage.output_tokens == 2
        image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
        for client, fields, error, kind in (
            (api.anthropic.with_options(api_key="wrong"), {}, anthropic.AuthenticationError, "authentication_error"),
            (api.anthropic, {"model": "other"}, anthropic.NotFoundError, "not_found_error"),
            (api.anthropic, {"messages": image}, anthropic.BadRequestError, "invalid_request_error"),
        ):
            with pytest.raises(error) as refusal:
                client.messages.create(**ASK | fields)
            assert validated(anthropic.types.ErrorResponse, refusal.value.body).error.type == kind
