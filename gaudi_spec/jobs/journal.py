"""generations.jsonl: each sequence is appended as it finishes, so that a killed run can go on."""

from __future__ import annotations

import json
import os
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from gaudi_spec.engine.statistics import Statistics
from gaudi_spec.errors import GaudiSpecError, InputError, require
from gaudi_spec.jobs.generation import Generation
from gaudi_spec.jobs.resume import START_OVER, Recipe

FORMAT_VERSION = 1
GENERATIONS = "generations.jsonl"
SETTINGS = "generations.settings.json"

RESUME = "Make room or move the folder, then repeat the command with --resume."

# The counters that a line holds; its tokens give the others.
_COUNTERS = ("rounds", "drafted", "accepted", "tokens_past_eos", "first_token_seconds", "decoding_seconds")
_LARGEST = 2**63
_KINDS = {"index": int, "sample": int, "text": str, "output": str, "token_ids": list}


def encode_json(value: Any) -> bytes:
    """Readable UTF-8. Half a surrogate pair, which a bad prompt may hold, comes out as its JSON escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


@contextmanager
def writing(path: Path | str, way_out: str = RESUME) -> Iterator[None]:
    """A full disk's own error names no file."""
    try:
        yield
    except OSError as error:
        raise GaudiSpecError(f"Cannot write {path}: {error.strerror}. {way_out}") from None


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
        statistics = {name: getattr(generation.statistics, name) for name in _COUNTERS} | {"run_seconds": seconds}
        line = encode_json({"format_version": FORMAT_VERSION, **vars(generation), "statistics": statistics}) + b"\n"
        offset = self._file.seek(0, os.SEEK_END)
        with writing(self._file.name):
            while line:  # past the file's buffer, which would fail once more as it is closed
                line = line[os.write(self._file.fileno(), line) :]
        self.seconds = seconds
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
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    raise InputError(
                        f"{self._file.name}, line {line_number}, is damaged or of another format version. "
                        "Delete that line, and its prompt is decoded again."
                    ) from None
            offset += len(line)


@contextmanager
def open_journal(folder: Path, recipe: Recipe, prompts: int, samples: int, *, resume: bool) -> Iterator[Journal]:
    """With nothing to resume, the run starts from the beginning."""
    with ExitStack() as stack:
        path, lock = folder / GENERATIONS, folder / f".{GENERATIONS}.lock"
        with writing(lock):
            try:
                stack.enter_context(FileLock(lock, timeout=0))
            except Timeout:
                raise InputError(
                    f"Another run is writing to {folder}. Wait for it, or choose another folder."
                ) from None
        if path.is_file() and path.stat().st_size:
            require(resume, f"{path} holds an earlier run. To continue it, add --resume. {START_OVER}")
            recipe.check_continues(Recipe.read(folder / SETTINGS))
        with writing(folder / SETTINGS):
            recipe.write(folder / SETTINGS)
        with writing(path):
            file = stack.enter_context(path.open("a+b"))
        yield Journal(file, prompts, samples)


def _parse(line: bytes) -> tuple[Generation, float]:
    record = json.loads(line)
    if record.pop("format_version") != FORMAT_VERSION:
        raise ValueError
    stored, tokens = record["statistics"], len(record["token_ids"])
    numbers = [stored[name] for name in (*_COUNTERS, "run_seconds")]
    typed = all(type(record[name]) is kind for name, kind in _KINDS.items())
    if not (typed and all(type(one) in (int, float) and 0 <= one < _LARGEST for one in numbers)):
        raise ValueError
    statistics = Statistics(requests=min(tokens, 1), tokens=tokens, **{name: stored[name] for name in _COUNTERS})
    return Generation(**record | {"statistics": statistics}), stored["run_seconds"]
