"""The doctor's trial on a card: a real pair's self-check, races with plain decoding, and the card's timings."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from gaudi_spec.bench.measurements import FORMAT_VERSION, TOPIC
from gaudi_spec.bench.race import engine_contender, race, speedup
from gaudi_spec.bench.ranks import logits_along, race_at, record_ranks, same_tokenizer
from gaudi_spec.bench.timing import Run, total
from gaudi_spec.bench.workload import BUILT_IN
from gaudi_spec.decoding.request import Completion, Request
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.engine.engine import Engine
from gaudi_spec.gaudi.software import uses_optimum
from gaudi_spec.gaudi.statistics import EnergyMeter, device_statistics
from gaudi_spec.loading import stock
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.self_check import TOLERANCES
from gaudi_spec.runners.trained import TrainedRunner

_REPEATS = 2
_SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "top_k": 0, "seed": 0}


class ReportLine(NamedTuple):
    topic: str
    text: str
    problem: bool = False


def trial(model: str, assistant: str | None, options: LoadOptions, new_tokens: int) -> Iterator[ReportLine]:
    """Findings as they come, so that those before a crash are kept."""
    prepared = prepare(model, assistant, replace(options, runner="torch"))
    prompts, chat = prepared.prompts, bool(prepared.prompts.tokenizer.chat_template)
    texts = [prompts.encode(case.prompt, chat=chat) for case in BUILT_IN]
    greedy, sampled = (  # without a checkpoint's own penalty, which optimum-habana gets wrong
        [prompts.request(ids, Settings(max_new_tokens=new_tokens, repetition_penalty=1.0, **changes)) for ids in texts]
        for changes in ({"do_sample": False}, _SAMPLING)
    )
    with prepared.load() as engine:
        assert isinstance(engine, Engine) and isinstance(engine.target, TorchRunner)
        for role, runner in (("Target", engine.target), ("Assistant", engine.assistant)):
            if isinstance(runner, TorchRunner) and runner.verdict:
                yield ReportLine(role, f"{runner.description}; {runner.verdict}")
        engine.reserve(len(texts), max(map(len, texts)) + new_tokens)
        # transformers' own generate compiles at every step, and would flatter us.
        library = stock.from_model(engine.target.model, options, engine.prompts) if uses_optimum() else None
        races = {
            "Chat prompts" if chat else "Prompts, no template": _Race(engine, library, greedy, 1),
            "Sampling": _Race(engine, None, sampled, 1),  # the library draws other noise
            f"Batch of {len(texts)}": _Race(engine, library, greedy, len(texts)),
        }
        for topic, one in races.items():
            yield from (ReportLine(topic, *finding) for finding in one.findings())
        yield ReportLine("Card", ", ".join(f"{name} {value:.4g}" for name, value in device_statistics("hpu").items()))

        from gaudi_spec.gaudi.timings import time_card  # it imports the bridge

        helper = engine.assistant
        helper = helper if isinstance(helper, TorchRunner) and not isinstance(helper, TrainedRunner) else None
        timings = time_card(engine.target, helper)
        yield from _timings(timings)
        speedups = {topic: one.speedup for topic, one in races.items()}
        measured = {"format_version": FORMAT_VERSION, "speedups": speedups, "timings": timings}
        if helper and same_tokenizer(prepared):
            measured["record"] = record_ranks(helper, map(Completion, greedy, next(iter(races.values())).answers))
        yield ReportLine(TOPIC, json.dumps(measured, separators=(",", ":")))


class _Race:
    """Assisted decoding against our plain decoding, and against the library's if there is one."""

    def __init__(self, engine: Engine, library: BaseEngine | None, requests: Sequence[Request], rows: int) -> None:
        self._engine, self._requests = engine, requests
        plain = {"optimum-habana": library, "Plain": engine}
        self._contenders = [
            *(
                engine_contender(name, one, one.reset, rows, num_assistant_tokens=0)
                for name, one in plain.items()
                if one
            ),
            engine_contender("Assisted", engine, engine.reset, rows, prompt_lookup=True),
            # Pacing may find that drafts do not pay here, and would then leave them unchecked.
            engine_contender("Three drafts", engine, engine.reset, rows, prompt_lookup=True, num_assistant_tokens=3),
        ]
        self.answers: list[list[int]] = []  # the plain ones
        self.speedup = 0.0  # over the first contender

    def findings(self) -> Iterator[tuple[str, bool]]:
        race(self._contenders, self._requests)  # which compiles
        repeats = [race(self._contenders, self._requests, partial(EnergyMeter, "hpu")) for _ in range(_REPEATS)]
        runs = {name: total([repeat[name] for repeat in repeats]) for name in repeats[0]}
        baseline, self.answers = runs[self._contenders[0].name], repeats[0]["Plain"].token_ids
        self.speedup = speedup(runs["Assisted"], baseline)
        for name, run in runs.items():
            parts, wrong = [f"{name} {run.throughput:.1f} tokens/s", f"{speedup(run, baseline):.2f}x"], False
            if run.joules:
                parts.append(f"{run.joules / run.statistics.tokens:.2f} J a token")
            if run.statistics.drafted:
                parts.append(f"{run.statistics.accepted} of {run.statistics.drafted} drafts accepted")
            if name != "Plain":
                agreement, wrong = self._agreement(run, runs["Plain"])
                parts.append(agreement)
            yield ", ".join(parts), wrong

    def _agreement(self, run: Run, plain: Run) -> tuple[str, bool]:
        answers = zip(list(self._requests) * _REPEATS, run.token_ids, plain.token_ids, strict=True)
        ties = [self._parts_at_a_tie(request, ours, theirs) for request, ours, theirs in answers if ours != theirs]
        if not all(ties):
            return (
                f"{ties.count(False)} answers differ from Plain's by more than rounding. Please file this report.",
                True,
            )
        parted = f", but for {len(ties)} of {len(run.token_ids)} answers that part at a near-tie" if ties else ""
        return f"Plain's tokens{parted}", False

    def _parts_at_a_tie(self, request: Request, *answers: list[int]) -> bool:
        """Whether either of the first tokens that differ is chosen, once rounding has favoured it over the other."""
        target = self._engine.target
        assert isinstance(target, TorchRunner)
        at, pair = next(
            ((at, pair) for at, pair in enumerate(zip(*answers, strict=False)) if len(set(pair)) > 1), (0, ())
        )
        text = [*request.prompt_ids, *answers[0][: at + 1]]
        (logits,) = logits_along(target, text, len(text) - 1)
        self._engine.reset()
        rounding = TOLERANCES[target.precision] * logits.std()

        def wins(token: int, other: int) -> bool:
            favoured = logits.copy()
            favoured[[token, other]] += rounding, -rounding
            ids, scores = race_at(request, len(text) - 1, favoured)
            return ids[scores.argmax()] == token

        return bool(pair) and wins(*pair) and wins(*pair[::-1])


def _timings(timings: dict[str, Any]) -> Iterator[ReportLine]:
    yield ReportLine("A launch", f"{1e6 * timings['launch']:.0f} us")
    yield ReportLine("A new graph", f"{timings['graph_seconds']:.2f} s, {timings['graph_bytes'] / 2**20:.1f} MiB")
    for one in timings["top_k"]:
        times = f"{1e3 * one['two_levels']:.2f} ms in two levels, {1e3 * one['flat']:.2f} ms flat"
        yield ReportLine("Top-k", f"of {one['elements']:,} scores: {times}")
    for role in ("target", "assistant"):
        if model := timings[role]:
            steps = ", ".join(f"{width}: {1e3 * seconds:.2f}" for width, seconds in model["windows"].items())
            size = f"{model['family']}, {model['layers']} layers, {model['bytes'] / 1e9:.2f} GB"
            yield ReportLine(f"The {role}'s step", f"{size}; ms by width: {steps}")
