"""generations.jsonl: each sequence is appended as it finishes, so that a killed run can go on."""

from __future__ import annotations

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from gaudi_spec.engine.statistics import Statistics
from gaudi_spec.errors import GaudiSpecError, InputError, require
from gaudi_spec.host.files import atomic_file
from gaudi_spec.jobs.outcome import Generation
from gaudi_spec.jobs.resume import START_OVER, Recipe

FORMAT_VERSION = 1
GENERATIONS = "generations.jsonl"
SETTINGS = "generations.settings.json"

RESUME = "Make room or move the folder, then repeat the command with --resume."

# The counters that a line holds; its tokens give the others.
_COUNTERS = ("rounds", "drafted", "accepted", "tokens_past_eos", "first_token_seconds", "decoding_seconds")
_LARGEST, _MOST_SAMPLES = 2**63, 2**16
_KINDS = {"index": int, "sample": int, "text": str, "output": str, "token_ids": list}
_LATER_KINDS = {"reasoning": str, "tool_calls": list, "fields": dict}  # which earlier releases did not write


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
    """Only the sequences' offsets in the file are kept in memory."""

    def __init__(self, path: Path, prompts: int, recipe: Recipe, earlier: Recipe | None) -> None:
        self.earlier = earlier
        self.seconds = 0.0  # the time that the run had taken at its latest line
        self._path, self._recipe = path, recipe
        self._offsets: dict[int, array[int]] = defaultdict(lambda: array("q", [-1]) * prompts)  # [sample][index]
        self._prompts = prompts
        self._open()

    def __len__(self) -> int:
        return sum(len(offsets) - offsets.count(-1) for offsets in self._offsets.values())

    def __iter__(self) -> Iterator[Generation]:
        """The finished sequences, in input order."""
        samples = sorted(self._offsets)
        return filter(None, (self.get(index, sample) for index in range(self._prompts) for sample in samples))

    def get(self, index: int, sample: int) -> Generation | None:
        if sample not in self._offsets or self._offsets[sample][index] < 0:
            return None
        return _parse(self._line(self._offsets[sample][index]))[0]

    def begin(self, without: Collection[tuple[int, int]] = ()) -> None:
        """Drop these sequences, and only then record the settings, so that no answer stands under the wrong ones."""
        if without:
            for index, sample in without:
                self._offsets[sample][index] = -1
            kept = sorted(offset for offsets in self._offsets.values() for offset in offsets if offset >= 0)
            with writing(self._path), atomic_file(self._path) as file:
                file.writelines(map(self._line, kept))
                self.close()
            self._open()
        with writing(settings := self._path.with_name(SETTINGS)):
            self._recipe.write(settings)

    def close(self) -> None:
        self._file.close()

    def append(self, generation: Generation, seconds: float) -> None:
        statistics = {name: getattr(generation.statistics, name) for name in _COUNTERS} | {"run_seconds": seconds}
        line = encode_json({"format_version": FORMAT_VERSION, **vars(generation), "statistics": statistics}) + b"\n"
        offset = self._file.seek(0, os.SEEK_END)
        with writing(self._file.name):
            while line:  # past the file's buffer, which would fail once more as it is closed
                line = line[os.write(self._file.fileno(), line) :]
        self.seconds = seconds
        self._offsets[generation.sample][generation.index] = offset

    def _line(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def _open(self) -> None:
        with writing(self._path):
            self._file: BinaryIO = self._path.open("a+b")
        try:
            self._scan()
        except BaseException:
            self.close()
            raise

    def _scan(self) -> None:
        offset = self._file.seek(0)
        for line_number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):  # the process died while writing it
                self._file.truncate(offset)
                return
            if line.strip():
                try:
                    generation, seconds = _parse(line)
                    if generation.index < 0 or not 0 <= generation.sample < _MOST_SAMPLES:
                        raise IndexError
                    self._offsets[generation.sample][generation.index] = offset
                    self.seconds = max(self.seconds, seconds)
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    raise InputError(
                        f"{self._file.name}, line {line_number}, is damaged or of another format version. "
                        "Delete that line, and its prompt is decoded again."
                    ) from None
            offset += len(line)


def holds_run(folder: Path) -> bool:
    return (folder / GENERATIONS).is_file() and (folder / GENERATIONS).stat().st_size > 0


def earlier_run(folder: Path, *, resume: bool) -> Recipe | None:
    """The run to go on with, if the folder has one."""
    if not holds_run(folder):
        return None
    require(resume, f"{folder / GENERATIONS} holds an earlier run. To continue it, add --resume. {START_OVER}")
    return Recipe.read(folder / SETTINGS)


@contextmanager
def open_journal(folder: Path, recipe: Recipe, prompts: int, *, resume: bool) -> Iterator[Journal]:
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
        if earlier := earlier_run(folder, resume=resume):
            recipe.check_continues(earlier)
        yield stack.enter_context(closing(Journal(path, prompts, recipe, earlier)))


def _parse(line: bytes) -> tuple[Generation, float]:
    record = json.loads(line)
    if record.pop("format_version") != FORMAT_VERSION:
        raise ValueError
    stored, tokens = record["statistics"], len(record["token_ids"])
    numbers = [stored[name] for name in (*_COUNTERS, "run_seconds")]
    typed = all(type(record[name]) is kind for name, kind in _KINDS.items())
    typed &= all(type(record.get(name, kind())) is kind for name, kind in _LATER_KINDS.items())
    if not (typed and all(type(one) in (int, float) and 0 <= one < _LARGEST for one in numbers)):
        raise ValueError
    statistics = Statistics(requests=min(tokens, 1), tokens=tokens, **{name: stored[name] for name in _COUNTERS})
    return Generation(**record | {"statistics": statistics}), stored["run_seconds"]
