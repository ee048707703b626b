"""The benchmark: checks every prompt, loads the contenders, and races them on each batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from gaudi_spec.bench.energy import measuring_energy
from gaudi_spec.bench.machine import wake
from gaudi_spec.bench.race import Contender, engine_contender, race
from gaudi_spec.bench.summary import ALL, Result
from gaudi_spec.bench.workload import Case
from gaudi_spec.decoding.request import Request
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.engine import Engine
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.loading.assistants import AnyAssistant
from gaudi_spec.runners.base import Runner

_WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Batch:
    """Prompts that are decoded together: one, unless the benchmark is of batches."""

    category: str
    requests: Sequence[Request]


@dataclass(frozen=True)
class Benchmark:
    """Each contender has its own engine, on one target. The first decodes plainly, and is the baseline."""

    engines: list[Engine]
    contenders: list[Contender[Sequence[Request]]]

    def run(self, batches: Sequence[Batch], repeats: int, device: str) -> Iterator[Result]:
        with progress_bar(description="Measuring", total=repeats * len(batches), unit="batch") as bar:
            for _ in range(repeats):
                for engine in self.engines:
                    engine.reset()  # or a drafter would have seen these answers
                for batch in batches:
                    yield Result(
                        batch.category, race(self.contenders, batch.requests, partial(measuring_energy, device))
                    )
                    bar.update()

    def acceptance_by_depth(self) -> dict[str, list[float]]:
        """Of each contender with an assistant, in the latest repeat."""
        return {name: depths for name, engine in self._by_name() if (depths := engine.acceptance_by_depth())}

    def advice(self) -> list[str]:
        return [f"{name}: {advice}" for name, engine in self._by_name() if (advice := engine.advice())]

    def _by_name(self) -> Iterator[tuple[str, Engine]]:
        return zip((contender.name for contender in self.contenders), self.engines[1:], strict=False)

    def close(self) -> None:
        for engine in reversed(self.engines):
            engine.close()


def make_batches(
    cases: Sequence[Case], prompts: PromptEncoder, settings: Settings, *, chat: bool, batch_size: int
) -> list[Batch]:
    requests = []
    for number, case in enumerate(cases, 1):
        try:
            requests.append(prompts.request(prompts.encode(case.prompt, chat=chat), settings))
        except InputError as error:
            raise InputError(f"Prompt {number} ({case.category}): {error}") from None
    return [
        Batch(cases[at].category if batch_size == 1 else ALL, requests[at : at + batch_size])
        for at in range(0, len(cases), batch_size)
    ]


def load_benchmark(base: Engine, assistants: Mapping[str, AnyAssistant], batches: Sequence[Batch]) -> Benchmark:
    """Plain decoding, each assistant, and lookup alone if it is asked for or nothing else drafts.

    If past answers are asked for, each of those that draft also runs without them.
    """
    first, rows = batches[0].requests[0], len(batches[0].requests)
    benchmark = Benchmark([base], [])

    def enter(name: str, engine: Engine, batch_size: int = rows, **changes: object) -> None:
        benchmark.engines.append(engine)
        benchmark.contenders.append(engine_contender(name, engine, partial(wake, engine), batch_size, **changes))

    def enter_drafter(name: str, runner: Runner | None = None, tokenizer: object = None, **changes: object) -> None:
        variants = {name: changes, f"{name}, no past answers": changes | {"past_answers": False}}
        for label in variants if first.settings.past_answers else [name]:
            engine = Engine(base.target, base.prompts, runner, tokenizer)
            engine.recycled.start = {} if runner else base.recycled.start
            enter(label, engine, rows, **variants[label])

    enter("plain", Engine(base.target, base.prompts), num_assistant_tokens=0)
    if rows > 1:
        enter("plain, one at a time", Engine(base.target, base.prompts), 1, num_assistant_tokens=0)
    if first.settings.prompt_lookup or not assistants:
        enter_drafter("lookup alone", prompt_lookup=True)
    for name, assistant in assistants.items():
        if runner := assistant.fetch().load(base.target):
            enter_drafter(f"with {name}", runner, assistant.tokenizer)

    longest = max(len(one.prompt_ids) + one.settings.max_new_tokens for batch in batches for one in batch.requests)
    for engine in benchmark.engines[1:]:
        engine.reserve(rows, longest)
        # Touches the weights and starts the threads. A fixed length leaves the planner to learn on the clock.
        brief = Settings(max_new_tokens=_WARM_UP_TOKENS, num_assistant_tokens=1, ignore_eos=True)
        engine.generate(first.prompt_ids[:1], brief)
    return benchmark
