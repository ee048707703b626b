"""Any number of prompts, in constant memory."""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from gaudi_spec.errors import require
from gaudi_spec.workloads.scratch import scratch_file, writing_scratch

Prompt = str | list[dict[str, Any]]  # a text, or chat messages

MAX_PROMPTS = 10_000_000


class PromptSet:
    """A snapshot on disk: standard input can be read again, and editing the source does not disturb a run."""

    def __init__(self, prompts: Iterable[Prompt]) -> None:
        stack = ExitStack()
        self._file = stack.enter_context(scratch_file())
        weakref.finalize(self, stack.close)
        self._count = 0
        digest = hashlib.sha256()
        with writing_scratch():
            for prompt in prompts:
                self._count += 1
                require(self._count <= MAX_PROMPTS, f"A run takes at most {MAX_PROMPTS:,} prompts. Split the input.")
                # The model reads a call's arguments in their own order.
                self._file.write(json.dumps(prompt, default=str).encode() + b"\n")
                digest.update(json.dumps(prompt, sort_keys=True, default=str).encode() + b"\n")
            self._file.flush()
        self.sha256 = digest.hexdigest()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Prompt]:
        position = 0
        for _ in range(self._count):
            self._file.seek(position)  # another iterator may have moved it
            line = self._file.readline()
            position += len(line)
            yield json.loads(line)
