import csv
import gzip
import io
import json
import random
import re
import sys

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from gaudi_spec.errors import InputError
from gaudi_spec.workloads import text_file
from gaudi_spec.workloads.prompt_file import open_rows, read_prompt_file

PROMPTS = ["Write a poem, please.", "Where is the café?", 'Say "hi"; then stop.']
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


ROWS = [[number, prompt, "question"] for number, prompt in enumerate(PROMPTS)]
RECORDS = [{"id": number, "prompt": prompt} for number, prompt in enumerate(PROMPTS)]
CLEAN = {
    "a.txt": "\n".join(PROMPTS) + "\n",
    "a.csv": table([["id", "prompt", "kind"], *ROWS]),
    "a.jsonl": lines(RECORDS),
    "a.json": json.dumps(RECORDS, indent=2, ensure_ascii=False) + "\n",
}
SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be, unmarked": lambda text: text.encode("utf-16-be"),
    "utf-16-le, unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, *args, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [row.error or row.prompt for row in read_prompt_file(path, *args, **options)]

    return read


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_every_way_of_saving_gives_the_clean_prompts(read, name, way):
    assert read(name, SAVED[way](CLEAN[name])) == PROMPTS


@pytest.mark.parametrize("name", CLEAN)
def test_standard_input_is_recognised_by_its_content(monkeypatch, name):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CLEAN[name].encode()))))
    rows = read_prompt_file("-")
    assert [row.prompt for row in rows] == [row.prompt for row in rows] == PROMPTS


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "above",
    [[], [["Prompts"]], [["Prompts", "", ""], ["", "", ""]], [["Exported", "2024"], ["By", "A, B; C"]], [["sep=;"]]],
)
@pytest.mark.parametrize("name", ["prompt", " PROMPT ", "Question"])
def test_table_under_titles_with_any_separator_and_case(read, separator, above, name):
    assert read("A.CSV", table([*above, ["id", name, "kind"], ROWS[0], ["", "", ""], *ROWS[1:]], separator)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.csv", "prompt\nText, audio or video?\n", None, ["Text, audio or video?"]),
        ("a.csv", "prompt\nOne, two; three\n", None, ["One, two; three"]),
        ("a.csv", 'prompt,id\r\n"def f():\r\n    pass \r\n",1\r\n', None, ["def f():\n    pass \n"]),
        ("a.csv", ",prompt\n0,question\n1,text\n", None, ["question", "text"]),
        ("a.csv", "id,prompt\n1,\n2\n3,x\n", None, ["", "", "x"]),
        ("a.csv", "id,question,category\n1,Why?,chat\n2,Say hello.,conversation\n", None, ["Why?", "Say hello."]),
        ("a.csv", "text,kind\nWhy,chat\nHow,prompt\nWho,chat\n", None, ["Why", "How", "Who"]),
        ("a.csv", "question\nWhy\nprompt\nWho\n", None, ["Why", "prompt", "Who"]),
        ("a.csv", "Prompts\n\nprompt\nWhy\n", None, ["Why"]),
        ("a.tsv", "id\tquestion\n1\tCue, prompt, hint\n2\tb\n", None, ["Cue, prompt, hint", "b"]),
        ("a.tsv", 'id\tprompt\n1\t"Hi" in French?\n2\tb\n3\t15"\n', None, ['"Hi" in French?', "b", '15"']),
        ("a.tsv", 'id\tprompt\n1\t"Hi in French?\n2\tb\n3\t15"\n', None, ['"Hi in French?', "b", '15"']),
        ("a.tsv", 'prompt\n"Hi" in French?\nb\n15"\n', None, ['"Hi" in French?', "b", '15"']),
        ("a.tsv", 'id\tprompt\n1\t"One\n""two"""\n', None, ['One\n"two"']),
        ("a.txt", "x²+y²=?\n", None, ["x²+y²=?"]),
        ("a.txt", "→ ← ?\n", None, ["→ ← ?"]),
        ("a.csv", "prompt;My Text\na;b\n", "my_text", ["b"]),
        ("a.csv", table([["messages"], [json.dumps(CHAT)]]), None, [CHAT]),
        ("a.csv", 'prompt\n"[1, 2]"\n', None, ["[1, 2]"]),
        ("a.txt", "id\tPrompt\r\n1\tHi\r\n".encode("utf-16"), "prompt", ["Hi"]),
        (
            "a.txt",
            "Give synonyms for quick, prompt\nHi, please\n",
            None,
            ["Give synonyms for quick, prompt", "Hi, please"],
        ),
        ("a.txt", "Text, audio or video?\nB\n", None, ["Text, audio or video?", "B"]),
        ("a.txt", "one\u2028line\x0cstill\n", None, ["one\u2028line\x0cstill"]),
        ("prompts", "[INST] Hi [/INST]\n", None, ["[INST] Hi [/INST]"]),
        ("a.json", '["a", "b"]', None, ["a", "b"]),
        ("a.json", '{"Prompts": ["a", "b"], "version": 1}', None, ["a", "b"]),
        ("a.json", '{"name": "set", "data": [{"text": "a"}]}', None, ["a"]),
        ("a.json", '{"prompt": "a", "tags": ["x"]}', None, ["a"]),
        ("a.json", json.dumps(CHAT), None, [CHAT]),
        ("a.json", json.dumps({"messages": CHAT}), None, [CHAT]),
        ("a.json", lines(RECORDS), None, PROMPTS),
        ("a.jsonl", json.dumps(RECORDS), None, PROMPTS),
        ("a.jsonl", '{\n"prompt": "a"\n}\n\ufeff{\n"prompt": "b"\n}', None, ["a", "b"]),
        ("a.jsonl", lines(["a", CHAT, {"messages": CHAT}, {"PROMPT": None}]), None, ["a", CHAT, CHAT, ""]),
        ("a.jsonl", lines([{"turns": ["first", "second"]}]), None, ["first"]),
        ("a.jsonl", lines([{"instruction": "a", "input": "b"}]), "input", ["b"]),
        ("a.jsonl", lines([[{"Role": "User", "content": [{"type": "text", "text": "Hi"}]}]]), None, [CHAT[1:]]),
    ],
)
def test_layouts(read, name, content, column, expected):
    assert read(name, content, column) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "no prompts"),
        ("a.csv", "id,prompt\n", "no prompts"),
        ("a.json", "[]", "no prompts"),
        ("a.csv", "Hello,1\nWorld,2\n", "first row has 'Hello', '1'.*add a header"),
        ("a.csv", "Hello,poem\nWhy?,question\nWorld,poem\n", "add a header"),
        ("a.csv", "question,query\na,b\n", "'question', 'query'.*--column_name"),
        ("a.csv", "1,Say hi,chat\n2,Say hello,conversation\n3,Go on,chat\n", "add a header"),
        ("a.tsv", 'id\tprompt\n1\t"one\ntwo"\n2\t"open\n', "line 4, has an unpaired quote"),
        ("a.csv", table([["prompt"], [CHAT]]), "line 2: 'prompt' holds a list that is not JSON"),
        ("a.csv", "question,choices\nWhich?,['a' 'b']\n", "'choices' holds a list that is not JSON"),
        ("a.csv", "prompt,prompt\na,b\n", "several fields"),
        ("a.csv", "id,prompt\n1,a\n2,Hello, world\n", "line 3, has more cells"),
        ("a.csv", 'id,prompt\n\n1,"open\n2,b\n', "line 3, has an unpaired quote"),
        ("a.csv", "```csv\nprompt\na\n```\n", "Markdown fence"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b",}\n]', "line 3, is not valid JSON"),
        ("a.jsonl", '{"title": "a", "body": "b"}\n', "'title', 'body'.*--column_name"),
        ("a.jsonl", '{"prompt": 7}\n', "line 1: a prompt is a text"),
        ("a.json", json.dumps([[*CHAT, {"role": "user"}]]), "item 1: each message"),
        pytest.param("a.json", "[" * 100_000, "nests too deeply", id="deep"),
        ("a.txt", "ok\nЮлия, дыши\n".encode("cp1251"), "line 2, is not valid utf-8.*--prompt_encoding"),
        ("a.txt", "空はなぜ青いのですか。\n".encode("shift_jis"), "--prompt_encoding"),
        ("a.txt", b"some text that ends in a NUL, as fixed-width exports do\0\n", "NUL"),
        ("a.xlsx", b"PK\x03\x04rest", "workbook"),
        pytest.param("a.txt.gz", gzip.compress(b"abc" * 100)[:-9], "damaged or incomplete gzip", id="gzip"),
    ],
)
def test_ambiguous_or_broken_file_is_named(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"prompt": "b",}', "is not valid JSON"),
        ('{"prompt": "b', "is not valid JSON"),
        ('{"title": "b"}', "has no field"),
        ('{"prompt": 7}', "a prompt is a text"),
    ],
)
@pytest.mark.parametrize("place", range(3))
def test_a_bad_line_keeps_its_place_as_an_error(read, bad, message, place):
    good = ['{"prompt": "a"}', '{"prompt": "c"}']
    rows = read("a.jsonl", "\n".join([*good[:place], bad, *good[place:]]))
    assert re.search(f"line {place + 1}.*{message}", rows.pop(place)) and rows == ["a", "c"]


