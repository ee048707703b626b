"""Clients that share a server, and what its operator sees of them."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from gaudi_spec import cli
from gaudi_spec.cli import serve
from gaudi_spec.cli.logs import logging_to_stderr
from gaudi_spec.cli.parser import Parser
from gaudi_spec.web.server import exchange
from tests.web.rig import VALID, Api, command, serving, until

LONG = "The quick brown fox jumps over the lazy dog. " * 12
PROMPTS = {
    "/v1/completions": {"prompt": LONG},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": LONG}]},
    "/v1/responses": {"input": LONG},
    "/v1/messages": {"messages": [{"role": "user", "content": LONG}]},
}


def cached(api, path, key, **fields):
    status, answer = api.ask(path, VALID[path] | PROMPTS[path] | fields, authorization=f"Bearer {key}")
    assert status == 200, answer
    return int(re.search(r'"(?:cached_tokens|cache_read_input_tokens)": (\d+)', json.dumps(answer))[1])


@pytest.mark.parametrize("path", PROMPTS)
def test_nothing_is_shared_between_keys_or_salts(toy, path):
    clients = [("one", {}), ("two", {}), ("one", {"cache_salt": "a"}), ("two", {"cache_salt": "a"})]
    with serving(toy, api_keys=("one", "two")) as api:
        assert [cached(api, path, key, **fields) for key, fields in clients] == [0] * 4
        assert all(cached(api, path, key, **fields) >= 64 for key, fields in clients)
        assert api.ask(path, VALID[path], authorization="Bearer one,two")[0] == 401


def test_digits_cannot_be_read_from_cached_tokens(toy):
    lead_in, secret = list(range(10, 80)), [104, 108, 102, 106, 101, 109]
    with serving(toy, rows=2) as api:
        counts = set()
        for known in range(len(secret)):
            api.text([*lead_in, *secret, 20], max_tokens=4)
            for digit in (secret[known], 100):
                answer = api.text([*lead_in, *secret[:known], digit, 21], max_tokens=1)
                counts.add(answer.usage.prompt_tokens_details.cached_tokens)
    assert counts == {64}


def test_keys_come_from_both_variables_and_are_hidden_in_the_log(monkeypatch, capsys):
    monkeypatch.setenv("GAUDI_SPEC_API_KEY", "with,a comma\n")
    monkeypatch.setenv("GAUDI_SPEC_API_KEYS", "first-key, second-key\nthird-key\n")
    serve.add_arguments(parser := Parser())
    keys = serve.read_options(parser.parse_args(["--model", "absent"])).api_keys
    assert keys == ("with,a comma", "first-key", "second-key", "third-key")
    with logging_to_stderr("info"):
        logging.getLogger("gaudi_spec").info(" ".join(keys))
    assert capsys.readouterr().err.split() == ["[hidden]"] * 4


def test_each_request_has_a_line_in_the_log_under_the_id_in_its_header(toy, caplog):
    def line(path, body=None, **headers):
        connection = api.send(path, body, **headers)
        response = connection.getresponse()
        response.read()
        connection.close()
        name = response.getheader("x-request-id")
        assert name == response.getheader("request-id")
        return until(lambda: next((one for one in caplog.messages if one.startswith(name)), None)).partition(" ")[2]

    caplog.set_level(logging.INFO, "gaudi_spec.web.server.log")
    with serving(toy, api_keys=("one", "open-sesame")) as api:
        api.key, times = "open-sesame", r"first_token=\d+\.\d+s total=\d+\.\d+s"
        for stream, reused in ((False, 0), (True, 2)):
            counts = f"prompt=3 cached={reused} new=5 accepted=\\d finish=length"
            said = line("/v1/completions", {"prompt": [7, 8, 9], "max_tokens": 5, "stream": stream})
            assert re.fullmatch(f"/v1/completions status=200 key=2 {counts} {times}", said)
        assert line("/v1/completions", {"prompt": "hush", "model": "hush"}).startswith("/v1/completions status=404")
        assert line("/hush?hush", x_request_id="hush").startswith("(another path) status=404")
        assert line("/v1/models", authorization="Bearer hush").startswith("/v1/models status=401 total=")
        api.ask("/health"), api.ask("/metrics")
    assert len(caplog.messages) == 5 and "hush" not in caplog.text and "sesame" not in caplog.text


def test_a_stream_is_kept_alive_while_its_prompt_is_read_and_every_client_still_reads_it(toy, monkeypatch):
    def response(api):
        with api.client.responses.stream(model="tiny", input="a", max_output_tokens=4) as stream:
            kinds = [event.type for event in stream]
        assert kinds.count("response.created") == 1 and kinds.count("response.in_progress") > 2
        return kinds[-1] == "response.incomplete"

    def message(api):
        with api.anthropic.messages.stream(model="tiny", **VALID["/v1/messages"]) as stream:
            return stream.get_final_message().usage.output_tokens == 2

    def chat(api):
        return list(api.chat(max_tokens=4, stream=True))[-1].choices[0].finish_reason == "length"

    posted, post = {}, exchange.Exchange._post
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(
        exchange.Exchange, "_post", lambda self, text: (posted.setdefault(id(self), []).append(text), post(self, text))
    )
    with serving(toy) as api, ThreadPoolExecutor(3) as threads:
        toy.valve.allow(0)
        readers = [threads.submit(read, Api(api.url)) for read in (response, message, chat)]
        until(lambda: sum(len(texts) > 2 for texts in list(posted.values())) == 3)
        toy.valve.allow()
        assert all(reader.result() for reader in readers)
    signs = {texts[1].partition("\n")[0] for texts in posted.values()}
    assert signs == {": keep-alive", "event: ping", "event: response.in_progress"}


def test_a_system_prompt_outlives_other_requests_and_a_kill(tiny_target, tmp_path):
    def reused(api):
        answer = api.text(list(range(10, 210)), max_tokens=8)
        return answer.usage.prompt_tokens_details.cached_tokens, answer.choices[0].text

    log, folder = tmp_path / "log", tmp_path / "new" / "folder"
    line = ["serve", "--model", tiny_target, "--served_model_name", "tiny", "--prefix_cache_dir", folder]
    with command(log, *line) as (_, url):
        _, text = reused(api := Api(url))
        for other in range(5):
            api.text([other + 5] * 21, max_tokens=1)
        assert reused(api) == (192, text)
        until(lambda: len(list(folder.rglob("*.prefix"))) == 3)
    with command(log, *line) as (_, url):
        assert reused(Api(url)) == (192, text)
        until(lambda: "status=200 prompt=200 cached=192 new=" in log.read_text())


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--prefix_cache_gb", "nan"], "number of gigabytes"),
        (["--prefix_cache_dir_gb", "1"], "needs --prefix_cache_dir"),
        (["--prefix_cache_dir", __file__], "Give another --prefix_cache_dir"),
        (["--prefix_cache_gb", "1", "--runner", "stock"], "Drop --prefix_cache_gb"),
    ],
)
def test_a_store_that_cannot_be_had_is_refused_before_the_model_is_looked_for(capsys, flags, advice):
    assert cli.main(["serve", "--model", "absent", *flags]) != 0
    assert advice in capsys.readouterr().err
