"""The files of a run, and the rule that none replaces a file that a run of ours did not write."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from gaudi_spec.errors import InputError, require
from gaudi_spec.host.files import atomic_file, file_sha256, write_text
from gaudi_spec.jobs.answer_table import check_format, write_table
from gaudi_spec.jobs.job import Job
from gaudi_spec.jobs.journal import GENERATIONS, SETTINGS, encode_json, holds_run, writing
from gaudi_spec.jobs.outcome import Outcome
from gaudi_spec.jobs.report import RESULTS, write_results
from gaudi_spec.workloads.prompt_set import PromptSet

FORMAT_VERSION = 1
BATCH_RESULTS = "batch_results.jsonl"
# Tables and providers' files have no place for a mark of ours, so their digests are kept. An edited one is the user's.
WRITTEN = ".gaudi_spec_written.json"

_OPENINGS = {  # of every release's
    RESULTS: rb'\{\s*"format_version": \d+,\s*"runner":',
    SETTINGS: rb'\{\s*"format_version": \d+,\s*"settings":',
    "bench.json": rb'\{\s*"format_version": \d+,\s*"settings":',
}


def check_output_dir(folder: Path, flag: str = "--output_dir") -> None:
    """Make the folder and try it now, so that a run does not end with nowhere to go."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write to {flag} {folder}: {reason}. Choose another folder.") from None


def check_bench_dir(folder: Path) -> None:
    """The table and the chart are ours where the data beside them are."""
    check_output_dir(folder)
    for name in ("bench.json", "bench.md", "bench.png"):
        _require_free(folder / name, _opens_as_ours(folder / "bench.json"))


def check_outputs(job: Job, rows: PromptSet, prompt_file: Path | None) -> None:
    if (folder := job.output_dir) is None:
        return
    own = [folder / name for name in (RESULTS, GENERATIONS, SETTINGS, BATCH_RESULTS, WRITTEN)]
    for path in filter(None, (*own, job.output_file)):
        same = prompt_file and os.path.realpath(path) == os.path.realpath(prompt_file)
        require(not same, f"{path} is the prompt file, and would be replaced. Choose another {_flag(job, path)}.")
    if table := job.output_file:
        check_format(table, len(rows) * job.num_return_sequences)
        taken = os.path.realpath(table) in map(os.path.realpath, own)
        require(not taken, f"{table} is one of the run's own files. Choose another --output_file.")
        _require_free(table, _was_written(table, folder), "--output_file")
        check_output_dir(table.parent, "the folder of --output_file,")
    check_output_dir(folder)
    _require_free(folder / RESULTS, _opens_as_ours(folder / RESULTS))
    if job.from_file:
        _require_free(folder / SETTINGS, _opens_as_ours(folder / SETTINGS))
    else:  # the results of --prompt replace each other, as upstream's do, but not those of a long run
        require(
            not holds_run(folder),
            f"{folder} holds the run of a prompt file or dataset, whose {RESULTS} would be lost. "
            "Choose another --output_dir.",
        )
    if rows.provider:
        _require_free(folder / BATCH_RESULTS, _was_written(folder / BATCH_RESULTS, folder))


def write_all(job: Job, rows: PromptSet, outcome: Outcome, settings: Mapping[str, Any], way_out: str) -> list[Path]:
    """Returns the files that a user will want. Each is checked again, since a run may take hours."""
    if (folder := job.output_dir) is None:
        return []
    _require_free(folder / RESULTS, _opens_as_ours(folder / RESULTS))
    write_results(folder, outcome, settings["runner"], settings, way_out)
    writers: dict[Path, Callable[[BinaryIO], None]] = {}
    if rows.provider:
        results = (encode_json(one.result) + b"\n" for one in outcome.generations() if one.result)
        writers[folder / BATCH_RESULTS] = lambda file: file.writelines(results)
    if table := job.output_file:
        writers[table] = lambda file: write_table(file, table.suffix, rows, outcome.generations, job.settings)
    for path, write in writers.items():
        _require_free(path, _was_written(path, folder), _flag(job, path))
        with writing(path, way_out):
            with atomic_file(path) as file:
                write(file)
            digests = [*_written(folder), file_sha256(path)]
            write_text(folder / WRITTEN, json.dumps({"format_version": FORMAT_VERSION, "sha256": digests}))
    return list(writers) or [folder / RESULTS]


def _flag(job: Job, path: Path) -> str:
    return "--output_file" if path == job.output_file else "--output_dir"


def _require_free(path: Path, ours: bool, flag: str = "--output_dir") -> None:
    require(not path.is_dir(), f"{path} is a folder. Choose another {flag}.")
    require(
        ours or not path.exists(),
        f"{path} exists, and is not as a run of gaudi-spec in this folder left it. Move it, or choose another {flag}.",
    )


def _opens_as_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(_OPENINGS[path.name], file.read(200)))


def _was_written(path: Path, folder: Path) -> bool:
    return path.is_file() and file_sha256(path) in _written(folder)


def _written(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return list(json.loads((folder / WRITTEN).read_bytes())["sha256"])
    return []