def test_a_row_that_lost_its_prompt_does_not_offer_another_field(read):
    assert "no field 'prompt'" in read("a.jsonl", '{"prompt": "a", "text": "x"}\n{"text": "y"}\n')[1]


def test_a_code_page_is_never_guessed(read):
    polish = "Jak się masz? Opowiedz mi o tym.".encode("cp1250")
    assert read("a.txt", polish, encoding="cp1250") == ["Jak się masz? Opowiedz mi o tym."]
    with pytest.raises(InputError, match="no text encoding called"):
        read("a.txt", polish, encoding="hex")
    with pytest.raises(InputError, match="line 1, is not valid utf-8"):
        read("a.txt", polish)


@pytest.mark.parametrize(
    ("name", "content", "word"),
    [
        ("a.csv", "Made,today\nid,prompt\n1,a\n", "header of .* is line 2"),
        ("a.csv", 'id,prompt\n1,"Hi in French?\n2,b\n3,15"\n', "one row of lines 2 to 4"),
        ("a.json", '[{}, {"prompt": "a"}]', "1 empty records"),
        ("a.json", '{"system": "Be brief.", "data": [{"prompt": "a"}]}', "Not part of the prompts: 'system'"),
    ],
)
def test_nothing_is_skipped_or_merged_without_a_word(read, caplog, name, content, word):
    caplog.set_level("INFO", "gaudi_spec")
    assert len(read(name, content)) == 1 and re.search(word, caplog.text)


