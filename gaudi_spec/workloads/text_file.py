"""From a file's bytes to its text: compression, size and encoding."""

from __future__ import annotations

import codecs
import gzip
import io
import logging
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TextIO

import charset_normalizer

from gaudi_spec.errors import InputError, require
from gaudi_spec.host.files import user_path
from gaudi_spec.workloads.scratch import scratch_file, writing_scratch

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 * 2**20  # after decompression
MAX_RECORD = 8_000_000  # the characters of one line, row or JSON record, which bounds the memory that parsing takes

_BLOCK = 2**20
# Given more to choose from, charset-normalizer misreads short files.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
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
_NAME_IT = "Save the file as UTF-8, or name its encoding with --prompt_encoding (such as cp1252, cp1251 or gbk)."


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
        encoding = encoding or _detect_encoding(data, name)
        try:
            codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
            text = stack.enter_context(io.TextIOWrapper(data, codec, errors="surrogateescape"))
        except (LookupError, ValueError):
            raise InputError(f"There is no text encoding called {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
        _check_text(text, name, encoding)
        yield text


def lines(text: TextIO, name: str) -> Iterator[str]:
    """The text's lines from its start. One that is too long is refused before it is in memory."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise too_long(f"{name}, line {number}")
        yield line


def too_long(where: str) -> InputError:
    return InputError(f"{where}, is over the limit of {MAX_RECORD:,} characters for one prompt. Shorten or remove it.")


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
    with scratch_file() as copy:
        while block := source.read1(_BLOCK):  # type: ignore[attr-defined]  # read() would need Ctrl-D twice
            with writing_scratch():
                copy.write(block)
                copy.flush()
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


def _detect_encoding(data: IO[bytes], name: str) -> str:
    # Prompts may be all symbols, which the library scores as mess. So UTF-8 has a wide allowance, and goes first.
    matches = charset_normalizer.from_bytes(
        _head(data, MAX_FILE_BYTES), cp_isolation=_ENCODINGS, threshold=2.0, preemptive_behaviour=False
    )
    match = min(matches, key=lambda one: one.encoding != "utf_8", default=None)
    if match is not None and (match.encoding == "utf_8" or match.bom):
        return match.encoding
    if match is None or match.chaos > 0.2:  # the library's own default
        raise InputError(f"{name} is neither Unicode nor Windows-1252 text. {_NAME_IT}")
    example = re.search(r"[\x20-\x7e]{0,15}[^\x00-\x7f].{0,15}|\Z", str(match)[:_BLOCK])
    logger.warning(
        "%s is not UTF-8, so it is read as %s, as in %r. If that is wrong, pass --prompt_encoding.",
        name,
        "Windows-1252" if match.encoding == "cp1252" else match.encoding,
        (example and example[0]) or str(match)[:30],
    )
    return match.encoding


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
