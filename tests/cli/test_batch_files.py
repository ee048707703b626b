"""A line of a provider's batch file means what it means to the server, and its result suits the provider's SDK."""

import json

import pytest

import gaudi_spec
from tests.web.rig import serving

# Only the main environment has both.
anthropic, chat, responses = map(
    pytest.importorskip, ("anthropic.types.messages", "openai.types.chat", "openai.types.responses")
)
Completion = pytest.importorskip("openai.types").Completion

CHAT = [{"role": "user", "content": "The quick"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
OPENAI = [
    ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 9, "seed": 1, "n": 2, "logprobs": True}),
    ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 40, "seed": 1, "stop": ["e"]}),
    ("/v1/chat/completions", {"messages": CHAT, "seed": 2, "response_format": FORMAT}),
    ("/v1/completions", {"prompt": ["The quick", "A cheap"], "seed": 3, "temperature": 0.5}),
    ("/v1/responses", {"input": "The quick", "instructions": "Be brief.", "max_output_tokens": 7, "seed": 4}),
]
TYPES = {
    "/v1/chat/completions": chat.ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": responses.Response,
}
ANTHROPIC = [
    {"system": "Be brief.", "messages": CHAT, "max_tokens": 9, "seed": 5},
    {"messages": [*CHAT, {"role": "assistant", "content": '{"city":'}], "max_tokens": 6, "temperature": 0},
]


@pytest.fixture(scope="module")
def served(tiny_target):
    with serving(gaudi_spec.load(tiny_target)) as api:
        yield lambda path, body: api.ask(path, body)[1]


@pytest.fixture
def batch(generate, tmp_path):
    def run(lines, *flags, **options):
        text = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)
        (tmp_path / "batch.jsonl").write_text(text)
        run = generate(
            "--prompt_file", tmp_path / "batch.jsonl", "--batch_size", 3, *flags, **{"length": None} | options
        )
        assert run.code == 0, run.err
        path = run.folder / "batch_results.jsonl"
        return run, path.exists() and list(map(json.loads, path.read_bytes().splitlines()))

    return run


def openai_lines(pairs):
    return [{"custom_id": f"00{n}", "method": "POST", "url": url, "body": body} for n, (url, body) in enumerate(pairs)]


def test_openais_lines_get_the_servers_answers(batch, served):
    run, results = batch(openai_lines(OPENAI))
    for number, ((url, body), result) in enumerate(zip(OPENAI, results, strict=True)):
        assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (f"00{number}", None, 200)
        ours, theirs = (TYPES[url].model_validate(one) for one in (result["response"]["body"], served(url, body)))
        answer = "output_text" if url == "/v1/responses" else "choices"
        assert getattr(ours, answer) == getattr(theirs, answer)
    assert [line["fields"] for line in run.generations[:3]] == [{"custom_id": name} for name in ("000", "000", "001")]


def test_anthropics_lines_get_the_servers_answers(batch, served):
    lines = [{"custom_id": f"a{n}", "params": body} for n, body in enumerate([*ANTHROPIC, {"messages": 1}])]
    run, results = batch(lines)
    *good, bad = map(anthropic.MessageBatchIndividualResponse.model_validate, results)
    for body, result in zip(ANTHROPIC, good, strict=True):
        assert result.result.message.content[0].text == served("/v1/messages", body)["content"][0]["text"]
    assert (bad.custom_id, bad.result.error.error.type) == ("a2", "invalid_request_error")
    assert run.results["output"][1][0].startswith('<user>The quick\n<assistant>{"city":')


def test_geminis_lines_get_the_answer_of_the_same_chat(batch, served):
    body = {"contents": [{"parts": [{"text": "The quick"}]}], "generation_config": {"max_output_tokens": 9, "seed": 1}}
    _, (result,) = batch([{"key": "k", "request": body}])
    expected = served("/v1/chat/completions", {"messages": CHAT, "max_tokens": 9, "seed": 1})["choices"][0]["message"]
    assert result["key"] == "k" and result["response"]["candidates"][0]["content"]["parts"] == [
        {"text": expected["content"]}
    ]


def test_a_bad_line_is_that_lines_error(batch):
    url, body = OPENAI[1]
    bad = [
        (url, body | {"temperature": 9}),
        ("/v1/embeddings", body),
        (url, body | {"messages": CHAT * 99}),
        ([], body),
    ]
    lines = openai_lines([*bad, (url, body)])
    run, results = batch(['{"custom_id": "cut", "body": {"mess', *lines, lines[-1], {"custom_id": "bare"}, "7"])
    assert [one["custom_id"] for one in results] == [
        "cut",
        "000",
        "001",
        "002",
        "003",
        "004",
        "004",
        "bare",
        "request-9",
    ]
    assert [one["response"]["status_code"] for one in results] == [400, 400, 404, 400, 404, 200, 400, 400, 400]
    assert "temperature" in results[1]["error"]["message"] and len(run.results["errors"]) == 8


def test_flags_fill_what_a_line_leaves_and_a_repeated_line_is_sampled_again(batch):
    lines = openai_lines([("/v1/chat/completions", {"messages": CHAT} | more) for more in ({}, {}, {"max_tokens": 3})])
    run, _ = batch(lines, "--system_prompt", "Be brief.", length=6)
    first, second, own = run.results["token_ids"]
    assert (len(first), len(own)) == (6, 3) and first != second
    assert run.results["output"][0][0].startswith("<system>Be brief.")
    resumed, results = batch(lines, "--system_prompt", "Be brief.", "--resume", length=8, folder=run.folder)
    assert [ids[:6] for ids in resumed.results["token_ids"]] == [first, second, own]
    assert [one["response"]["body"]["usage"]["completion_tokens"] for one in results] == [8, 8, 3]


def test_a_line_that_was_half_written_is_decoded_again(batch):
    run, whole = batch(lines := openai_lines(OPENAI[:1]))
    journal = run.folder / "generations.jsonl"
    journal.write_bytes(journal.read_bytes().splitlines(keepends=True)[0])
    resumed, again = batch(lines, "--resume", folder=run.folder)
    assert (
        len(resumed.generations) == 2
        and again[0]["response"]["body"]["choices"] == whole[0]["response"]["body"]["choices"]
    )


def test_a_plain_records_own_settings_apply_and_its_data_do_not(batch):
    records = [
        {"prompt": "Hi", "temperature": 21},
        {"prompt": "Hi", "max_tokens": 3},
        {"messages": CHAT, "response_format": FORMAT},
    ]
    run, results = batch(records, length=20)
    weather, short, _ = run.results["token_ids"]
    assert (len(weather), short, results) == (20, weather[:3], False)
    assert list(json.loads(run.results["text"][2])) == ["a"]
