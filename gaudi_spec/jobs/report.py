"""The `Stats:` section and results.json, in upstream's layout."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from gaudi_spec.host.files import atomic_file
from gaudi_spec.jobs.job import Job
from gaudi_spec.jobs.journal import encode_json, writing
from gaudi_spec.jobs.outcome import Generation, Outcome

FORMAT_VERSION = 1
RESULTS = "results.json"

_MEMORY = ("memory_allocated_gb", "max_memory_allocated_gb", "total_memory_available_gb")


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
    if cut := outcome.cut:
        yield line("Answers that were cut", cut)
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


def closing_line(outcome: Outcome, job: Job) -> str:
    """How the answers ended, and what to do about those that were cut."""
    endings = outcome.endings
    cut, again = outcome.cut, job.from_file and job.output_dir and not job.search.flag
    parts = [f"Answers: {endings['answer']}, of which cut: {cut}, and errors: {endings['error']}."]
    if endings["limit"]:
        parts.append(
            f"Raise --max_new_tokens for more room"
            f"{'; with --resume, only the cut ones are decoded again' if again else ''}."
        )
    if endings["own limit"]:
        parts.append(f"Cut by their own line's limit: {endings['own limit']}.")
    if endings["context"]:
        longer = ", or raise --max_context" if job.options.max_context else ""
        parts.append(f"The context was full for {endings['context']}: shorten the prompt{longer}.")
    return " ".join(parts)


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
        "errors": _errors(generations()),
        "finish_reason": (item.finish_reason for item in generations()),
        "reasoning": (item.reasoning for item in generations()),
        "tool_calls": (item.tool_calls for item in generations()),
        "fields": (item.fields for item in generations()),
    }
    with writing(folder / RESULTS, way_out), atomic_file(folder / RESULTS) as file:
        for place, (key, value) in enumerate(results.items()):
            file.write((b",\n    " if place else b"{\n    ") + encode_json(key) + b": ")
            file.writelines(_list(value) if isinstance(value, Iterator) else [encode_json(value)])
        file.write(b"\n}\n")


def _errors(generations: Iterable[Generation]) -> Iterator[dict[str, Any]]:
    """Each row's first."""
    for index, failed in groupby((item for item in generations if item.error), key=lambda item: item.index):
        yield {"index": index, "error": next(failed).error}


def _list(items: Iterator[Any]) -> Iterator[bytes]:
    separator = b"["
    for item in items:
        yield separator + b"\n        " + encode_json(item)
        separator = b","
    yield b"[]" if separator == b"[" else b"\n    ]"
