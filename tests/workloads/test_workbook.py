import datetime

import pytest

from gaudi_spec.errors import InputError
from gaudi_spec.workloads import text_file
from gaudi_spec.workloads.prompt_file import read_prompt_file

openpyxl = pytest.importorskip("openpyxl")  # only the main environment has it


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    for row in (["Exported today"], [], ["id", "prompt"], [1, "Hi"]):
        book.active.append(row)
    return book


@pytest.fixture
def read(book, tmp_path):
    def read(**options):
        book.save(tmp_path / "a.xlsx")
        return [row.fields for row in read_prompt_file(tmp_path / "a.xlsx", **options)]

    return read


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (7, "000", "007"),
        (7.0, "General", "7"),
        (123456789012345, "General", "123456789012345"),
        (0.1 + 0.2, "General", "0.3"),
        (1.5, "0.00", "1.50"),
        (-1.555, "0.0", "-1.555"),
        (0.07, "0%", "7%"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 30), "dd/mm/yyyy hh:mm", "2024-02-01 09:30:00"),
        ("a_x000D_\nb", "General", "a\nb"),
    ],
)
def test_a_cell_is_read_as_text(book, read, value, form, text):
    book.active["A4"], book.active["A4"].number_format = value, form
    assert read() == [{"id": text, "prompt": "Hi"}]


def test_a_table_may_stand_anywhere_on_its_sheet(book, read):
    book.active.move_range("A3:B4", rows=2, cols=2)
    assert read() == [{"id": "1", "prompt": "Hi"}]


def test_the_sheet_is_found_or_asked_for(book, read):
    book.create_sheet("Notes", 0).append(["Read me"])
    assert len(read()) == 1
    for row in (["prompt"], ["Ho"]):
        (book["More"] if "More" in book else book.create_sheet("More")).append(row)
    with pytest.raises(InputError, match=r"'Sheet', 'More'.*--prompt_sheet"):
        read()
    assert read(sheet="more") == [{"prompt": "Ho"}]


def test_a_formula_without_a_value_is_not_taken_for_an_empty_cell(book, read):
    book.active["A4"] = "=1+1"
    with pytest.raises(InputError, match="cell A4, has a formula"):
        read()


def test_the_limit_counts_what_is_unpacked(book, read, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_FILE_BYTES", 2**20)
    for number in range(40):
        book.active.append([number, f"{number}" + "a" * 30_000])
    with pytest.raises(InputError, match="limit of 1 MB"):
        read()
