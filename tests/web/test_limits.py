"""Clients that stall hurt nobody else."""

import select
import socket
import sys
from contextlib import ExitStack

import pytest

from tests.web.published import events
from tests.web.rig import PATIENCE, receive, serving, until

pytest.importorskip("fastapi")

TEXT = "/v1/completions"
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
STALLS = {"silent": b"", "half a head": HEAD, "half a body": HEAD + b"Content-Length: 99\r\n\r\n{"}


def stall(api, sent):
    connection = socket.create_connection(api.running.address, PATIENCE)
    connection.sendall(sent)
    return connection


def closed(connection):
    return bool(select.select([connection], [], [], 0)[0])


def unread_stream(api):
    """The system's buffers are made small, so that they fill soon."""
    api.running.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return api.send(TEXT, {"prompt": "a", "n": 2, "logprobs": 20, "max_tokens": 4000, "stream": True})


@pytest.mark.parametrize("sent", STALLS.values(), ids=STALLS)
def test_stalled_connections_make_room_and_one_that_waits_for_the_model_stays(toy, monkeypatch, caplog, sent):
    monkeypatch.setattr("gaudi_spec.web.connections.SPARE_CONNECTIONS", 9)
    with serving(toy, rows=1, max_queue=0) as api, ExitStack() as stack:
        toy.valve.allow(0)
        waiting = api.send(TEXT, {"prompt": "a"})
        until(lambda: api.metric("sequences_running") == 1)
        stalled = [stack.enter_context(stall(api, sent)) for _ in range(40)]
        assert api.ask("/health")[0] == 200
        until(lambda: sum(map(closed, stalled)) >= 31)
        toy.valve.allow()
        assert receive(waiting)[0] == 200
    assert not caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on open files")
def test_half_of_the_files_stay_free(monkeypatch):
    from gaudi_spec.web.connections import limited_connections

    monkeypatch.setattr("resource.getrlimit", lambda _: (1024, 4096))
    assert limited_connections(68).limit == 512


def test_a_client_that_neither_sends_nor_reads_is_hung_up_on(toy, monkeypatch):
    monkeypatch.setattr("gaudi_spec.web.connections.PATIENCE_SECONDS", 0)
    monkeypatch.setattr("gaudi_spec.web.server.exchange.MAX_UNREAD_BYTES", 1000)
    with serving(toy) as api, ExitStack() as stack:
        stack.callback(unread_stream(api).close)
        stalled = [stack.enter_context(stall(api, sent)) for sent in STALLS.values()]
        until(lambda: all(map(closed, stalled)))
        until(lambda: not api.running.service._http.server_state.connections)


def test_a_stream_that_is_not_read_is_cancelled_and_says_why(toy, monkeypatch):
    monkeypatch.setattr("gaudi_spec.web.server.exchange.MAX_UNREAD_BYTES", 1000)
    with serving(toy) as api:
        connection = unread_stream(api)
        until(lambda: api.metric('sequences_total{outcome="cancelled"}') == 2)
        assert events(receive(connection)[1])[-1]["error"]["code"] == "stream_not_read"
        chunks = api.text(max_tokens=100, stream=True, stream_options={"include_usage": True})
        assert list(chunks)[-1].usage.completion_tokens == 100  # over the limit in all, but read


def test_a_stream_that_is_not_read_does_not_hold_up_the_exit(toy, monkeypatch, caplog):
    monkeypatch.setattr("gaudi_spec.web.server.exchange.MAX_UNREAD_BYTES", 1000)
    monkeypatch.setattr("gaudi_spec.web.service._LAST_WORDS_SECONDS", 0.3)
    with serving(toy) as api:
        connection = unread_stream(api)
        until(lambda: api.metric('sequences_total{outcome="cancelled"}') == 2)
    connection.close()
    assert api.running.error is None and not caplog.text


def test_malformed_http_is_not_logged(toy, caplog):
    with serving(toy) as api, stall(api, b"\x16\x03\x01 hello\r\n\r\n") as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"
    assert not caplog.text
