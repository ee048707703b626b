"""Any number of rows, in constant memory."""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from gaudi_spec.apis.batch import BatchLine
from gaudi_spec.errors import InputError, require
from gaudi_spec.workloads.fields import as_text
from gaudi_spec.workloads.text_file import scratch_file, writing_scratch

Prompt = str | list[dict[str, Any]]  # a text, or chat messages

MAX_PROMPTS = 10_000_000
_MOST_BAD_AT_FIRST = 100  # then it is the file or a flag that is wrong


@dataclass(frozen=True)
class InputRow:
    prompt: Prompt = ""  # a provider's line has its prompt in its body
    fields: dict[str, Any] = field(default_factory=dict)  # the record's own, which go with its answer
    line: BatchLine | None = None  # if it asks for more than an answer to its prompt
    error: str | None = None  # why it cannot be read


class PromptSet:
    """A snapshot on disk: standard input can be read again, and editing the source does not disturb a run."""

    def __init__(self, rows: Iterable[InputRow]) -> None:
        stack = ExitStack()
        self._file = stack.enter_context(scratch_file())
        weakref.finalize(self, stack.close)
        self.has_chats = self.has_lines = False
        self.provider: str | None = None  # whose batch file it is
        self._count, bad, first_error = 0, 0, None
        digest = hashlib.sha256()
        with writing_scratch():
            for row in rows:
                self._count += 1
                require(self._count <= MAX_PROMPTS, f"A run takes at most {MAX_PROMPTS:,} prompts. Split the input.")
                bad, first_error = bad + bool(row.error), first_error or row.error
                if bad == self._count == _MOST_BAD_AT_FIRST:
                    break
                self.has_chats |= not isinstance(row.prompt, str)
                self.has_lines |= row.line is not None
                self.provider = self.provider or (row.line.provider if row.line else None)
                # The model reads a call's arguments and a schema's properties in their own order.
                self._file.write(json.dumps(list(vars(row).values()), default=as_text).encode() + b"\n")
                digest.update(json.dumps(row.prompt, sort_keys=True, default=str).encode() + b"\n")
                digest.update(json.dumps([row.line, row.fields], default=str).encode() if row.line else b"")
            self._file.flush()
        if bad and bad == self._count:
            raise InputError(first_error)
        self.sha256 = digest.hexdigest()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[InputRow]:
        position = 0
        for _ in range(self._count):
            self._file.seek(position)  # another iterator may have moved it
            text = self._file.readline()
            position += len(text)
            prompt, fields, line, error = json.loads(text, parse_constant=lambda _: None)  # NaN is a missing value
            yield InputRow(prompt, fields, line and BatchLine(*line), error)
