"""One made-up record in the shape of each well-known dataset."""

import csv
import json
import random

import pytest

from gaudi_spec.errors import InputError
from gaudi_spec.workloads.dataset import read_dataset
from gaudi_spec.workloads.prompt_file import open_rows, read_prompt_file
from tests.support.fuzz import spoiled


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def shared(*turns):
    return [{"from": role, "value": text} for role, text in turns]


CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
RESULT = {"role": "tool", "content": "7"}
# The record, its prompt, and what the log must say.
LAYOUTS = {
    "Alpaca": ({"instruction": "Do.", "input": "This.", "output": "A", "text": "all"}, "Do.\n\nThis.", "'output'"),
    "Alpaca without input": ({"instruction": "Do.", "input": "", "output": "A"}, "Do.", "'instruction', 'input'"),
    "Alpaca with history": (
        {"instruction": "Q2", "input": "", "system": "S", "history": [["Q", "A"]]},
        chat("Q", "A", "Q2", system="S"),
        "'history'",
    ),
    "Dolly": ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, "Q\n\nC", "'response'"),
    "OpenOrca": ({"id": "1", "system_prompt": "S", "question": "Q", "response": "A"}, chat("Q", system="S"), "'id'"),
    "OpenOrca without system": ({"system_prompt": "", "question": "Q"}, chat("Q"), "'system_prompt'"),
    "system and prompt": ({"System": "S", "Prompt": "Q"}, chat("Q", system="S"), "'System'"),
    "ShareGPT": (
        {"id": "1", "conversations": shared(("system", "S"), ("human", "Q"), ("gpt", "A"), ("human", "Q2"))},
        chat("Q", "A", "Q2", system="S"),
        "'conversations'",
    ),
    "ShareGPT answered": (
        {"system": "S", "conversations": shared(("human", "Q"), ("gpt", "A"))},
        chat("Q", system="S"),
        "reference answer",
    ),
    "ShareGPT with a role of its own": (
        {"conversations": shared(("Narrator", "N"), ("human", "Q"))},
        [{"role": "narrator", "content": "N"}, *chat("Q")],
        "'conversations'",
    ),
    "OpenAI chat": ({"messages": chat("Q", "A", "Q2", "A2")}, chat("Q", "A", "Q2"), "reference answer"),
    "OpenAI tools": (
        {"messages": [*chat("Q"), CALL, RESULT], "tools": [{"type": "function"}]},
        [*chat("Q"), CALL | {"content": ""}, RESULT],
        "Left out of the prompts: 'tools'",
    ),
    "OpenAI batch": (
        {"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": chat("Q"), "max_tokens": 9}},
        chat("Q"),
        "'max_tokens'",
    ),
    "OpenAI batch of texts": ({"custom_id": "1", "body": {"model": "m", "prompt": "Q"}}, "Q", "'model'"),
    "OpenAI batch of responses": ({"body": {"instructions": "S", "input": "Q"}}, chat("Q", system="S"), "'input'"),
    "OpenAI evals": ({"input": chat("Q", system="S"), "ideal": "A"}, chat("Q", system="S"), "'ideal'"),
    "Anthropic batch": (
        {"custom_id": "1", "params": {"system": [{"type": "text", "text": "S"}], "messages": chat("Q")}},
        chat("Q", system="S"),
        "'custom_id'",
    ),
    "Gemini batch": (
        {
            "request": {
                "system_instruction": {"parts": [{"text": "S"}]},
                "contents": [{"role": "user", "parts": [{"text": "Q"}]}],
            }
        },
        chat("Q", system="S"),
        "'contents'",
    ),
    "MT-Bench": ({"question_id": 1, "category": "writing", "turns": ["Q", "Q2"]}, "Q", "later turns"),
    "Arena-Hard": ({"question_id": "1", "turns": [{"content": "Q"}]}, "Q", "'turns'"),
    "UltraChat": ({"id": "1", "data": ["Q", "A", "Q2", "A2"]}, chat("Q", "A", "Q2"), "reference answer"),
    "UltraChat 200k": ({"prompt": "Q", "prompt_id": "1", "messages": chat("Q", "A")}, "Q", "prompts: 'messages'"),
    "LIMA": ({"conversations": ["Q", "A"], "source": "s"}, chat("Q"), "reference answer"),
    "SQuAD": ({"title": "T", "context": "C", "question": "Q", "answers": {"text": ["A"]}}, "C\n\nQ", "'title'"),
    "BoolQ": ({"question": "Q", "passage": "C", "answer": True}, "C\n\nQ", "'answer'"),
    "MMLU": ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "Q\n\nA. x\nB. y", "'choices'"),
    "ARC": ({"question": "Q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}}, "Q\n\n1. x\n2. y", "'choices'"),
    "numbers as choices": ({"question": "Q", "choices": [1, 2.5]}, "Q\n\nA. 1\nB. 2.5", "'choices'"),
    "MMMLU": ({"Question": "Q", "A": "x", "B": 2, "C": "", "Answer": "A"}, "Q\n\nA. x\nB. 2", "'A', 'B', 'C'"),
    "MedMCQA": ({"question": "Q", "opa": "x", "opb": "y", "cop": 0}, "Q\n\nA. x\nB. y", "prompts: 'cop'"),
    "Belebele": (
        {"flores_passage": "C", "question": "Q", "mc_answer1": "x", "mc_answer2": "y"},
        "C\n\nQ\n\nA. x\nB. y",
        "'mc_answer2'",
    ),
    "RACE": ({"article": "C", "question": "Q", "options": ["x", "y"]}, "C\n\nQ\n\nA. x\nB. y", "'article'"),
    "LongBench": ({"input": "Q", "context": "C", "answers": ["A"]}, "C\n\nQ", "'context'"),
    "LongBench v2": (
        {"question": "Q", "choice_A": "x", "choice_B": "y", "context": "C"},
        "C\n\nQ\n\nA. x\nB. y",
        "'choice_B'",
    ),
    "an answer called a": ({"question": "Q", "a": "A"}, "Q", "Not part of the prompts: 'a'"),
    "GSM8K": ({"question": "Q", "answer": "A"}, "Q", "Not part of the prompts: 'answer'"),
    "MATH": ({"problem": "Q", "level": "1", "solution": "A"}, "Q", "'solution'"),
    "HumanEval": ({"task_id": "1", "prompt": "def f():\n", "test": "T"}, "def f():\n", "'test'"),
    "a context of no known use": ({"prompt": "Q", "context": "C"}, "Q", "Left out of the prompts: 'context'"),
}


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level("INFO", "gaudi_spec")

    def read(*records, column=None):
        (path := tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, records)))
        with open_rows(path, column, None) as rows:
            return [prompt for prompt, _ in rows]

    return read


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_its_whole_prompt_and_names_the_rest(read, caplog, name):
    record, prompt, word = LAYOUTS[name]
    assert read(record, record) == [prompt, prompt]
    assert word in caplog.text
    assert read(record) == read([record]) == [prompt]


