"""The doctor's trial on a card: the self-check of a real pair, then a short race with optimum-habana."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.engine.engine import Engine
from gaudi_spec.gaudi.statistics import EnergyMeter, device_statistics, synchronize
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
        plain = Settings(max_new_tokens=new_tokens, ignore_eos=True, num_assistant_tokens=0)
        sides: dict[str, tuple[BaseEngine, Settings]] = {
            "optimum-habana": (stock.from_model(engine.target.model, options, engine.prompts), plain),
            "Plain": (engine, plain),
            "Assisted": (engine, replace(plain, num_assistant_tokens=None, prompt_lookup=not assistant)),
        }
        texts = {name: _decode(*side).token_ids for name, side in sides.items()}  # which also compiles
        seconds, joules = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0.0)
        for _ in range(_REPEATS):
            for name, side in sides.items():
                with EnergyMeter("hpu") as meter:
                    began = time.perf_counter()
                    _decode(*side)
                    seconds[name] += time.perf_counter() - began
                joules[name] += meter.joules or 0
        tokens, baseline = _REPEATS * len(texts["Plain"]), "optimum-habana"
        for name in sides:
            energy = f", {joules[name] / tokens:.2f} J a token" if joules[name] else ""
            speed = f"{tokens / seconds[name]:.1f} tokens/s, {seconds[baseline] / seconds[name]:.2f}x{energy}"
            yield name, speed if name == baseline else f"{speed}, {_agreement(texts[name], texts[baseline])}"
        yield "Drafts", f"{engine.statistics.accepted} of {engine.statistics.drafted} accepted"
        yield "Card", ", ".join(f"{name} {value:.4g}" for name, value in device_statistics("hpu").items())


def _decode(engine: BaseEngine, settings: Settings) -> Any:
    engine.reset()
    answer = engine.generate(_PROMPT, settings)
    synchronize("hpu")
    return answer


def _agreement(ours: list[int], theirs: list[int]) -> str:
    same = next((at for at, (one, other) in enumerate(zip(ours, theirs, strict=True)) if one != other), None)
    return "same tokens" if same is None else f"same first {same} tokens (rounding can part them at a near-tie)"
