"""A table in, and the same rows out with their answers."""

import csv
import json

import pytest

from gaudi_spec.cli import main

# Only the main environment has them.
openpyxl, pyarrow, parquet = map(pytest.importorskip, ("openpyxl", "pyarrow", "pyarrow.parquet"))

TICKETS = [
    ["id", "subject", "body"],
    ["007", "=1+1", "It {broke}.\nTwice, é"],
    ["", "", ""],
    ["008", "", ""],
    ["-9", "@home;=2", "#N/A"],
]
TEMPLATE = ["--prompt_template", r"About {Subject}:\n{body}"]
PROMPTS = ["About =1+1:\nIt {broke}.\nTwice, é", "", "About @home;=2:\n#N/A"]
PROPERTIES = {"kind": {"enum": ["=bug"]}, "n": {"const": 3}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["kind", "n"], "additionalProperties": False}


def save(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
            for cell in book.active[book.active.max_row]:
                cell.data_type = "s"
        book.save(path)
    else:
        records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:] if any(row)]
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
    return ["--prompt_file", path]


def load(path):
    if path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))
    if path.suffix == ".xlsx":
        sheet = openpyxl.load_workbook(path).active
        assert {cell.data_type for row in sheet for cell in row} <= {"s", "n"}
        names, *rows = sheet.values
        return [dict(zip(names, row, strict=True)) for row in rows]
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    return list(map(json.loads, path.read_bytes().splitlines()))


@pytest.mark.parametrize(
    ("source", "kind"), [("csv", "xlsx"), ("xlsx", "csv"), ("parquet", "jsonl"), ("csv", "parquet")]
)
def test_tickets_come_back_with_their_ids_and_parsed_json(generate, tmp_path, source, kind):
    flags = [*save(tmp_path / f"in.{source}", TICKETS), *TEMPLATE, "--json_schema", json.dumps(SCHEMA)]
    run = generate(*flags, "--batch_size", 2, "--output_file", tmp_path / f"out.{kind}", length=None)
    assert run.results["input"] == [[prompt] for prompt in PROMPTS]
    assert [line["fields"]["id"] for line in run.generations] == ["007", "008", "-9"]
    first, empty, last = load(tmp_path / f"out.{kind}")
    guard = "'" * (kind == "csv")
    assert {name: value or None for name, value in first.items()} == {
        "id": "007",
        "subject": guard + "=1+1",
        "body": TICKETS[1][2],
        "answer": '{"kind": "=bug", "n": 3}',
        "answer.kind": guard + "=bug",
        "answer.n": "3" if kind == "csv" else 3,
        "finish_reason": "eos",
        "error": None,
    }
    assert (empty["id"], empty["error"]) == ("008", "The prompt is empty. Give some text.")
    assert (last["id"], last["subject"], last["body"]) == ("-9", guard + "@home;=2", "#N/A")


def test_samples_get_rows_and_the_inputs_own_answer_is_kept(generate, tmp_path):
    flags = save(tmp_path / "in.csv", [["question", "Answer", "note", "note", ""], ["Why?", "42", "a", "b", ""]])
    run = generate(*flags, "--do_sample", "--num_return_sequences", 2, "--output_file", tmp_path / "out.jsonl")
    assert [list(row.items())[:6] for row in load(tmp_path / "out.jsonl")] == [
        [
            *{"question": "Why?", "Answer": "42", "note": "a", "note_4": "b"}.items(),
            ("model_sample", n),
            ("model_answer", text),
        ]
        for n, text in enumerate(run.results["text"])
    ]


def test_a_workbook_keeps_control_characters_and_says_what_it_cannot_hold(generate, tmp_path):
    rows = [["prompt", "odd", "long"], ["Hi", "\x1b_x0041_", "a" * 40_000]]
    run = generate(*save(tmp_path / "in.csv", rows), "--output_file", tmp_path / "out.xlsx")
    (row,) = generate("--prompt_file", tmp_path / "out.xlsx").results["fields"]
    assert row["odd"] == rows[1][1] and row["long"].endswith("[cut to fit a cell]") and "too long for Excel" in run.err


def test_an_output_file_alone_can_be_resumed(tiny_target, tmp_path, capsys):
    flags = [
        "--model",
        tiny_target,
        *save(tmp_path / "in.csv", TICKETS),
        *TEMPLATE,
        "--output_file",
        tmp_path / "a.csv",
    ]
    for more in (["--max_new_tokens", 2], ["--max_new_tokens", 5, "--resume"]):
        assert main(list(map(str, [*flags, *more])), command="generate") == 0
    assert "2 are decoded again" in capsys.readouterr().err and (tmp_path / "a.csv.run/results.json").exists()
    assert len(load(tmp_path / "a.csv")) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt_template", "{subjct}: {body}"], "no field 'subjct', but 'subject'"),
        (["--prompt_template", "{subjct}"], "no field 'subjct', but 'subject'"),
        (["--prompt_template", "{{body}}"], "names no field"),
        (["--prompt_template", '{body} as {"a": 1}'], "a brace that is text as {{"),
        (["--prompt_template", "{body"], "without its partner"),
        ([*TEMPLATE, "--column_name", "body"], "Drop --column_name"),
        ([*TEMPLATE, "--output_file", "a.xls"], "must end in one of"),
        ([*TEMPLATE, "--prompt_sheet", "Other"], "--prompt_sheet"),
    ],
)
@pytest.mark.parametrize("source", ["csv", "xlsx", "parquet"])
def test_a_mistake_is_refused_before_the_weights_load(generate, tmp_path, source, flags, message):
    run = generate(*save(tmp_path / f"in.{source}", TICKETS), *flags)
    assert message in run.error and "runner" not in run.err