@pytest.mark.parametrize("name", ["Alpaca", "Alpaca with history", "OpenOrca", "ShareGPT", "MT-Bench", "LIMA", "ARC"])
def test_a_layout_survives_export_as_csv(tmp_path, name):
    record, prompt, _ = LAYOUTS[name]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(file).writerows([record, cells])
    assert [row.prompt for row in read_prompt_file(tmp_path / "a.csv")] == [prompt]


@pytest.mark.parametrize("name", ["Dolly", "ShareGPT answered", "OpenAI batch", "UltraChat"])
def test_a_dataset_is_read_as_its_file_is(read, tmp_path, tmp_path_factory, monkeypatch, name):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    record, prompt, _ = LAYOUTS[name]
    assert read(record) == [prompt]
    assert list(read_dataset(str(tmp_path))) == list(read_prompt_file(tmp_path / "test.jsonl"))


def test_named_columns_are_read_alone_or_joined(read, caplog):
    record = {"system": "S", "instruction": "Q", "input": "I", "a+b": "sum", "n": 7}
    assert read(record, column="instruction") == ["Q"]
    assert "Left out of the prompts: 'system', 'input'" in caplog.text
    assert read(record, column="input+n+Instruction") == ["I\n\n7\n\nQ"]
    assert read(record, column="system+input") == [chat("I", system="S")]
    assert read(record, column="a+b") == ["sum"]
    with pytest.raises(InputError, match="no field 'other'"):
        read(record, column="input+other")


def test_a_row_with_no_question_keeps_its_place_as_an_empty_prompt(read):
    rows = [{"messages": chat("Q", "A")[1:]}, {"messages": []}, {"system": "S", "prompt": None}, {"prompt": "Q"}]
    assert read(*rows) == ["", "", "", "Q"]
    assert read({"instruction": "", "input": "I"}) == [""]


def test_the_arguments_of_a_call_keep_their_order(read):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"z": 1, "a": 2}}}]}
    (prompt,) = read({"messages": [*chat("Q"), call, RESULT]})
    assert list(prompt[1]["tool_calls"][0]["function"]["arguments"]) == ["z", "a"]


def test_spoiled_records_give_prompts_or_one_line(read):
    dice, outcomes = random.Random(0), set()
    for _ in range(1000):
        record = dice.choice(list(LAYOUTS.values()))[0]
        try:
            prompts = read(record, spoiled(record, dice), column=dice.choice([None, None, None, "question+context"]))
        except InputError as error:
            assert "\n" not in str(error)
            outcomes.add("refused")
        else:
            assert all(isinstance(one, str) or all(isinstance(m["content"], str) for m in one) for one in prompts)
            outcomes.add("read")
    assert outcomes == {"read", "refused"}
