import pytest

from tests.web.published import events, validated
from tests.web.speaker import CALLS, QUESTION, WEATHER
from tests.web.test_chat import Verdict

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

TOOLS = [{"type": "function", **WEATHER}]


def test_the_text_is_the_chat_completions(api):
    fields = {"model": "tiny", "instructions": "Be brief.", "input": "Hello", "max_output_tokens": 20, "temperature": 0}
    response = api.client.responses.create(**fields)
    chat = api.chat([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}], max_tokens=20)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 20)
    *chunks, last = api.client.responses.create(**fields, stream=True)
    assert "".join(one.delta for one in chunks if one.type == "response.output_text.delta") == response.output_text
    assert last.type == "response.incomplete"


def test_log_probabilities_are_the_chat_completions_for_the_text_alone(speaker):
    speaker.say("<think>Hm.</think>It is Łódź.")
    fields = {"model": "tiny", "input": "Hi", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    scored = speaker.client.responses.create(**fields).output[1].content[0].logprobs
    chat = speaker.chat("Hi", logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(one.bytes) for one in scored).decode() == "</think>It is Łódź."
    assert [one.model_dump() for one in scored] == [one.model_dump() for one in chat[-len(scored) :]]
    chunks = [one for one in speaker.client.responses.create(**fields, stream=True) if "output_text.delta" in one.type]
    assert [one.token for chunk in chunks for one in chunk.logprobs] == [one.token for one in scored]
    assert speaker.client.responses.create(input="Hi").output[1].content[0].logprobs == []


def test_output_items_are_taken_back_with_the_results(speaker):
    speaker.say(CALLS)
    with speaker.client.responses.stream(model="tiny", input=QUESTION, tools=TOOLS) as stream:
        done = [event.item.id for event in stream if event.type == "response.output_item.done"]
        response = stream.get_final_response()
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == ("Two cities.", "Let me look.")
    assert [call.arguments for call in calls] == ['{"city": "Oslo"}', '{"city": "Łódź"}']
    assert done == [item.id for item in response.output]

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in calls]
    speaker.say("Wet.")
    second = speaker.client.responses.create(model="tiny", input=[*QUESTION, *response.output, *results], tools=TOOLS)
    assert (second.output_text, second.status) == ("Wet.", "completed")
    assert speaker.heard == speaker.second_prompt


def test_a_named_tool_is_called(speaker):
    speaker.say("No.")
    tool = {"type": "function", "name": "judge"}
    tools = [*TOOLS, tool | {"parameters": Verdict.model_json_schema()}]
    response = speaker.client.responses.create(input="Hi", tools=tools, tool_choice=tool, reasoning={"effort": "none"})
    assert [item.name for item in response.output] == ["judge"]


def test_the_clients_parse_gets_its_class(api):
    assert type(api.client.responses.parse(model="tiny", input="Hi", text_format=Verdict).output_parsed) is Verdict


@pytest.mark.parametrize("length", [0, 5, 500])
def test_responses_fit_the_published_schema(speaker, length):
    speaker.say(CALLS)
    body = {"input": "Hi", "tools": TOOLS, "max_output_tokens": length, "top_logprobs": 2}
    validated(openai.types.responses.Response, speaker.ask("/v1/responses", body)[1])
    chunks = events(speaker.ask("/v1/responses", body | {"stream": True})[1])
    numbers = [validated(openai.types.responses.ResponseStreamEvent, chunk).sequence_number for chunk in chunks]
    assert numbers == list(range(len(chunks))) and len(numbers) >= 3
