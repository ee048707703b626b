import json
import socket
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gaudi_spec.cli import main
from tests.web.rig import VALID, Api, serving

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES = "/v1/responses"
UNSUPPORTED, INVALID = "unsupported_parameter", "invalid_value"


@pytest.mark.parametrize(
    ("path", "fields", "param", "code"),
    [
        (TEXT, {"best_of": 2}, "best_of", UNSUPPORTED),
        (TEXT, {"tools": [{"name": "f"}]}, "tools", UNSUPPORTED),
        (CHAT, {"system": "Be brief."}, "system", UNSUPPORTED),
        (CHAT, {"reasoning": {"effort": "none"}}, "reasoning", UNSUPPORTED),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "response_format", UNSUPPORTED),
        (RESPONSES, {"n": 2}, "n", UNSUPPORTED),
        (TEXT, {"guided_choice": []}, "guided_choice", INVALID),
        (TEXT, {"mirostat": 2}, "mirostat", UNSUPPORTED),
        (TEXT, {"frequency_penalty": 3}, "frequency_penalty", INVALID),
        (TEXT, {"logit_bias": {"5": 101}}, "logit_bias.5", INVALID),
        (TEXT, {"logit_bias": {"320": 1}}, None, INVALID),
        (TEXT, {"guided_regex": "("}, None, INVALID),
        (TEXT, {"guided_json": "{"}, "guided_json", INVALID),
        (TEXT, {"grammar": "root ::= ("}, "grammar", INVALID),
        (TEXT, {"grammar": "\n" * 400_000}, "grammar", INVALID),
        (TEXT, {"guided_regex": "a", "guided_choice": ["a"]}, None, INVALID),
        (TEXT, {"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag", UNSUPPORTED),
        (CHAT, {"response_format": {"type": "json_schema"}}, None, "missing_required_parameter"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function", "missing_required_parameter"),
        (CHAT, {"tool_choice": "required"}, None, INVALID),
        (CHAT, {"functions": [{"name": "f"}]}, "functions", UNSUPPORTED),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt", UNSUPPORTED),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio", UNSUPPORTED),
        (CHAT, {"messages": [{"role": "function", "content": "a"}]}, "messages[0].role", INVALID),
        (CHAT, {"messages": [{"role": "user"}]}, "messages", INVALID),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id", "previous_response_not_found"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice", INVALID),
        (RESPONSES, {"tools": [{"type": "functoin", "name": "f"}]}, "tools[0].type", INVALID),
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["b"]}]}, "messages[0].images", UNSUPPORTED),
        (CHAT, {"extra_body": {"mirostat": 2}}, "mirostat", UNSUPPORTED),
        (CHAT, {"extra_body": '{"regex": "a"}'}, "extra_body", UNSUPPORTED),
        (CHAT, {"format": "json"}, "format", UNSUPPORTED),
        (CHAT, {"guided_decoding": {"regex": "a"}}, "guided_decoding", UNSUPPORTED),
        (CHAT, {"responseSchema": {"type": "object"}}, "responseSchema", UNSUPPORTED),
        (TEXT, {"image_data": ["a"]}, "image_data", UNSUPPORTED),
        (TEXT, {"structured_outputs": {"choices": ["a"]}}, "structured_outputs.choices", UNSUPPORTED),
        (RESPONSES, {"input": [{"type": "function_call_output", "call_id": "a"}]}, "input[0].output", INVALID),
        (RESPONSES, {"input": "a " * 300}, "input", "context_length_exceeded"),
        ("/tokenize", {"content": "b"}, "prompt", INVALID),
        ("/detokenize", {"tokens": [2**70]}, "tokens", INVALID),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", INVALID),
        (CHAT, {"messages": []}, "messages", INVALID),
        (CHAT, {"messages": None}, "messages", "missing_required_parameter"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", None),
        (CHAT, {"max_completion_tokens": 3}, "max_tokens", None),
        (TEXT, {"min_tokens": 3}, "min_tokens", None),
        (TEXT, {"n": 1000}, "n", None),
        (TEXT, {"prompt": ""}, "prompt", INVALID),
        (TEXT, {"prompt": [320]}, "prompt", INVALID),
        (TEXT, {"prompt": [-1]}, "prompt", INVALID),
        (TEXT, {"prompt": ["a", 1]}, "prompt", INVALID),
        (TEXT, {"prompt": [1] * 256}, "prompt", "context_length_exceeded"),
        (TEXT, {"prompt": "a" * 500_000}, "prompt", "context_length_exceeded"),
        (TEXT, {"temperature": "1"}, "temperature", INVALID),
        (TEXT, {"temperature": -1}, "temperature", INVALID),
        (TEXT, {"max_tokens": -1}, "max_tokens", INVALID),
        (TEXT, {"seed": 2**64}, "seed", INVALID),
        (TEXT, {"stop": ""}, "stop[0]", INVALID),
        (TEXT, {"logprobs": 21}, "logprobs", INVALID),
    ],
)
def test_a_bad_parameter_is_named(api, path, fields, param, code):
    status, body = api.ask(path, VALID[path] | fields)
    error = body["error"]
    assert (status, error["type"], error["param"], error["code"]) == (400, "invalid_request_error", param, code)
    assert "--" not in error["message"] or code == "context_length_exceeded"


