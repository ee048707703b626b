"""generations.jsonl: each sequence is appended as it finishes, so that a killed run can go on."""

from __future__ import annotations

import json
import os
from array import array
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from gaudi_spec.errors import GaudiSpecError, InputError, require
from gaudi_spec.host.files import write_text
from gaudi_spec.jobs.generation import Effort, Generation

FORMAT_VERSION = 1
GENERATIONS = "generations.jsonl"
SETTINGS = "generations.settings.json"

_START_OVER = "To start over, choose another --output_dir."


def encode_json(value: Any) -> bytes:
    """Readable UTF-8. Half a surrogate pair, which a bad prompt may hold, comes out as its JSON escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


class Journal:
    """Sequences are numbered `index * samples + sample`. Only their offsets in the file are kept in memory."""

    def __init__(self, file: BinaryIO, prompts: int, samples: int) -> None:
        self.seconds = 0.0  # the time that the run had taken at its latest line
        self._file = file
        self._samples = samples
        self._offsets = array("q", [-1]) * (prompts * samples)
        self._scan()

    def __contains__(self, number: int) -> bool:
        return self._offsets[number] >= 0

    def __len__(self) -> int:
        return len(self._offsets) - self._offsets.count(-1)

    def __getitem__(self, number: int) -> Generation:
        self._file.seek(self._offsets[number])
        return _parse(self._file.readline())[0]

    def __iter__(self) -> Iterator[Generation]:
        """The finished sequences, in input order."""
        return (self[number] for number in range(len(self._offsets)) if number in self)

    def append(self, generation: Generation, seconds: float) -> None:
        record = {"format_version": FORMAT_VERSION, **asdict(generation)}
        record["statistics"]["run_seconds"] = self.seconds = seconds
        offset = self._file.seek(0, os.SEEK_END)
        try:
            self._file.write(encode_json(record) + b"\n")
            self._file.flush()
        except OSError as error:
            raise GaudiSpecError(
                f"Cannot write {self._file.name}: {error.strerror}. Mend that, then add --resume."
            ) from None
        self._offsets[generation.index * self._samples + generation.sample] = offset

    def _scan(self) -> None:
        offset = self._file.seek(0)
        for line_number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):  # the process died while writing it
                self._file.truncate(offset)
                return
            if line.strip():
                try:
                    generation, seconds = _parse(line)
                    if generation.index < 0 or not 0 <= generation.sample < self._samples:
                        raise IndexError
                    self._offsets[generation.index * self._samples + generation.sample] = offset
                    self.seconds = max(self.seconds, seconds)
                except (ValueError, LookupError, TypeError, AttributeError):
                    raise InputError(
                        f"{self._file.name}, line {line_number}, is damaged or of another format version. "
                        "Delete that line, and its prompt is decoded again."
                    ) from None
            offset += len(line)


@contextmanager
def open_journal(
    folder: Path, settings: Mapping[str, Any], prompts: int, samples: int, *, resume: bool
) -> Iterator[Journal]:
    """`settings` is all that the answers depend on. With nothing to resume, the run starts from the beginning."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / f".{GENERATIONS}.lock", timeout=0))
        except Timeout:
            raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from None
        path = folder / GENERATIONS
        if path.exists() and path.stat().st_size:
            require(resume, f"{path} holds an earlier run. To continue it, add --resume. {_START_OVER}")
            _check_settings(folder / SETTINGS, settings)
        else:
            document = {"format_version": FORMAT_VERSION, "settings": settings}
            write_text(folder / SETTINGS, json.dumps(document, indent=4) + "\n")
        yield Journal(stack.enter_context(path.open("a+b")), prompts, samples)


def _check_settings(path: Path, settings: Mapping[str, Any]) -> None:
    try:
        document = json.loads(path.read_bytes())
        version, before = document["format_version"], dict(document["settings"])
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"Cannot resume: {path} is missing or damaged. {_START_OVER}") from None
    require(version == FORMAT_VERSION, f"Cannot resume: {path} has format version {version}. {_START_OVER}")
    now = json.loads(json.dumps(settings))  # tuples become lists
    changes = [
        f"{name} was {json.dumps(before.get(name))} and is now {json.dumps(now.get(name))}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    require(not changes, f"Cannot resume with other settings: {'; '.join(changes)}. {_START_OVER}")


def _parse(line: bytes) -> tuple[Generation, float]:
    record = json.loads(line)
    if record.pop("format_version") != FORMAT_VERSION:
        raise ValueError
    seconds = record["statistics"].pop("run_seconds")
    return Generation(**record | {"statistics": Effort(**record["statistics"])}), seconds
