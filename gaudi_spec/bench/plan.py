"""Sets a benchmark up: checks every prompt and assistant, then loads the contenders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gaudi_spec.bench.race import Contender, Heat, engine_contender
from gaudi_spec.bench.summary import ALL
from gaudi_spec.bench.workload import Case
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.engine import Engine
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError
from gaudi_spec.loading.prepare import PreparedAssistant

_WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Field:
    """The loaded contenders. The first decodes plainly, and is the baseline."""

    engines: list[Engine]
    contenders: list[Contender]

    def close(self) -> None:
        for engine in reversed(self.engines):
            engine.close()


def make_heats(
    cases: Sequence[Case], prompts: PromptEncoder, settings: Settings, *, chat: bool, batch_size: int
) -> list[Heat]:
    requests = []
    for number, case in enumerate(cases, 1):
        try:
            requests.append(prompts.request(prompts.encode(case.prompt, chat=chat), settings))
        except InputError as error:
            raise InputError(f"Prompt {number} ({case.category}): {error}") from None
    return [
        Heat(cases[at].category if batch_size == 1 else ALL, requests[at : at + batch_size])
        for at in range(0, len(cases), batch_size)
    ]


def load_field(base: Engine, helpers: Mapping[str, PreparedAssistant], heats: Sequence[Heat]) -> Field:
    """Plain decoding, each assistant, lookup alone if it is asked for or nothing else drafts; all on one target."""
    first, rows = heats[0].requests[0], len(heats[0].requests)
    field = Field([base], [])

    def enter(name: str, engine: Engine, batch_size: int = rows, **changes: object) -> None:
        field.engines.append(engine)
        field.contenders.append(engine_contender(name, engine, batch_size=batch_size, **changes))

    enter("plain", Engine(base.target, base.prompts), num_assistant_tokens=0)
    if rows > 1:
        enter("plain, one at a time", Engine(base.target, base.prompts), 1, num_assistant_tokens=0)
    if first.settings.prompt_lookup or not helpers:
        enter("lookup alone", Engine(base.target, base.prompts), prompt_lookup=True)
    for name, helper in helpers.items():
        if runner := helper.fetch().load():
            enter(f"with {name}", Engine(base.target, base.prompts, runner, helper.tokenizer))

    longest = max(len(one.prompt_ids) + one.settings.max_new_tokens for heat in heats for one in heat.requests)
    for engine in field.engines[1:]:
        engine.reserve(rows, longest)
        # Touches the weights and starts the threads. A fixed length leaves the pacer to learn on the clock.
        brief = Settings(max_new_tokens=_WARM_UP_TOKENS, num_assistant_tokens=1, ignore_eos=True)
        engine.generate(first.prompt_ids[:1], brief)
    return field