def test_fields_that_cannot_change_the_answer_are_taken_without_a_word(api, caplog):
    idle = {"frequency_penalty": 0.0, "logit_bias": {}, "tools": [], "audio": None, "best_of": 1, "user": "me"}
    idle |= {"prompt_cache_key": "k", "metadata": {"a": "b"}, "keep_alive": "5m", "store": True}
    messages = [{"role": "assistant", "content": "a", "reasoning_content": "b"}, {"role": "user", "content": "c"}]
    expected = api.chat(messages, max_tokens=5).choices
    messages[1]["name"] = "me"
    assert api.chat(messages, max_tokens=5, extra_body=idle).choices == expected
    assert not caplog.text


def test_unknown_fields_are_logged_once_without_secrets_and_not_without_end(toy, caplog):
    with serving(toy) as api:
        for _ in range(2):
            assert api.text(extra_body={"temprature": "hush", "sk-0123hush": 1, "stream_options": {"inner": 1}}).choices
        assert caplog.messages == ["Ignoring unknown fields in requests: (name not shown), inner, temprature."]
        for first in "abc":
            assert api.text(extra_body={first + "x" * length: 1 for length in range(30)}).choices
        assert len(caplog.messages) == 2 and "No more" in caplog.messages[1]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe{}", b'{"top_p": NaN}', b'{"prompt": "\\ud800"}', b"[" * 9999]
)
def test_a_body_that_is_not_a_json_object_is_refused(api, body):
    status, answer = api.ask(TEXT, body)
    assert (status, answer["error"]["code"]) == (400, "invalid_json")


def test_a_byte_order_mark_is_taken(api):
    assert api.ask(TEXT, '{"prompt": "é"}'.encode("utf-8-sig"))[0] == 200


_SCALARS = st.sampled_from([None, True, 0, 1, -1, 3, 2**31 - 1, 2**70, 1e-40, 0.5, 1e300, "", "a", "text", "user"])
_KEYS = st.sampled_from(["role", "content", "type", "text", "include_usage", "function", "name", "schema", "5"])
_VALUES = st.recursive(
    _SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner), max_leaves=4
)
_NAMES = (
    "prompt messages model n stream stream_options temperature top_p top_k min_p seed stop logprobs top_logprobs "
    "max_tokens min_tokens repetition_penalty num_assistant_tokens echo logit_bias tools tool_choice response_format "
    "chat_template_kwargs reasoning_effort guided_json guided_regex guided_choice grammar input text system tokens"
)


@settings(max_examples=200)
@given(st.sampled_from(list(VALID)), st.dictionaries(st.sampled_from(_NAMES.split()), _VALUES, max_size=2))
def test_no_body_makes_the_server_fail(api, path, fields):
    assert api.ask(path, VALID[path] | fields)[0] in (200, 400, 404)
    assert api.metric('sequences_total{outcome="error"}') == 0  # a stream would have begun with 200


