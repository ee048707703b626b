"""The `Stats:` section and results.json, in upstream's layout."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gaudi_spec.errors import InputError, require
from gaudi_spec.host.files import atomic_file
from gaudi_spec.jobs.journal import GENERATIONS, encode_json, writing
from gaudi_spec.jobs.outcome import Outcome

FORMAT_VERSION = 1
RESULTS = "results.json"

_MEMORY = ("memory_allocated_gb", "max_memory_allocated_gb", "total_memory_available_gb")


def check_output_dir(folder: Path) -> None:
    """Make the folder and try it now, so that a run does not end with nowhere to go."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write to --output_dir {folder}: {reason}. Choose another folder.") from None
    require(not (folder / RESULTS).is_dir(), f"{folder / RESULTS} is a folder. Choose another --output_dir.")


def check_no_file_run(folder: Path) -> None:
    """The results of `--prompt` replace each other, as upstream's do, but not those of a long run."""
    journal = folder / GENERATIONS
    require(
        not (journal.is_file() and journal.stat().st_size),
        f"{folder} holds the run of a prompt file or dataset, whose {RESULTS} would be lost. "
        "Choose another --output_dir.",
    )


def print_section(title: str, lines: Iterable[str]) -> None:
    rule = "-" * 80
    print("", f"{title}:", rule, *lines, rule, sep="\n", flush=True)


def line(label: str, value: object) -> str:
    return f"{label:35} = {value}"


def statistics_lines(outcome: Outcome, device: Mapping[str, float], compiled: bool) -> Iterator[str]:
    """`device` holds an HPU's own statistics. `compiled` says whether warming up builds graphs."""
    totals = outcome.statistics
    yield line("Throughput (including tokenization)", f"{outcome.throughput:.3f} tokens/second")
    yield line("Average first token latency", f"{outcome.first_token_latency * 1000:.3f} ms")
    yield line("Average rest token latency", f"{outcome.rest_token_latency * 1000:.3f} ms")
    yield line("Average end to end latency", f"{outcome.e2e_latency * 1000:.3f} ms")
    yield line("New tokens", totals.tokens)
    if totals.drafted:
        yield line("Acceptance", f"{totals.acceptance:.1%} ({totals.accepted} of {totals.drafted} drafts)")
    if totals.rounds:
        yield line("Tokens a round", f"{totals.tokens_per_round:.2f}")
    if totals.tokens_past_eos:
        warning = "such text tends to loop, which flatters drafts; see --no-ignore_eos"
        yield line("Tokens past the end of text", f"{totals.tokens_past_eos} ({warning})")
    if outcome.joules is not None and totals.tokens:
        yield line("Energy a token", f"{outcome.joules / totals.tokens:.3f} J")
    if "graphs" in device:
        yield line("Number of HPU graphs", int(device["graphs"]))
    for key in _MEMORY:
        if key in device:
            yield line(key.removesuffix("_gb").replace("_", " ").capitalize(), f"{device[key]:.2f} GB")
    if compiled:
        yield line("Graph compilation duration", f"{outcome.warmup_seconds:.3f} seconds")


def write_results(folder: Path, outcome: Outcome, runner: str, settings: Mapping[str, Any], way_out: str) -> None:
    """The lists are written an item at a time, so a long run never holds them in memory."""
    totals, generations = outcome.statistics, outcome.generations
    results = {
        "format_version": FORMAT_VERSION,
        "runner": runner,
        "throughput": outcome.throughput,
        "avg_first_token_latency": outcome.first_token_latency,
        "avg_rest_token_latency": outcome.rest_token_latency,
        "avg_e2e_latency": outcome.e2e_latency,
        "speculation": {"rounds": totals.rounds, "drafted": totals.drafted, "accepted": totals.accepted},
        "tokens_past_eos": totals.tokens_past_eos,
        **({} if outcome.joules is None else {"joules_per_token": outcome.joules / max(totals.tokens, 1)}),
        "interrupted": outcome.interrupted,
        **outcome.extra,
        "settings": settings,
        "input": ([item.prompt] for item in generations() if item.sample == 0),
        "output": ([item.output] for item in generations()),
        "text": (item.text for item in generations()),
        "token_ids": (item.token_ids for item in generations()),
        "errors": ({"index": i.index, "error": i.error} for i in generations() if i.error and i.sample == 0),
    }
    with writing(folder / RESULTS, way_out), atomic_file(folder / RESULTS) as file:
        for place, (key, value) in enumerate(results.items()):
            file.write((b",\n    " if place else b"{\n    ") + encode_json(key) + b": ")
            file.writelines(_list(value) if isinstance(value, Iterator) else [encode_json(value)])
        file.write(b"\n}\n")


def _list(items: Iterator[Any]) -> Iterator[bytes]:
    separator = b"["
    for item in items:
        yield separator + b"\n        " + encode_json(item)
        separator = b","
    yield b"[]" if separator == b"[" else b"\n    ]"
