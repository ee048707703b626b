"""Each kind of bad input ends in one clear message, before any weights are loaded where that is possible."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from gaudi_spec import loading, memory
from gaudi_spec.gaudi import detect
from tests.support.tiny import tiny_checkpoint


@pytest.fixture
def model_copy(tiny_target, tmp_path):
    return Path(shutil.copytree(tiny_target, tmp_path / "model"))


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(loading.Prepared, "load", lambda _: pytest.fail("the weights were loaded"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", ""], "The prompt is empty"),
        (["--prompt", "a", ""], "Prompt 2 is empty"),
        (["--prompt"], "--prompt has no text"),
        (["--prompt", "word " * 300], "context of 256 tokens.*--max_input_tokens"),
        (["--prompt", "a", "word " * 20, "--max_context", 16], "Prompt 2: .*context of 16 tokens"),
        (["--prompt", "caf\udce9"], "not valid Unicode"),
        (["--max_context", 257], "more than the 256 tokens"),
        (["--max_new_tokens", 0], "max_new_tokens must be .* at least 1, not 0"),
        (["--min_new_tokens", 13], "min_new_tokens must be .* from 0 to 12"),
        (["--temperature", "nan"], "temperature must be"),
        (["--top_p", 1.5], "top_p must be .* from 0 to 1"),
        (["--top_k", -1], "top_k must be"),
        (["--seed", 2**64], "seed must be"),
        (["--batch_size", 0], "--batch_size: must be .* from 1 to 4096"),
        (["--batch_size", 10**9], "--batch_size: must be"),
        (["--threads", 0], "--threads: must be"),
        (["--warmup", -1], "--warmup: must be"),
        (["--n_iterations", 0], "--n_iterations: must be"),
        (["--num_assistant_tokens", 16], "auto or from 0 to 15"),
        (["--penalty_alpha", "nan"], "--penalty_alpha must be"),
        (["--stop", ""], "non-empty"),
        (["--bad_words", " "], "cannot be empty"),
        (["--num_return_sequences", 2], "add --do_sample"),
        (["--num_beams", 2, "--quantize", "int8"], "Drop --quantize"),
        (["--force_words", "a"], "needs --num_beams"),
        (["--compare"], "--assistant_model or --prompt_lookup"),
        (["--prompt", "a", "--prompt_file", "b"], "Keep one"),
        (["--prompt_file", "no-such-file.txt"], "Cannot read no-such-file.txt"),
        (["--model_revision", "v2"], "is a folder, which has no revisions"),
        (["--resume"], "--resume continues a --prompt_file"),
        (["--book_source"], "needs --max_input_tokens"),
        (["--model", "./no/such/folder"], "neither a folder nor a Hub name"),
        (["--assistant_model", ""], "name is empty"),
        (["--device", "hpu"], "No Gaudi was found.*--device cpu"),
        (["--quantize_with_bnb"], "needs a Gaudi.*--quantize"),
    ],
    ids=lambda value: ascii(value)[:40] if isinstance(value, list) else "",
)
def test_bad_flags_and_prompts(generate, no_loading, monkeypatch, flags, message):
    monkeypatch.setattr(detect, "card_count", lambda: 0)
    run = generate(*flags)
    assert re.search(message, run.error) and run.out == ""


def test_missing_chat_template(generate, no_loading, model_copy):
    (model_copy / "chat_template.jinja").unlink()
    error = generate("--model", model_copy, "--use_chat_template").error
    assert "no chat template" in error and "--use_chat_template" in error


def test_unwritable_output_dir(generate, no_loading, tmp_path):
    file = tmp_path / "file"
    file.write_text("mine")
    for folder in (file, file / "below"):
        assert f"Cannot write to --output_dir {folder}" in generate(folder=folder).error
    assert file.read_text() == "mine"


@pytest.mark.parametrize("role", ["--model_name_or_path", "--assistant_model"])
def test_truncated_and_missing_weights(generate, model_copy, role):
    weights = model_copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    assert f"{weights} is truncated" in generate(role, model_copy).error
    weights.unlink()
    assert f"{model_copy} has no weights" in generate(role, model_copy).error


@pytest.mark.parametrize("runner", ["native", "torch", "stock"])
def test_too_little_memory_for_the_weights(generate, monkeypatch, runner):
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    assert "Too little memory" in generate("--runner", runner).error


def test_too_little_memory_for_the_cache(generate, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 50 * 2**20)
    assert re.search("Too little memory for a cache.*--batch_size", generate("--batch_size", 4096).error)


def test_failed_allocation_is_explained_and_our_own_faults_are_not_hidden(generate, monkeypatch):
    monkeypatch.setattr(loading.Prepared, "load", lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert "Too little memory" in generate().error
    monkeypatch.setattr(loading.Prepared, "load", lambda _: torch.empty(-1))
    with pytest.raises(RuntimeError):
        generate()


def test_a_secret_in_an_error_is_hidden(generate):
    error = generate("--token", "hf_secret", "--prompt_file", "hf_secret").error
    assert "[hidden]" in error and "hf_secret" not in error


def test_a_model_that_cannot_draft_is_not_compared_with_itself(generate, tmp_path, no_loading):
    folder = tiny_checkpoint(tmp_path / "mamba", "mamba")
    assert "Drop --compare" in generate("--model", folder, "--prompt_lookup", "--compare").error


def test_with_no_compiler_quantizing_asks_for_one(generate, monkeypatch, no_loading):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert generate("--quantize", "int8").error.startswith("Error: The native runner needs a C compiler")
