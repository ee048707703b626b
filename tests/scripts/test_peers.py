import json
import runpy
import shlex
import sys
from pathlib import Path

import pytest

MOCK = Path(__file__).with_name("mock_llama_server.py")
COMPARE = Path(__file__).parents[2] / "scripts/peers/compare.py"


@pytest.fixture
def compare(tiny_target, tiny_assistant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gaudi_spec.runners.native.bandwidth._BYTES", 1 << 22)
    monkeypatch.setattr("gaudi_spec.bench.report.draw", lambda *_: None)
    for name in ("target-bf16.gguf", "assistant-int8.gguf", "prompts.txt"):
        Path(name).write_text("The quick\n")
    for kind in ("ik", "upstream"):
        Path(kind).write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(MOCK), kind])} "$@"\n')
        Path(kind).chmod(0o755)
    flags = ["--model", tiny_target, "--assistant_model", tiny_assistant, "--max_new_tokens", "9", "--threads", "1"]
    flags += ["--prompt_file", "prompts.txt", "--peers_dir", ".", "--output_dir", "."]
    return lambda words: runpy.run_path(str(COMPARE))["main"]([*flags, *words.split()])


def test_two_builds_of_llama_server_run_in_one_race(compare):
    assert compare("--llama_server ik=ik --llama_server llama.cpp=upstream --peers ik:plain ik:3 llama.cpp:3") == 0
    summary = {name: rows["all"] for name, rows in json.loads(Path("bench.json").read_text())["summary"].items()}
    figures = {name: (row["tokens_per_second"], row["tokens_per_round"]) for name, row in summary.items()}
    assert figures.items() >= {"ik:plain": (8, 1), "ik:3": (8, 2), "llama.cpp:3": (8, 2)}.items()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--peers ik:3", "no peer ik:3"),
        ("--llama_server ik=prompts.txt --peers ik:3", "is not a program"),
        ("--llama_server ik=ik --peers ik:3 --quantize int8", "needs .*target-int8.gguf"),
    ],
)
def test_a_peer_that_cannot_run_is_refused(compare, words, message):
    with pytest.raises(SystemExit, match=message):
        compare(words)


def test_a_server_that_refuses_its_flags_is_quoted(compare, capfd):
    with pytest.raises(SystemExit, match="ik:5 has stopped"):
        compare("--llama_server ik=ik --peers ik:5")
    assert "invalid choice: 'draft:n_max=5" in capfd.readouterr().err
