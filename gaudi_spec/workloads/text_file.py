"""From a file's bytes to its text: compression, size and encoding."""

from __future__ import annotations

import codecs
import gzip
import io
import logging
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TextIO

from gaudi_spec.errors import InputError, require
from gaudi_spec.host.files import user_path

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 * 2**20  # after decompression

_BLOCK = 2**20
_BYTE_ORDER_MARKS = (  # UTF-32's begins like UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old Office file",
    b"PAR1\x15": "a Parquet file, whose folder --dataset_name can read",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh91AY": "compressed with bzip2",
}
_EXPORT = "Save the prompts as plain text, CSV, JSON or JSON Lines."


def display_name(path: str | Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


@contextmanager
def open_text(path: str | Path, encoding: str | None = None) -> Iterator[TextIO]:
    """The file's text, seekable, and with every kind of line end read as a newline. `-` is standard input."""
    name = display_name(path)
    with ExitStack() as stack:
        try:
            data = stack.enter_context(_bounded_copy(stack.enter_context(_source(path)), name))
            if _head(data).startswith(b"\x1f\x8b"):
                data = stack.enter_context(_bounded_copy(gzip.GzipFile(fileobj=data, mode="rb"), name))  # type: ignore[arg-type]
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(f"{name} is a damaged or incomplete gzip file. Copy it again.") from None
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}. Check the path of the prompt file.") from None
        head = _head(data)
        for magic, kind in _OTHER_FORMATS.items():
            require(not head.startswith(magic), f"{name} is {kind}. {_EXPORT}")
        encoding = _choose_encoding(data, name, encoding)
        data.seek(0)
        yield stack.enter_context(io.TextIOWrapper(data, encoding=encoding))


@contextmanager
def _source(path: str | Path) -> Iterator[IO[bytes]]:
    if str(path) == "-":
        require(sys.stdin is not None, "Standard input is closed. Pipe the prompts in, or name a file.")
        if sys.stdin.isatty():
            logger.info("Type one prompt a line, then Ctrl-D.")
        yield sys.stdin.buffer
    else:
        file = user_path(path)
        _check_size(file.stat().st_size, str(path))
        with file.open("rb") as stream:
            yield stream


@contextmanager
def _bounded_copy(source: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as copy:
        while block := source.read1(_BLOCK):  # type: ignore[attr-defined]  # read() would need Ctrl-D twice
            copy.write(block)
            _check_size(copy.tell(), name)
        yield copy


def _check_size(size: int, name: str) -> None:
    require(
        size <= MAX_FILE_BYTES,
        f"{name} is over the limit of {MAX_FILE_BYTES // 2**20} MB, uncompressed. Split it, or use --dataset_name.",
    )


def _head(data: IO[bytes], size: int = 4096) -> bytes:
    data.seek(0)
    head = data.read(size)
    data.seek(0)
    return head


def _choose_encoding(data: IO[bytes], name: str, given: str | None) -> str:
    head = _head(data)
    marked = next((encoding for mark, encoding in _BYTE_ORDER_MARKS if head.startswith(mark)), None)
    encoding = marked or given or _unmarked_utf16(head) or "utf-8"
    line = _first_bad_line(data, name, encoding)
    if line is None:
        return encoding
    if not (marked or given) and (example := _western_example(data)) and not _first_bad_line(data, name, "cp1252"):
        logger.warning(
            "%s is not UTF-8, so it is read as Windows-1252, as in %r. If that is wrong, pass --prompt_encoding.",
            name,
            example,
        )
        return "cp1252"
    raise InputError(
        f"{name}, line {line}, is not valid {encoding}. Save the file as UTF-8, or name its encoding with "
        "--prompt_encoding (such as cp1252, cp1251, shift_jis or gbk)."
    )


def _unmarked_utf16(head: bytes) -> str | None:
    """Spaces and line ends, at least, have a zero byte there, always on the same side."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) * 20 < len(head) or even == odd:
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _first_bad_line(data: IO[bytes], name: str, encoding: str) -> int | None:
    data.seek(0)
    try:
        text = io.TextIOWrapper(data, encoding=encoding, errors="surrogateescape")
    except (LookupError, ValueError):
        raise InputError(f"There is no text encoding called {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
    number = 0
    try:
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise InputError(f"{name}, line {number}, holds a NUL character, so it is not plain text. {_EXPORT}")
            if not line.isascii() and re.search("[\ud800-\udfff]", line):
                return number
    except UnicodeError:  # the wide encodings have faults that cannot be escaped
        return number + 1
    finally:
        text.detach()
    return None


def _western_example(data: IO[bytes]) -> str | None:
    """Some text with an accent, if the file looks like Windows-1252: high bytes are few, and none form UTF-8."""
    sample = _head(data, MAX_FILE_BYTES)
    high = len(sample) - len(sample.decode("ascii", "ignore"))
    if (
        high * 3 > len(sample)
        or re.search(rb"[\x80-\xff]{4}", sample)
        or not sample.decode("utf-8", "ignore").isascii()
    ):
        return None
    match = re.search(rb"[\x80-\xff]", sample)
    return match and sample[max(0, match.start() - 15) : match.end() + 15].decode("cp1252", "replace")
