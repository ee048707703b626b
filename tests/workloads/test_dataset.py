import json
import sys

import pytest

from gaudi_spec.errors import GaudiSpecError, InputError
from gaudi_spec.workloads import book
from gaudi_spec.workloads.dataset import read_dataset

CHAT = [{"role": "user", "content": "Hi"}]


def prompts(rows):
    return [row.prompt for row in rows]


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Writes splits into a folder that the datasets library reads without the network."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def write(**splits):
        folder = tmp_path / "data"
        folder.mkdir()
        for split, rows in splits.items():
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(folder)

    return write


def test_test_split_and_first_text_column_are_the_defaults(dataset):
    rows = [{"id": number, "title": f"t{number}", "body": f"b{number}"} for number in range(5)]
    name = dataset(train=rows[:2], test=rows[2:])
    assert prompts(read_dataset(name)) == ["t2", "t3", "t4"]
    assert prompts(read_dataset(name, "body", split="train", limit=1)) == ["b0"]
    with pytest.raises(InputError, match=r"no field 'nope'.*'title', 'body'"):
        read_dataset(name, "nope")
    with pytest.raises(InputError, match="no split 'dev'"):
        read_dataset(name, split="dev")


def test_messages_come_before_an_earlier_text_column(dataset):
    assert prompts(read_dataset(dataset(train=[{"source": "web", "messages": CHAT}]))) == [CHAT]


def test_unloadable_dataset_gets_one_line(dataset):
    with pytest.raises(InputError, match=r"^Cannot load the dataset [^\n]*$"):
        read_dataset(dataset())


def test_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(GaudiSpecError, match=r"pip install .*datasets"):
        read_dataset("any")


def test_book_is_downloaded_once(tmp_path, monkeypatch):
    source = tmp_path / "source.txt"
    monkeypatch.setenv("GAUDI_SPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(book, "BOOK_URL", source.as_uri())
    with pytest.raises(GaudiSpecError, match="any long text"):
        book.read_book(3)
    source.write_bytes(b"\xef\xbb\xbfone two\r\n\r\nthree four")
    assert book.read_book(3) == "one two three"
    source.unlink()
    assert book.read_book(9) == "one two three four"
