import logging
import shutil

import pytest

import gaudi_spec
from gaudi_spec.loading import candidates, siblings

REPETITIVE = {"prompt": "a b c d " * 8, "max_new_tokens": 60, "num_assistant_tokens": 3, "logit_bias": {5: 100}}


@pytest.mark.parametrize(
    ("target", "sibling"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("/models/SmolLM2-1.7B/", "HuggingFaceTB/SmolLM2-135M"),
        ("Qwen/Qwen2.5-Coder-32B-Instruct", "Qwen/Qwen2.5-Coder-0.5B-Instruct"),
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2.5-0.5B"),
        ("meta-llama/Meta-Llama-3.1-70B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        ("Qwen3-8B/other", None),
    ],
)
def test_the_table(target, sibling):
    assert siblings.find_sibling(target) == sibling


@pytest.mark.parametrize("sibling", ["whole", "without weights", "unknown"])
def test_auto_takes_the_sibling_or_else_lookup(sibling, tiny_target, tiny_assistant, tmp_path, monkeypatch, caplog):
    missing = shutil.ignore_patterns("*.safetensors") if sibling == "without weights" else None
    folder = shutil.copytree(tiny_assistant, tmp_path / "small", ignore=missing)
    if sibling != "unknown":
        monkeypatch.setattr(siblings, "_SIBLINGS", [(r"target\d+", str(folder))])
    with caplog.at_level(logging.INFO, "gaudi_spec"):
        engine = gaudi_spec.load(tiny_target, "auto")
    said = {"whole": "small, a small sibling", "without weights": "has no weights", "unknown": "No assistant is known"}
    assert said[sibling] in caplog.text
    assert (engine.assistant is not None) == (sibling == "whole")
    assert engine.generate(**REPETITIVE).accepted > 0


def test_a_folder_named_auto_wins(tiny_target, tiny_assistant, tmp_path, monkeypatch):
    shutil.copytree(tiny_assistant, tmp_path / "auto")
    monkeypatch.chdir(tmp_path)
    assert gaudi_spec.load(tiny_target, "auto").assistant is not None


@pytest.mark.parametrize("assistant", ["auto", "self"])
def test_a_runner_without_drafts_warns_only_of_an_assistant_that_was_named(tiny_target, caplog, assistant, monkeypatch):
    monkeypatch.setattr(candidates, "_on_device", lambda _: ())
    gaudi_spec.load(tiny_target, assistant, device="cpu")
    assert ("The assistant is not used" in caplog.text) == (assistant != "auto")
