"""Schemas, patterns and choices on the command line."""

import json
import re

import pytest

SCHEMA = {"type": "object", "properties": {"é": {"type": "boolean"}}, "required": ["é"], "additionalProperties": False}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_answer_to_a_prompt_file_meets_the_schema_in_a_file(generate, tmp_path, encoding):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, ensure_ascii=False, indent=2), encoding, newline="\r\n")
    (tmp_path / "prompts.txt").write_text("The quick\nA cheap drafter\n")
    flags = [
        "--prompt_file",
        tmp_path / "prompts.txt",
        "--json_schema",
        tmp_path / "schema.json",
        "--max_new_tokens",
        30,
    ]
    run = generate(*flags)
    assert [list(json.loads(text)) for text in run.results["text"]] == [["é"]] * 2
    assert run.results["settings"]["json_schema"] == SCHEMA and run.results["speculation"]["accepted"]
    assert generate(*flags, "--resume", folder=run.folder).code == 0
    assert "json_schema was" in generate(*flags, "--resume", "--json_schema", "{}", folder=run.folder).error


def test_a_pattern_or_a_choice_gives_the_same_text_with_an_assistant(generate, tiny_assistant):
    for flags, pattern in ((["--regex", "[a-z]{3} [0-9]"], "[a-z]{3} [0-9]"), (["--choices", "yes", "no"], "yes|no")):
        results = generate("--prompt", "The quick", "--assistant_model", tiny_assistant, "--compare", *flags).results
        assert re.fullmatch(pattern, results["text"][0]) and results["comparison"]["identical"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--json_schema", "{type: object}"], "not JSON"),
        (["--json_schema", "absent.json"], "cannot read absent.json"),
        (["--json_schema", '{"type": "record"}'], "json_schema cannot be used"),
        (["--regex", "a", "--choices", "b"], "Keep one"),
        (["--regex", "a", "--num_beams", 2], "does not go with --regex"),
        (["--presence_penalty", 3], "from -2 to 2"),
    ],
)
def test_a_bad_constraint_is_refused_before_the_weights_load(generate, flags, message):
    run = generate("--prompt", "The quick", *flags)
    assert message in run.error and "runner" not in run.err
