"""Runs that earlier releases began are finished by their own command, as those releases would have.

Each folder of `released` has what that commit wrote on 5 March 2025, by its clock, for `command` and `dated_model`:
the first three lines of its journal, and in whole.json the token ids and texts of the whole run.
"""

import json
import shutil
from pathlib import Path

import pytest

from gaudi_spec.cli import main
from gaudi_spec.jobs.resume import _digests
from tests.support.tiny import CHAT_TEMPLATE, tiny_checkpoint, tiny_tokenizer

RELEASED = Path(__file__).with_name("released")


def command(release):
    chat = ["--use_chat_template"] * (release == "3e139fb")
    return [
        "--model_name_or_path",
        "target",
        "--prompt_file",
        "prompts.jsonl",
        "--output_dir",
        "out",
        "--do_sample",
        *chat,
    ]


def dated_model(folder):
    """Its template writes the date, and today's release would sample it otherwise."""
    tiny_checkpoint(folder, tokenizer=tiny_tokenizer(chat_template="{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE))
    Path(folder, "generation_config.json").write_text('{"eos_token_id": 0, "do_sample": true, "top_k": 1}')


@pytest.fixture(params=["3e139fb", "e6516fb"])
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / request.param, tmp_path / "run"))
    dated_model("target")
    recipe = json.loads((path := Path("out/generations.settings.json")).read_text())
    if "files" in recipe:  # the bytes of a saved model depend on the release of transformers
        path.write_text(json.dumps(recipe | {"files": {"model_name_or_path": _digests(Path("target"))}}))
    return request.param


def resume(release, *flags):
    return main([*command(release), "--resume", "--threads", "1", *flags], command="generate")


def test_it_is_finished_as_it_would_have_been_also_after_another_break(release, capsys):
    journal = Path("out/generations.jsonl")
    begun, whole = journal.read_bytes(), json.loads(Path("whole.json").read_text(encoding="utf-8"))
    for done in (3, 4):
        assert resume(release) == 0
        assert f"{done} of 6 sequences are done" in capsys.readouterr().err
        results = json.loads(Path("out/results.json").read_bytes())
        assert {key: results[key] for key in whole} == whole and journal.read_bytes().startswith(begun)
        journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:4]))


@pytest.mark.parametrize(("least", "message"), [(2, "before --min_new_tokens"), (0, "within its reasoning")])
def test_it_is_refused_where_a_stop_string_now_means_something_else(release, capsys, least, message):
    recipe = json.loads((path := Path("out/generations.settings.json")).read_text())
    recipe["settings"] |= {"stop": ["never"], "min_new_tokens": least}
    path.write_text(json.dumps(recipe))
    first = json.loads((journal := Path("out/generations.jsonl")).read_bytes().splitlines()[0])
    journal.write_text(json.dumps(first | {"reasoning": "Hm."}) + "\n")
    assert resume(release, "--stop", "never", "--min_new_tokens", str(least)) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "message"), [("token_ids", "name that one in GAUDI_SPEC_ISA"), ("output", "read prompt 1 otherwise")]
)
def test_it_is_refused_if_its_answers_would_not_be_given_here(release, capsys, key, message):
    journal = Path("out/generations.jsonl")
    first, *others = map(json.loads, journal.read_bytes().splitlines())
    first[key] = first[key][::-1]
    journal.write_text("".join(json.dumps(line) + "\n" for line in (first, *others)))
    before = {path: path.read_bytes() for path in Path("out").glob("generations.*")}
    assert resume(release) == 2 and message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before
