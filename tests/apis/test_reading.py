"""Bodies that come with no server, as a batch file's do."""

import json
import subprocess
import sys

import pytest

import gaudi_spec
from gaudi_spec.apis.errors import ApiError
from gaudi_spec.apis.reading import APIS, api_of, read
from gaudi_spec.errors import InputError
from tests.support.chats import ASKED, reciting
from tests.support.tiny import tiny_checkpoint
from tests.web.speaker import CALLS, CITIES, WEATHER

SAMPLED = {"seed": 5, "temperature": 0.8}
BODIES = {
    "chat": {"messages": ASKED, "max_tokens": 20, **SAMPLED},
    "responses": {"input": "Hi", "max_output_tokens": 20, **SAMPLED},
    "messages": {"messages": ASKED, "max_tokens": 20, "stop_sequences": [], **SAMPLED},
    "gemini": {"contents": [{"parts": [{"text": "Hi"}]}], "generationConfig": {"maxOutputTokens": 20, **SAMPLED}},
}
TEXT = {
    "chat": lambda response: response["choices"][0]["message"]["content"],
    "responses": lambda response: response["output"][0]["content"][0]["text"],
    "messages": lambda response: response["content"][0]["text"],
    "gemini": lambda response: response["candidates"][0]["content"]["parts"][0]["text"],
}


def answered(engine, body, flags=None):
    asked = read(body, flags=flags)
    requests = asked.query.requests(engine.prompts)
    return asked.response("tiny", requests, engine.run(requests), engine.tokenizer)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    tiny_checkpoint(folder)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1, "temperature": 1.5}))
    return gaudi_spec.load(folder, runner="native", threads=1)


@pytest.mark.parametrize("api", BODIES)
def test_every_format_gives_the_librarys_answer(narrow, api):
    expected = narrow.generate(ASKED, do_sample=True, top_k=0, max_new_tokens=20, **SAMPLED).text
    assert api_of(BODIES[api]) == api
    assert TEXT[api](answered(narrow, BODIES[api], {"top_k": 0})) == expected != ""


def test_sampling_comes_from_the_request_then_the_flags_then_the_checkpoint(narrow):
    def settings(body, **flags):
        (request,) = read({"messages": ASKED} | body, flags=flags).query.requests(narrow.prompts)
        return request.settings.temperature, request.settings.top_k, request.settings.top_p

    assert settings({}) == (1.5, 1, 1)
    assert settings({}, top_k=5, top_p=0.5) == (1.5, 5, 0.5)
    assert settings({"temperature": 1, "top_k": -1, "top_p": 1}, top_k=5, top_p=0.5) == (1, 0, 1)
    greedy = narrow.generate(ASKED, max_new_tokens=20)
    assert (greedy.request.settings.top_k, greedy.request.settings.temperature) == (0, 1)
    assert narrow.generate(ASKED, max_new_tokens=20, do_sample=True).text == greedy.text
    assert narrow.generate(ASKED, max_new_tokens=20, do_sample=True, top_k=0, seed=1).text != greedy.text


def test_a_checkpoints_impossible_value_is_named(tmp_path):
    tiny_checkpoint(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_p": 7}')
    with pytest.raises(InputError, match=r"generation_config\.json.*top_p"):
        gaudi_spec.load(tmp_path)


def test_a_bodys_own_length_stop_and_constraint_replace_the_flags():
    flags = {"max_new_tokens": 7, "stop": ("a",), "regex": "b+"}
    settings = read({"prompt": "a"}, flags=flags).query.settings
    assert (settings.max_new_tokens, settings.stop, settings.constraint) == (7, ("a",), "regex")
    body = {"prompt": "a", "max_tokens": 9, "stop": [], "response_format": {"type": "json_object"}}
    settings = read(body, "/v1/completions", flags).query.settings
    assert (settings.max_new_tokens, settings.stop, settings.constraint) == (9, (), "json_schema")


def test_geminis_calls_come_back_and_are_taken_again():
    parameters = {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}}
    tools = [{"functionDeclarations": [WEATHER | {"parameters": parameters}]}]
    body = {"contents": "Hi", "tools": tools, "generation_config": {"thinkingConfig": {"includeThoughts": True}}}
    (candidate,) = answered(reciting("qwen", CALLS), body)["candidates"]
    thought, text, *calls = candidate["content"]["parts"]
    assert (thought, text) == ({"text": "Two cities.", "thought": True}, {"text": "Let me look."})
    assert ([one["functionCall"]["args"] for one in calls], candidate["finishReason"]) == (CITIES, "STOP")
    result = {"parts": [{"functionResponse": {"name": "weather", "response": {"sky": "grey"}}}]}
    query = read(body | {"contents": ["Hi", candidate["content"], result]}).query
    assert [one["role"] for one in query.prompts[0]] == ["user", "assistant", "tool"]
    assert query.chat.functions == {"weather": WEATHER}


def test_geminis_schema_becomes_a_json_schema():
    properties = {"a": {"type": "STRING", "nullable": True}, "b_c": {"type": "ARRAY", "max_items": "2"}}
    schema = {"type": "OBJECT", "properties": properties, "propertyOrdering": ["b_c", "a"]}
    config = {"responseMimeType": "application/json", "responseSchema": schema, "topK": 4.0, "stopSequences": ["x"]}
    settings = read({"contents": "Hi", "generationConfig": config}).query.settings
    assert (settings.top_k, settings.stop) == (4, ("x",))
    assert list(settings.json_schema["properties"].items()) == [
        ("b_c", {"type": "array", "maxItems": 2}),
        ("a", {"anyOf": [{"type": "string"}, {"type": "null"}]}),
    ]


@pytest.mark.parametrize(
    ("body", "api", "message"),
    [
        ([], None, "JSON object"),
        ({"text": "a"}, None, "needs one of"),
        ({"input": "a"}, "/v1/embeddings", "not answered here"),
        ({"prompt": "a", "seed": {1}}, None, "not JSON"),
        ({"messages": ASKED, "tool_choice": "required"}, None, "needs tools"),
        ({"contents": [{"parts": [{"inlineData": {}}]}]}, None, "inline_data"),
        ({"contents": "a", "tools": [{"googleSearch": {}}]}, None, "google_search"),
        ({"contents": "a", "generationConfig": {"temperature": 9}}, None, "temperature"),
    ],
)
def test_a_bad_body_is_named(body, api, message):
    with pytest.raises(ApiError, match=message):
        read(body, api)


def test_no_web_framework_is_needed():
    code = (
        "import sys, gaudi_spec.apis.reading; sys.exit(not {'starlette', 'fastapi', 'torch'}.isdisjoint(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
    assert set(BODIES) < set(APIS)
