"""Real servers on loopback, in this process or as the command."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path

import pytest

from gaudi_spec.web.listener import listen, url_of

ROOT = Path(__file__).parents[2]
PATIENCE = 120  # seconds; only a failing test waits this long

_MESSAGES = {"messages": [{"role": "user", "content": "a"}]}
VALID = {  # a small request for each route that takes a body
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/chat/completions": _MESSAGES | {"max_tokens": 2},
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/v1/messages": _MESSAGES | {"max_tokens": 2},
    "/v1/messages/count_tokens": _MESSAGES,
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.005)
    return result


class Running(threading.Thread):
    """The service that `build(listener)` makes, on a free port."""

    def __init__(self, build):
        super().__init__(daemon=True)
        self.listener = listen("127.0.0.1", 0)
        self.url, self.address = url_of(self.listener), self.listener.getsockname()
        self.service = build(self.listener)
        self.error = None

    def run(self):
        try:
            self.service.run("Ready.")
        except Exception as error:
            self.error = error

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.service.drain()
        self.service.drain()
        self.join(PATIENCE)
        self.listener.close()
        assert not self.is_alive()


class Api:
    """The official client, and plain HTTP for what it would not send."""

    def __init__(self, url, key="none"):
        self.url, self.key = url, key
        openai = pytest.importorskip("openai")
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE, http_client=direct
        )

    @cached_property
    def anthropic(self):
        anthropic = pytest.importorskip("anthropic")
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key=self.key, max_retries=0, timeout=PATIENCE, http_client=direct
        )

    def text(self, prompt="The quick", **fields):
        return self.client.completions.create(**{"model": "tiny", "prompt": prompt, "temperature": 0} | fields)

    def chat(self, messages="Hello", **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(**{"model": "tiny", "messages": messages, "temperature": 0} | fields)

    def send(self, path, body=None, **headers):
        """Returns the open connection, without waiting for the response."""
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE)
        headers = {"content_type": "application/json", "authorization": f"Bearer {self.key}"} | headers
        headers = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, path, body=None, **headers):
        return receive(self.send(path, body, **headers))

    def metric(self, name):
        found = re.search(rf"^gaudi_spec_{re.escape(name)} (\S+)$", self.ask("/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else 0


def receive(connection):
    """The status and the body, parsed if it is JSON."""
    with closing(connection):
        response = connection.getresponse()
        body = response.read().decode()
        return response.status, json.loads(body) if "json" in response.getheader("content-type") else body


@contextmanager
def serving(engine, api_key=None, **options):
    from gaudi_spec.web.server.app import build_server
    from gaudi_spec.web.server.options import ServerOptions

    options.setdefault("api_keys", (api_key,) if api_key else ())
    with Running(lambda listener: build_server(engine, ServerOptions("tiny", **options), listener)) as running:
        api = Api(running.url, api_key or "none")
        api.running = running
        with api.client:
            yield api


@contextmanager
def command(log, *arguments, **environment):
    """Yields the process and its address, once it has logged one."""
    line = [sys.executable, "-m", "gaudi_spec", *map(str, arguments), "--port", "0"]
    with log.open("w") as stream:
        process = subprocess.Popen(line, cwd=ROOT, env=os.environ | environment, stdout=stream, stderr=stream)
    try:
        until(lambda: " at http://" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process, re.search(r" at (http://127\.0\.0\.1:\d+)", log.read_text())[1]
    finally:
        process.kill()
        process.wait()


class Valve:
    """Lets a runner take only as many steps as the test allows, so that tests need no timing."""

    def __init__(self, runner):
        self._step, runner._step = runner._step, self
        self._allowed = float("inf")
        self._changed = threading.Condition()
        self.failures = 0

    def allow(self, steps=float("inf")):
        with self._changed:
            self._allowed = steps
            self._changed.notify()

    def __call__(self, windows):
        with self._changed:
            assert self._changed.wait_for(lambda: self._allowed > 0, PATIENCE)
            self._allowed -= 1
        if self.failures:
            self.failures -= 1
            raise RuntimeError("the device is on fire")
        return self._step(windows)
