"""The benchmark's table, JSON and chart."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gaudi_spec.bench.summary import ALL, Figures, Result, summarize
from gaudi_spec.bench.timing import Run
from gaudi_spec.engine.statistics import ratio
from gaudi_spec.host.files import atomic_file, write_text

FORMAT_VERSION = 1
_HEADER = (
    *("tokens/s", "speed-up", "10-90%", "accepted", "tokens/round", "of which drafted by"),
    *("first token", "whole time", "whole speed-up", "J/token", "identical"),
)

Depths = Mapping[str, Sequence[float]]  # acceptance at each depth, by contender


def table(results: Sequence[Result], machine: Mapping[str, Any] | None = None, depths: Depths | None = None) -> str:
    """Markdown, which reads as well on a terminal."""
    summary = summarize(results)
    sections = [
        f"### {name}\n\n{_figures('category', categories)}"
        for name, categories in summary.items()
        if len(categories) > 1
    ]
    ranking = _figures("", {name: categories[ALL] for name, categories in summary.items()})
    sections.append(f"### All prompts, fastest first\n\n{ranking}")
    if depths:
        lines = (
            f"- {' '.join(name.split())}: {', '.join(f'{one:.0%}' for one in own)}" for name, own in depths.items()
        )
        sections.append("### Acceptance by depth, given that the drafts before were right\n\n" + "\n".join(lines))
    if machine:
        sections.append("### Machine\n\n" + "\n".join(f"- {line}" for line in _machine_lines(machine)))
    return "\n\n".join(sections) + "\n"


def write(
    folder: Path,
    results: Sequence[Result],
    settings: Mapping[str, Any],
    machine: Mapping[str, Any] | None,
    depths: Depths | None = None,
) -> None:
    summary = summarize(results)
    document = {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "machine": machine,
        "summary": {name: {label: asdict(row) for label, row in rows.items()} for name, rows in summary.items()},
        "runs": [
            {"category": result.category, "runs": {name: _stored(run) for name, run in result.runs.items()}}
            for result in results
        ],
        "acceptance_by_depth": depths or {},
    }
    write_text(folder / "bench.json", json.dumps(document))
    write_text(folder / "bench.md", table(results, machine, depths))


def _stored(run: Run) -> dict[str, Any]:
    return {
        "token_ids": run.token_ids,
        "first_token_seconds": run.prefill_seconds,
        "decoding_seconds": run.decoding_seconds,
        **{name: getattr(run.statistics, name) for name in ("rounds", "drafted", "accepted")},
        "joules": run.joules,
        "decoded_tokens": run.decoded_tokens,
    }


def draw(path: Path, results: Sequence[Result], title: str) -> None:
    """Bars of tokens a second by category, labelled with the speed-up. Needs matplotlib."""
    from matplotlib.figure import Figure

    summary = summarize(results)
    baseline = next(iter(results[0].runs))
    speeds = next(iter(summary.values()))
    labels = sorted(speeds, key=lambda label: (label == ALL, speeds[label].tokens_per_second))
    figure = Figure(figsize=(8, 1.4 + len(labels) * (0.1 + 0.15 * len(summary))), layout="constrained")
    axes, height = figure.subplots(), 0.82 / len(summary)
    for place, (name, rows) in enumerate(summary.items()):
        positions = [at + 0.41 - (place + 0.5) * height for at in range(len(labels))]
        values = [rows[label].tokens_per_second for label in labels]
        bars = axes.barh(positions, values, height, label=_literal(name), color="#b8bec6" if name == baseline else None)
        if name != baseline:
            axes.bar_label(bars, [f"{rows[label].speedup:.2f}x" for label in labels], padding=3, fontsize=9)
    axes.set_yticks(range(len(labels)), [_literal(label) for label in labels])
    axes.set(xlabel="tokens a second")
    axes.margins(x=0.09, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(_literal(title), fontsize=11)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib reads it as mathematics


def grid(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table in Markdown, without the columns that are empty."""
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in (header, *rows)]
    columns = [column for column in zip(*cells, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = [list(map(str.ljust, line, widths)) for line in zip(*columns, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figures(title: str, rows: Mapping[str, Figures]) -> str:
    return grid((title, *_HEADER), [(name, *_cells(row)) for name, row in rows.items()])


def _cells(row: Figures) -> tuple[str, ...]:
    def optional(value: float | None, spec: str) -> str:
        return "" if value is None else format(value, spec)

    return (
        f"{row.tokens_per_second:.2f}",
        f"{row.speedup:.2f}x",
        f"{row.speedup_low:.2f}-{row.speedup_high:.2f}",
        optional(row.acceptance, ".0%"),
        optional(row.tokens_per_round, ".2f"),
        ", ".join(f"{origin} {tokens:.2f}" for origin, tokens in row.accepted_per_round.items()),
        f"{row.first_token_seconds:.2f} s",
        f"{row.seconds:.2f} s",
        f"{ratio(1, row.time_ratio):.3f}x",
        optional(row.joules_per_token, ".2f"),
        f"{row.identical} of {row.answers}",
    )


def _machine_lines(machine: Mapping[str, Any]) -> Iterator[str]:
    steps, memory = machine["step_seconds"], machine["memory"]
    yield f"{machine['processor']}; {machine['runner']}"
    yield "A step, by the window's width: " + ", ".join(f"{width}: {1000 * one:.1f} ms" for width, one in steps.items())
    if machine["bandwidth"]:
        yield (
            f"A plain step reads the weights at {machine['bandwidth_share']:.0%} of the "
            f"{machine['bandwidth'] / 1e9:.1f} GB/s that a prefetching read loop reaches"
        )
    if machine.get("arithmetic"):
        yield (
            f"A window of {max(steps)} multiplies at {machine['arithmetic_share']:.0%} of the "
            f"{machine['arithmetic'] / 1e9:.0f} G multiply-adds a second that a register-only loop reaches"
        )
    yield (
        f"Memory: the target's weights {memory['weight_bytes'] / 1e9:.2f} GB and cache "
        f"{memory['cache_bytes'] / 1e9:.2f} GB; the process {memory['resident_bytes'] / 1e9:.2f} GB"
    )
