"""JSON values read one at a time, so that memory is bounded by the largest and not by the file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from gaudi_spec.errors import InputError
from gaudi_spec.workloads import text_file

_DECODER = json.JSONDecoder(strict=False)  # a raw tab or line break in a string can mean only one thing
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark at each seam
_BLOCK = 2**16
_MARGIN = 16  # this near the buffer's end, a number, a literal or an escape may have been cut


class ValueTooLongError(Exception):
    """The next value is over the limit of one record. None of it has been consumed."""


class JsonStream:
    def __init__(self, text: TextIO, name: str) -> None:
        text.seek(0)
        self.line = 1
        self._text = text
        self._name = name
        self._buffer = ""
        self._at = 0

    @property
    def where(self) -> str:
        return f"{self._name}, line {self.line}"

    def peek(self) -> str:
        """The next character that is not a space; empty at the end of the file."""
        while True:
            self._consume(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def expect(self, marks: str) -> str:
        """Consume one of these characters."""
        if not (mark := self.peek()) or mark not in marks:
            raise self._invalid(f"Expecting {' or '.join(map(repr, marks))}", self._at)
        self._at += 1
        return mark

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated string") or error.pos + _MARGIN > len(self._buffer)
                if not (cut and self._read_more()):
                    raise self._invalid(error.msg.removesuffix(" at"), error.pos) from None
            except (ValueError, RecursionError):
                raise InputError(f"{self.where}, nests too deeply or holds too long a number.") from None
            else:
                if end + _MARGIN <= len(self._buffer) or not self._read_more():
                    self._consume(end)
                    return value

    def items(self) -> Iterator[Any]:
        """The items of the list that comes next, which is not empty."""
        self.expect("[")
        yield self.value()
        while self.expect(",]") == ",":
            yield self.value()

    def _consume(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        room = text_file.MAX_RECORD + _MARGIN - held
        if room <= 0:
            raise ValueTooLongError
        if more := self._text.read(min(max(3 * held, _BLOCK), room)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _invalid(self, reason: str, position: int) -> InputError:
        fault = self.line + self._buffer.count("\n", self._at, min(position, len(self._buffer.rstrip())))
        start = "" if fault == self.line else f" (in the value that starts on line {self.line})"
        return InputError(
            f"{self._name}, line {fault}{start}, is not valid JSON: {reason}. JSON has double quotes, and no "
            "comments or trailing commas. For one prompt a line, use a .txt file."
        )
