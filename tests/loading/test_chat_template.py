import json

import pytest

from gaudi_spec.errors import InputError
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.options import LoadOptions

TEMPLATE = "{% for m in messages %}é\n{{ m.content }}{% endfor %}"


def prompts(target, file):
    return prepare(target, None, LoadOptions(chat_template=str(file))).prompts


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.jinja", TEMPLATE.encode()),
        ("t.txt", TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("T.JSON", json.dumps({"chat_template": TEMPLATE}).encode()),
    ],
)
def test_a_file_replaces_the_targets_template(tiny_target, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    encoder = prompts(tiny_target, tmp_path / name)
    assert encoder.tokenizer.decode(encoder.encode("Hi", chat=True)) == "é\nHi"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("absent", None, "Cannot read"),
        ("t.jinja", b"chatml", "no template"),
        ("t.jinja", b"\n{% for m in messages %}", "line 2"),
        ("t.jinja", TEMPLATE.encode("utf-16"), "UTF-8"),
        ("t.json", b"[]", "no JSON object"),
    ],
)
def test_a_bad_file_is_refused_before_any_weights(tiny_target, tmp_path, name, data, message):
    if data:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        prompts(tiny_target, tmp_path / name)
