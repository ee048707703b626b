import signal
import socket
import sys

import pytest

from tests.web.rig import PATIENCE, VALID, Api, command, receive, serving, until

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

TEXT = "/v1/completions"


def refuses_connections(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0


def test_draining_finishes_running_and_waiting_requests(toy):
    with serving(toy, rows=1) as api:
        toy.valve.allow(0)
        connections = [api.send(TEXT, {"prompt": "a", "max_tokens": 50}) for _ in range(2)]
        until(lambda: api.metric("sequences_waiting") == 1)
        api.running.service.drain()
        until(lambda: refuses_connections(api.running.address))
        toy.valve.allow()
        assert [receive(connection)[1]["usage"]["completion_tokens"] for connection in connections] == [50, 50]
        api.running.join(PATIENCE)
        assert not api.running.is_alive() and api.running.error is None


def test_on_every_route_draining_finishes_whole_requests_and_turns_away_half_sent_ones(toy, caplog):
    with serving(toy, drain_seconds=3600) as api:
        toy.valve.allow(0)
        halves = [api.send(path, b"{", content_length="99") for path in VALID]
        whole = [api.send(path, body) for path, body in VALID.items()]
        until(lambda: api.metric("sequences_running") == 4)
        api.running.service.drain()
        for status, body in map(receive, halves):
            assert (status, body["error"]["message"]) == (503, "The server is shutting down.")
        toy.valve.allow()
        assert {receive(connection)[0] for connection in whole} == {200}
        api.running.join(PATIENCE)
        assert not api.running.is_alive() and not caplog.text


@pytest.mark.parametrize(("drain_seconds", "signals"), [(0, 1), (3600, 2)])
def test_the_deadline_or_a_second_signal_ends_requests_with_an_error(toy, drain_seconds, signals):
    with serving(toy, rows=1, drain_seconds=drain_seconds) as api:
        toy.valve.allow(0)
        stream = api.text(max_tokens=4000, stream=True)
        whole = api.send(TEXT, {"prompt": "a"})
        until(lambda: api.metric("sequences_waiting") == 1)
        for _ in range(signals):
            api.running.service.drain()
        until(lambda: toy.valve.allow(1) or not api.running.is_alive())
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert receive(whole)[0] == 503


def test_the_server_outlives_a_failed_step_but_not_a_dead_device(toy, caplog):
    with serving(toy) as api:
        expected = api.text().choices
        toy.valve.failures = 1
        with pytest.raises(openai.InternalServerError):
            api.text()
        assert api.text().choices == expected
        assert "the device is on fire" in caplog.text

        toy.valve.failures = 2
        with pytest.raises(openai.InternalServerError):
            api.text()
        api.running.join(PATIENCE)
        assert "on fire" in str(api.running.error)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to handle")
def test_the_command_serves_with_its_key_and_drains_on_sigterm(tiny_target, tiny_assistant, alone, tmp_path):
    log, key = tmp_path / "log", "a-secret-key"
    line = ["serve", "--model", tiny_target, "--assistant_model", tiny_assistant, "--served_model_name", "tiny"]
    line += ["--threads", 1, "--batch_size", 1, "--max_context", 200, "--log_level", "debug"]
    with command(log, *line, GAUDI_SPEC_API_KEY=f"{key}\n") as (process, url):
        assert Api(url).ask("/v1/models")[0] == 401
        api = Api(url, key)
        assert api.client.models.retrieve("tiny").max_model_len == 200
        stream = api.text(n=8, max_tokens=150, stream=True, extra_body={"ignore_eos": True})
        process.send_signal(signal.SIGTERM)
        last = "".join(chunk.choices[0].text for chunk in stream if chunk.choices[0].index == 7)
        assert process.wait(PATIENCE) == 0
    assert last == alone("The quick", max_new_tokens=150, ignore_eos=True).text
    assert "Stopping." in log.read_text()
    assert key not in log.read_text() and "Traceback" not in log.read_text()
