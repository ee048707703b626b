"""From a file's bytes to its text: compression, size and encoding, and the copy that lets it be read again."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import logging
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TextIO

from gaudi_spec.errors import GaudiSpecError, InputError, require
from gaudi_spec.host.files import user_path

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 * 2**20  # after decompression
MAX_RECORD = 8_000_000  # the characters of one line, row or JSON record, which bounds the memory that parsing takes

_BLOCK = 2**20
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old Office file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh91AY": "compressed with bzip2",
}
_EXPORT = "Save the prompts as plain text, CSV, JSON, JSON Lines, .xlsx or Parquet."
_NAME_IT = (
    "Save the file as UTF-8, or name its encoding: --prompt_encoding cp1252 for what Excel saves in Western Europe "
    "and the Americas, or cp1250, cp1251, gbk and so on."
)


def display_name(path: str | Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


@contextmanager
def open_bytes(path: str | Path) -> Iterator[IO[bytes]]:
    """A seekable copy of the file, unpacked if it is gzipped. `-` is standard input."""
    name = display_name(path)
    with ExitStack() as stack:
        try:
            data = stack.enter_context(_bounded_copy(stack.enter_context(_source(path)), name))
            if head(data).startswith(b"\x1f\x8b"):
                data = stack.enter_context(_bounded_copy(gzip.GzipFile(fileobj=data, mode="rb"), name))  # type: ignore[arg-type]
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(f"{name} is a damaged or incomplete gzip file. Copy it again.") from None
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}. Check the path of the prompt file.") from None
        yield data


def decoded(data: IO[bytes], name: str, encoding: str | None) -> TextIO:
    """The text, seekable, and with every kind of line end read as a newline.

    Only Unicode's encodings show in the bytes. Libraries that guess at others also misread some valid UTF-8.
    """
    for magic, kind in _OTHER_FORMATS.items():
        require(not head(data).startswith(magic), f"{name} is {kind}. {_EXPORT}")
    encoding = encoding or json.detect_encoding(head(data))
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        text = io.TextIOWrapper(data, codec, errors="surrogateescape")
    except (LookupError, ValueError):
        raise InputError(f"There is no text encoding called {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
    _check_text(text, name, encoding)
    return text


def lines(text: TextIO, name: str) -> Iterator[str]:
    """The text's lines from its start. One that is too long is refused before it is in memory."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise InputError(
                f"{name}, line {number}, is over the limit of {MAX_RECORD:,} characters for one prompt. Shorten it."
            )
        yield line


@contextmanager
def _source(path: str | Path) -> Iterator[IO[bytes]]:
    if str(path) == "-":
        require(sys.stdin is not None, "Standard input is closed. Pipe the prompts in, or name a file.")
        if sys.stdin.isatty():
            logger.info("Type one prompt a line, then Ctrl-D.")
        yield sys.stdin.buffer
    else:
        file = user_path(path)
        check_size(file.stat().st_size, str(path))
        with file.open("rb") as stream:
            yield stream


@contextmanager
def _bounded_copy(source: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    with scratch_file() as copy:
        while block := source.read1(_BLOCK):  # type: ignore[attr-defined]  # read() would need Ctrl-D twice
            with writing_scratch():
                copy.write(block)
                copy.flush()
            check_size(copy.tell(), name)
        yield copy


def check_size(size: int, name: str) -> None:
    require(
        size <= MAX_FILE_BYTES,
        f"{name} is over the limit of {MAX_FILE_BYTES // 2**20} MB, uncompressed. Split it, or use --dataset_name.",
    )


def head(data: IO[bytes]) -> bytes:
    data.seek(0)
    opening = data.read(16)
    data.seek(0)
    return opening


def _check_text(text: TextIO, name: str, encoding: str) -> None:
    line = 1
    try:
        while block := text.read(_BLOCK):
            bad = re.search("[\0\ud800-\udfff]", block)
            line += block.count("\n", 0, bad.start() if bad else None)
            if bad:
                fault = "holds a NUL character" if bad[0] == "\0" else f"is not valid {encoding}"
                raise InputError(f"{name}, line {line}, {fault}. {_NAME_IT}")
    except UnicodeError:  # the wide encodings have faults that cannot be escaped
        raise InputError(f"{name} is not valid {encoding}. {_NAME_IT}") from None
    text.seek(0)


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    with writing_scratch():
        file = tempfile.TemporaryFile()  # noqa: SIM115 - closed below
    try:
        yield file
    finally:
        with suppress(OSError):  # closing would repeat a write that has failed, and hide its message
            file.close()


@contextmanager
def writing_scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GaudiSpecError(
            f"Cannot keep a copy of the prompts in {tempfile.tempdir or 'a temporary folder'}: {error.strerror}. "
            "Make room, or set TMPDIR to another folder."
        ) from None
