import json
import re

import pytest
import torch
import transformers

import gaudi_spec
from gaudi_spec.bench import machine, server
from gaudi_spec.bench.workload import read_text
from gaudi_spec.cli import main
from tests.support.tiny import tiny_checkpoint
from tests.web.rig import serving

TEXT = " ".join(str(number**3) for number in range(900))


def figures(printed):
    """The numbers in each row of a table, by its first cell."""
    rows = (line.split("|", 2) for line in printed.splitlines()[2:] if line.startswith("|"))
    return {name.strip(): [*map(float, re.findall(r"-?[\d.]+", rest))] for _, name, rest in rows}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=512)


def test_perplexity_is_that_of_transformers_and_divergence_grows_as_bits_go(model, tmp_path, capsys):
    (file := tmp_path / "text").write_text(TEXT)
    flags = ["--text_file", str(file), "--pieces", "9", "--also", model, "--threads", "1"]
    assert main(["bench", "quality", "--model", model, *flags]) == 0
    found = figures(printed := capsys.readouterr().out)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(model)(TEXT).input_ids[: 9 * 512]).view(9, 512)
    logits = transformers.AutoModelForCausalLM.from_pretrained(model)(ids).logits.detach()
    loss = torch.nn.functional.cross_entropy(logits[:, 256:-1].flatten(0, 1), ids[:, 257:].flatten())
    assert found["unquantized"][1] == pytest.approx(loss.exp().item(), rel=1e-3) and "2,295 tokens" in printed
    assert found[model][2:] == [0, 0, 0, 0, 100] and 0 < found["int8"][4] < found["int4"][4]


def test_long_prompts_have_their_lengths_and_no_past_answers(model, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "describe", lambda *_: None)
    monkeypatch.setattr("gaudi_spec.cli.bench.find_spec", lambda _: None)  # no chart
    read, run = [], gaudi_spec.Engine.run
    monkeypatch.setattr(
        gaudi_spec.Engine, "run", lambda self, batch, **rest: read.extend(batch) or run(self, batch, **rest)
    )
    flags = ["--lengths", "400", "40", "--max_new_tokens", "6", "--no-use_chat_template", "--output_dir", str(tmp_path)]
    assert main(["bench", "context", "--model", model, *flags]) == 0
    summary = json.loads((tmp_path / "bench.json").read_text())["summary"]
    assert list(summary["lookup alone"]) == ["40 tokens", "400 tokens", "all"]
    assert len(read[-1].prompt_ids) - len(read[-3].prompt_ids) == 360 and read[-1].settings.past_answers is False


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_is_read_as_it_was_saved(tmp_path, encoding):
    (tmp_path / "text").write_bytes("Café\r\nnoir".encode(encoding))
    assert read_text(str(tmp_path / "text"), None, 9) == "Café\nnoir"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quality --text_file {short}", "at least 512"),
        ("quality --quantize", "nothing to compare"),
        ("context --text_file {short}", "Give a longer --text_file"),
        ("context --lengths 600", "(600 tokens)"),
    ],
)
def test_a_mode_that_cannot_work_is_refused(model, tmp_path, capsys, line, message):
    (short := tmp_path / "short").write_text("Too short.")
    assert main(["bench", *line.format(short=short).split(), "--model", model]) == 2
    assert message in capsys.readouterr().err


def test_a_server_is_measured_with_its_key_and_no_cached_prefix(model, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(gaudi_spec.load(model), api_key="right-key") as api:
        line = ["bench", "server", "--url", api.url, "--max_new_tokens", "5", "--long_prompt", "30"]
        monkeypatch.setenv("GAUDI_SPEC_API_KEY", "wrong-key")
        assert main(line) == 1
        assert "Set GAUDI_SPEC_API_KEY" in (said := capsys.readouterr().err) and "wrong-key" not in said
        monkeypatch.setenv("GAUDI_SPEC_API_KEY", "right-key")
        for kind in ("--use_chat_template", "--no-use_chat_template"):
            assert main([*line, kind]) == 0
            found = figures(printed := capsys.readouterr().out)
            assert [found[clients][0] for clients in "14"] == [8, 8] and "beside a stream" in printed
        assert api.metric("prompt_tokens_total") > 0 == api.metric("cached_tokens_total")


def test_a_servers_figures_follow_from_when_its_chunks_came():
    class Client:
        def ask(self, prompt):
            return {"a": server.TimedAnswer([1, 1.5, 3], 9, 7), "b": server.TimedAnswer([2, 3], 9, 4)}[prompt]

    assert figures(server.load_table(Client(), ["a", "b"], [1]))["1"][2:] == [3, 1.5, 2, 1.5]
