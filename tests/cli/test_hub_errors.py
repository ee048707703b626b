import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tqdm import tqdm

from gaudi_spec.models import hub
from tests.support.tiny import tiny_checkpoint


class Hub(BaseHTTPRequestHandler):
    """Answers as the Hub does for a gated model, whose listing is public, and for an unknown one."""

    def do_GET(self):
        listing = {"id": "owner/gated", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
        files = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
        if "/gated" not in self.path:
            self.answer(404, {}, "RepoNotFound")
        elif self.path.startswith("/api/"):
            self.answer(200, files if "/tree/" in self.path else listing)
        else:
            self.answer(403, {}, "GatedRepo")

    do_HEAD = do_GET

    def answer(self, status, document, error=""):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    """Points huggingface_hub, which has read its environment already, at a port of this machine."""
    import huggingface_hub
    from huggingface_hub import constants

    def point(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)

    return point


@pytest.mark.parametrize(("name", "message"), [("owner/gated", "is gated"), ("owner/unknown", "no such model")])
def test_gated_or_unknown_model(generate, hub_at, name, message):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub_at(server.server_port)
        run = generate("--model", name, "--token", "hf_secret")
        server.shutdown()
    assert run.code == 2
    assert name in run.error and message in run.error and "--token" in run.error and "hf_secret" not in run.err


@pytest.fixture
def cached(tmp_path):
    """owner/gated as transformers leaves it, in an older commit than the Hub's."""
    commit, repository = "c" * 40, tmp_path / "hub" / "models--owner--gated"
    tiny_checkpoint(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)


def test_a_cached_model_starts_though_it_is_gated(generate, hub_at, cached):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub_at(server.server_port)
        runs = [generate("--model", "owner/gated") for _ in range(2)]  # the first must leave the cache usable
        server.shutdown()
    assert all(run.code == 0 and "the cached copy is used" in run.err for run in runs)


def test_a_hub_that_never_answers_is_given_up(generate, hub_at, cached, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub_at(silent.getsockname()[1])
        assert generate("--model", "owner/gated").code == 0
        assert "cannot be reached" in generate("--model", "owner/other").error


def test_no_network(generate, hub_at):
    with socket.socket() as deaf:  # bound, so that the port is ours, but not listening
        deaf.bind(("127.0.0.1", 0))
        hub_at(deaf.getsockname()[1])
        assert "cannot be reached" in generate("--model", "owner/model", "--token", "hf_secret").error


def test_fetching_a_description_leaves_no_bar_on_a_terminal(monkeypatch, capsys, tmp_path):
    def download(*_, tqdm_class, **__):
        bars.append(tqdm_class(desc="Download complete", total=0))
        return tmp_path

    bars = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(hub, "_commit", lambda *_: None)
    monkeypatch.setattr(hub.huggingface_hub, "snapshot_download", download)
    hub.fetch_description("owner/model", None, None)
    tqdm.write("A line of the log.", file=sys.stderr)
    assert capsys.readouterr().err == "A line of the log.\n"


def test_asking_for_a_stored_token_that_is_not_there(monkeypatch):
    def download(*_, **__):
        raise hub.hub_errors.LocalTokenNotFoundError("none")

    monkeypatch.setattr(hub.huggingface_hub, "get_hf_file_metadata", download)
    with pytest.raises(ValueError, match="No Hugging Face token is stored"):
        hub.fetch_description("owner/model", None, True)


def test_every_file_comes_from_the_commit_that_gave_the_config(monkeypatch, tmp_path):
    monkeypatch.setattr(hub.huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub.huggingface_hub, "get_hf_file_metadata", lambda *_, **__: None)
    monkeypatch.setattr(hub.huggingface_hub, "hf_hub_download", lambda _, file, **__: tmp_path / "abc123" / file)
    monkeypatch.setattr(hub.huggingface_hub, "snapshot_download", lambda _, revision, **__: tmp_path / revision)
    assert hub.fetch_description("owner/mirrored", "main", None) == tmp_path / "abc123"