LONG = "x" * 300


@pytest.fixture
def small_records(monkeypatch):
    monkeypatch.setattr(text_file, "MAX_RECORD", 200)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", f"a\n{LONG}\n"),
        ("a.csv", f"prompt\n{LONG}\n"),
        ("a.jsonl", lines(["a", LONG])),
        ("a.jsonl", lines([{"prompt": LONG}, {"prompt": "a"}])),
        ("a.jsonl", lines([{"messages": CHAT * 9}])),
        ("a.json", json.dumps(CHAT * 9)),
        ("a.json", json.dumps({"train": RECORDS * 9, "test": RECORDS * 9})),
    ],
    ids=range(7),
)
def test_a_record_over_the_limit_is_refused(read, small_records, name, content):
    with pytest.raises(InputError, match="is over the limit of 200 characters"):
        read(name, content)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "document", [RECORDS * 9, {"version": 1.25, "data": RECORDS * 9, "by": None}, {"prompts": PROMPTS * 9}]
)
def test_a_list_longer_than_a_record_is_read_item_by_item(read, small_records, document, indent):
    assert read("a.json", json.dumps(document, indent=indent)) == PROMPTS * 9


def test_a_flood_of_empty_records_is_refused_early(read, small_records):
    with pytest.raises(InputError, match="over 10,000 empty records"):
        read("a.json", "[" + "{}," * 20_000 + "never parsed")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_size_limit_counts_uncompressed_bytes(read, monkeypatch, pack):
    monkeypatch.setattr(text_file, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(InputError, match="limit of 1 MB"):
        read("a.txt", pack(b"a\n" * 2**20))


def test_missing_file_and_folder(tmp_path):
    for path in (tmp_path / "none.txt", tmp_path):
        with pytest.raises(InputError, match="Cannot read"):
            read_prompt_file(path)


def test_limit_and_records(read, tmp_path):
    assert read("a.jsonl", CLEAN["a.jsonl"], limit=2) == PROMPTS[:2]
    with open_rows(tmp_path / "a.jsonl", None, None) as rows:
        assert list(rows) == list(zip(PROMPTS, RECORDS, strict=True))


@given(
    prompts=st.lists(st.text('ab ,;|\t\n"é中😀[{', min_size=1).map(lambda text: f"x{text}x"), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, prompts, separator):
    assume(separator != "\t" or not any("\n" in one and "\t" in one for one in prompts))  # each line may be a row
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(table([["id", "prompt"], *enumerate(prompts)], separator).encode())
    assert [(row.fields["id"], row.prompt) for row in read_prompt_file(path)] == [
        (str(number), prompt) for number, prompt in enumerate(prompts)
    ]


def test_mutated_files_give_prompts_or_a_message(read):
    rng = random.Random(0)
    seeds = [*CLEAN.items(), ("b.json", json.dumps([{"messages": CHAT}])), ("b", CLEAN["a.csv"])]
    pieces = [b'"', b",", b"\n", b"\r", b"[", b"]", b"{", b"}", b"\0", b"\xff", b"\\ud800", b"null", b"prompt", b"\x1f"]
    outcomes = set()
    for _ in range(500):
        name, text = rng.choice(seeds)
        data = bytearray(rng.choice(list(SAVED.values()))(text))
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(data) + 1)
            data[start : start + rng.choice([0, 1, 8, 1000])] = rng.choice([*pieces, rng.randbytes(2), b""])
        try:
            assert all(
                isinstance(prompt, str | list) for prompt in read(name, bytes(data), rng.choice([None, "prompt"]))
            )
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
