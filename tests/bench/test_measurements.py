import pytest

from gaudi_spec.bench.measurements import read_measurements
from gaudi_spec.errors import InputError

LINE = '{"format_version":1,"record":{"ranks":[0]}}'
REPORT = f"ok      Card    {{odd}}\nok      Measurements          {LINE}\nok      CPU fall-backs   0\n"


@pytest.mark.parametrize("text", [LINE, REPORT, REPORT.replace("\n", "\r\n")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_or_a_report_is_read_as_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_measurements(str(tmp_path / "file"))["record"] == {"ranks": [0]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no measurements"),
        (REPORT[:70], "no measurements"),
        ("{}", "no measurements"),
        (LINE.replace("1", "2"), "Update"),
    ],
)
def test_any_other_file_is_one_message(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match=message):
        read_measurements(str(tmp_path / "file"))
