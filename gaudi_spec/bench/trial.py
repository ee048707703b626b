"""The doctor's trial on a card: the self-check of a real pair, then a short race with plain decoding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gaudi_spec.bench.race import engine_contender, first_difference, race, speedup
from gaudi_spec.bench.timing import Run, total
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.engine import Engine
from gaudi_spec.gaudi.software import uses_optimum
from gaudi_spec.gaudi.statistics import EnergyMeter, device_statistics
from gaudi_spec.loading import stock
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.runner import TorchRunner

_PROMPT = "Alan Turing theorized that computers would one day become"
_REPEATS = 3


def trial(model: str, assistant: str | None, options: LoadOptions, new_tokens: int) -> Iterator[tuple[str, str]]:
    """Findings as they come, so that those before a crash are kept."""
    with prepare(model, assistant, replace(options, runner="torch")).load() as engine:
        assert isinstance(engine, Engine) and isinstance(engine.target, TorchRunner)
        for role, runner in (("Target", engine.target), ("Assistant", engine.assistant)):
            if isinstance(runner, TorchRunner) and runner.verdict:
                yield role, f"{runner.description}; {runner.verdict}"
        contenders = [
            engine_contender("Plain", engine, engine.reset, num_assistant_tokens=0),
            engine_contender("Assisted", engine, engine.reset, prompt_lookup=not assistant),
        ]
        if uses_optimum():  # transformers' own generate compiles at every step, and would flatter us
            library = stock.from_model(engine.target.model, options, engine.prompts)
            contenders.insert(0, engine_contender("optimum-habana", library, library.reset, num_assistant_tokens=0))
        batch = [engine.prompts.request(_PROMPT, Settings(max_new_tokens=new_tokens, ignore_eos=True))]
        race(contenders, batch)  # which compiles
        repeats = [race(contenders, batch, partial(EnergyMeter, "hpu")) for _ in range(_REPEATS)]
        runs = {name: total([repeat[name] for repeat in repeats]) for name in repeats[0]}
        baseline = runs[contenders[0].name]
        for name, run in runs.items():
            energy = f", {run.joules / run.statistics.tokens:.2f} J a token" if run.joules else ""
            speed = f"{run.throughput:.1f} tokens/s, {speedup(run, baseline):.2f}x{energy}"
            yield name, speed if run is baseline else f"{speed}, {_agreement(run, baseline)}"
        drafts = runs["Assisted"].statistics
        yield "Drafts", f"{drafts.accepted} of {drafts.drafted} accepted"
        yield "Card", ", ".join(f"{name} {value:.4g}" for name, value in device_statistics("hpu").items())


def _agreement(run: Run, baseline: Run) -> str:
    found = first_difference(run, baseline)
    return f"same first {found.position} tokens (rounding can part them at a near-tie)" if found else "same tokens"
