"""Each kind of bad input ends in one clear message, before any weights are loaded where that is possible."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from gaudi_spec import cli
from gaudi_spec.gaudi import detect
from gaudi_spec.host import memory
from gaudi_spec.loading import prepare as loading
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
        (["--max_new_tokens", 0], "max_new_tokens: must be a whole number from 1"),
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
        (["--compare"], "--assistant_model nor --prompt_lookup"),
        (["--prompt", "a", "--prompt_file", "b"], "Keep one"),
        (["--prompt_file", "no-such-file.txt"], "Cannot read no-such-file.txt"),
        (["--model_revision", "v2"], "is a folder, which has no revisions"),
        (["--resume"], "--resume continues a --prompt_file"),
        (["--book_source"], "needs --max_input_tokens"),
        (["--model", "./no/such/folder"], "neither a folder nor a Hub name"),
        (["--model", "llama.Q4_0.GGUF"], "no file llama.Q4_0.GGUF.*owner/model:file"),
        (["--compare", "Why?"], "no flag; a prompt goes after --prompt"),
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


def test_a_model_that_cannot_draft_is_not_compared_with_itself(generate, tmp_path):
    folder = tiny_checkpoint(tmp_path / "rwkv", "rwkv")
    assert "Drop --compare" in generate("--model", folder, "--prompt_lookup", "--compare").error


def test_with_no_compiler_quantizing_asks_for_one(generate, monkeypatch, no_loading):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert generate("--quantize", "int8").error.startswith("Error: The native runner needs a C compiler")


def test_a_masked_language_model_is_refused(generate, no_loading, model_copy):
    transformers.BertConfig().save_pretrained(model_copy)
    assert "a bert model, not a causal language model" in generate("--model", model_copy).error


def test_a_folder_that_is_not_quite_a_model(generate, no_loading, tmp_path):
    (tmp_path / "models--owner--name" / "snapshots").mkdir(parents=True)
    assert generate("--model", tmp_path / "models--owner--name").error.endswith("give the name, owner/name.")
    (tmp_path / "q8.gguf").touch()
    assert "q8.gguf is not a GGUF file" in generate("--model", tmp_path).error


@pytest.mark.parametrize("words", [[], ["--model", "any"], ["talk"]])
def test_without_a_command_the_commands_are_listed(words, capsys):
    assert cli.main(words) == 2
    assert re.search("generate.*bench.*serve.*demo.*doctor", capsys.readouterr().err)


def test_a_prompt_does_not_replace_the_results_of_a_file(generate, tmp_path):
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    first = generate("--prompt_file", tmp_path / "prompts.txt")
    results = first.results
    assert results["text"] == [line["text"] for line in first.generations]
    assert "Choose another --output_dir" in generate("--prompt", "Three", folder=first.folder).error
    assert first.results == results


def test_a_prompt_that_the_user_may_not_have_meant_is_named(generate, tmp_path):
    (tmp_path / "p.txt").touch()
    assert "built-in examples" in generate().err
    assert "use --prompt_file" in generate("--prompt", tmp_path / "p.txt").err
    assert "--prompt" not in generate("--prompt", "p\0.txt").err


def test_stop_texts_take_escapes(generate):
    assert generate("--stop", r"\ndef", r"a\\n\t", r"\d").results["settings"]["stop"] == ["\ndef", "a\\n\t", "\\d"]
