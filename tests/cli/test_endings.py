"""Answers end where the model ends them, a cut one shows, and nothing of the user's is replaced."""

import json

import pytest

from gaudi_spec.cli import main
from tests.support.tiny import greedy_reference, tiny_checkpoint, tiny_model, tiny_tokenizer

LONG_JSON = {"type": "object", "properties": {"a": {"type": "string", "minLength": 150}}, "required": ["a"]}


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("The quick\n")
    return ["--prompt_file", tmp_path / "prompts.txt"]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("from_file", [False, True])
def test_only_a_raw_prompt_has_upstreams_defaults(generate, prompts, tmp_path, chat, from_file):
    text = "<user>The quick\n<assistant>" if chat else "The quick"
    ids = greedy_reference(tiny_model(), tiny_tokenizer().encode(text), 200)
    late = next(at for at in range(101, 200) if ids[at] not in ids[:at])
    flags = [*(prompts if from_file else ["--prompt", "The quick"]), *["--use_chat_template"] * chat]
    model = tiny_checkpoint(tmp_path / "model", eos_token_id=ids[late])
    run = generate("--model", model, *flags, length=None)
    raw = not (chat or from_file)
    assert run.results["token_ids"] == [ids[: 100 if raw else late + 1]]
    assert run.results["settings"]["ignore_eos"] == raw and "[cut" not in run.out and "Warning" not in run.err


def test_a_cut_answer_shows_in_every_output(generate, prompts, tmp_path):
    run = generate(*prompts, "--output_file", tmp_path / "answers.jsonl")
    assert "\n[cut after 12 tokens]\n" in run.out and "Answers that were cut" in run.out
    assert run.err.splitlines()[-1].startswith("Warning: Answers: 1, of which cut: 1, and errors: 0. Raise")
    row = json.loads((tmp_path / "answers.jsonl").read_bytes())
    assert [row["finish_reason"], run.generations[0]["finish_reason"], *run.results["finish_reason"]] == ["length"] * 3


@pytest.mark.parametrize("from_file", [False, True])
def test_cut_json_is_its_rows_error(generate, prompts, from_file):
    run = generate(*(prompts if from_file else ["--prompt", "The quick"]), "--json_schema", json.dumps(LONG_JSON))
    (error,) = run.results["errors"]
    assert "The JSON was cut after 12 tokens" in error["error"] and error["error"] in run.out
    assert "of which cut: 1, and errors: 1" in run.err


def test_texts_among_chats_are_chats(generate, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Hi"}\n{"system": "Be brief.", "prompt": "Hi"}\n')
    outputs = generate("--prompt_file", tmp_path / "a.jsonl").results["output"]
    assert [text.partition("Hi")[0] for (text,) in outputs] == ["<user>", "<system>Be brief.\n<user>"]


@pytest.mark.parametrize("name", ["results.json", "generations.settings.json", "generations.jsonl", "answers.csv"])
@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_anothers_file_is_not_replaced(generate, prompts, tmp_path, name, resume):
    (tmp_path / name).write_text(theirs := '{"format_version": 1, "accuracy": 0.9}')
    run = generate(*prompts, *resume, "--output_file", tmp_path / "answers.csv", folder=tmp_path)
    assert "generations" in run.error or name in run.error
    assert (tmp_path / name).read_text() == theirs and "runner" not in run.err


def test_our_files_are_replaced_until_they_are_edited_or_read(generate, tmp_path):
    flags, table = ["--prompt", "Hi", "--output_file", tmp_path / "a.csv"], tmp_path / "a.csv"
    assert generate(*flags, folder=tmp_path).code == generate(*flags, folder=tmp_path).code == 0
    assert "is the prompt file" in generate("--prompt_file", table, *flags[2:], folder=tmp_path).error
    table.write_bytes(edited := table.read_bytes() + b"my note")
    assert "a.csv exists" in generate(*flags, folder=tmp_path).error and table.read_bytes() == edited


@pytest.mark.parametrize("name", ["bench.json", "bench.md", "bench.png"])
def test_a_benchmark_replaces_no_others_file(tiny_target, tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert main(["bench", "--model", tiny_target, "--output_dir", str(tmp_path)]) == 2
    assert f"{name} exists" in capsys.readouterr().err and (tmp_path / name).read_text() == "mine"
