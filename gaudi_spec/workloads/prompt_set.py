"""Any number of prompts, in constant memory."""

from __future__ import annotations

import hashlib
import json
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from gaudi_spec.errors import require

Prompt = str | list[dict[str, Any]]  # a text, or chat messages

MAX_PROMPTS = 10_000_000


class PromptSet:
    """A snapshot on disk: standard input can be read again, and editing the source does not disturb a run."""

    def __init__(self, prompts: Iterable[Prompt]) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_size=2**16)  # noqa: SIM115 - lives as long as the set
        weakref.finalize(self, self._file.close)
        self._count = 0
        digest = hashlib.sha256()
        for prompt in prompts:
            self._count += 1
            require(self._count <= MAX_PROMPTS, f"A run takes at most {MAX_PROMPTS:,} prompts. Split the input.")
            line = json.dumps(prompt, sort_keys=True, default=str).encode() + b"\n"
            self._file.write(line)
            digest.update(line)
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