def test_wrong_models_paths_methods_and_types_get_openais_errors(api):
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'") as refusal:
        api.chat(model="org/other")
    assert refusal.value.code == "model_not_found"
    answers = [api.ask("/v1/embeddings", {}), api.ask(TEXT), api.ask(TEXT, VALID[TEXT], content_type="text/plain")]
    assert [status for status, _ in answers] == [404, 405, 415]
    assert "answers POST /v1/chat/completions, POST /v1/completions" in answers[0][1]["error"]["message"]
    assert all(body["error"].keys() == {"message", "type", "param", "code"} for _, body in answers)


def test_every_route_checks_the_key_and_the_size(toy):
    with serving(toy, max_body_bytes=200, api_key="open-sesame") as api:
        for path, fields in VALID.items():
            body = json.dumps(fields).encode()
            assert api.ask(path, body.ljust(200))[0] == 200
            assert api.ask(path, body, authorization=None, x_api_key="open-sesame")[0] == 200
            assert api.ask(path, body, authorization=None, x_api_key="wrong")[0] == 401
            assert api.ask(path, body, content_type="text/plain")[0] == 415
            assert api.ask(path, body.ljust(201))[0] == 413
            assert api.ask(path, iter([b" " * 150] * 2))[0] == 413
            assert api.ask(path, b"", content_length=str(10**12))[0] == 413  # without waiting for it


@pytest.mark.parametrize("allowed", [(), ("http://page.test",)])
def test_only_pages_of_an_allowed_origin_may_call(toy, allowed):
    with serving(toy, api_key="open-sesame", allowed_origins=allowed) as api:
        for origin in ("http://page.test", "http://other.test"):
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            asking["Access-Control-Request-Headers"] = "authorization,content-type"
            preflight = api.client._client.options(api.url + CHAT, headers=asking)
            refused = api.client._client.post(api.url + CHAT, headers={"Origin": origin})
            assert (preflight.status_code == 200, refused.status_code) == (origin in allowed, 401)
            assert refused.headers.get("access-control-allow-origin") == (origin if origin in allowed else None)


@pytest.mark.parametrize(("origin", "advice"), [("*", "GAUDI_SPEC_API_KEY"), ("localhost:3000", "a scheme and a host")])
def test_an_origin_that_is_too_wide_or_no_origin_is_refused(capsys, origin, advice):
    assert main(["serve", "--model", "./absent", "--allow_origin", origin]) == 2
    assert advice in capsys.readouterr().err


def test_a_key_guards_everything_but_health(toy):
    with serving(toy, api_key="open-sesame") as api:
        assert api.text().choices
        with pytest.raises(openai.AuthenticationError) as refusal:
            Api(api.url, "open-sesam").text()
        assert "sesam" not in str(refusal.value)
        for authorization in (None, "open-sesame", "Bearer ", "Bearer é"):
            paths = ("/v1/models", "/metrics", "/health")
            assert [api.ask(path, authorization=authorization)[0] for path in paths] == [401, 401, 200]
        assert api.metric('responses_total{status="401"}') == 5
        assert api.ask("/v1/models", host="proxy.invalid")[0] == 200


def test_without_a_key_only_local_names_are_answered(api):
    hosts = ("localhost:80", "[::1]:80", "127.0.0.1", "page.invalid", "[")
    assert [api.ask("/v1/models", host=host)[0] for host in hosts] == [200, 200, 200, 403, 403]


def test_a_model_without_a_chat_template_points_to_completions(toy):
    toy.prompts.tokenizer.chat_template = None
    with serving(toy) as api, pytest.raises(openai.BadRequestError, match="Use /v1/completions"):
        api.chat()


@pytest.mark.parametrize(("name", "module"), [("serve", "fastapi"), ("demo", "gradio")])
def test_a_missing_extra_is_named_with_its_command(monkeypatch, capsys, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    assert main([name, "--model", "absent"]) == 1
    assert f'pip install ".[{name}]"' in capsys.readouterr().err


def test_a_busy_port_is_found_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert main(["serve", "--model", "./absent", "--port", str(busy.getsockname()[1])]) == 1
    assert "Try another --port" in capsys.readouterr().err


def test_an_empty_key_does_not_leave_the_server_open(monkeypatch, capsys):
    monkeypatch.setenv("GAUDI_SPEC_API_KEY", " ")
    assert main(["serve", "--model", "./absent", "--port", "0"]) == 2
    assert "GAUDI_SPEC_API_KEY is empty" in capsys.readouterr().err
