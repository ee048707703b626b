"""The one place that decides whether anything drafts, and which runners may take a model, best first.

A command says only what it will ask, in a `Demand`. `options.device` is resolved already.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import require
from gaudi_spec.gaudi.flags import stock_decodes_plainly
from gaudi_spec.gaudi.quant_config import measuring
from gaudi_spec.gaudi.software import uses_optimum
from gaudi_spec.host import launch
from gaudi_spec.options import LoadOptions
from gaudi_spec.parallel.config import check_shardable

if TYPE_CHECKING:
    from gaudi_spec.models.checkpoint import Checkpoint

_FASTEST = "the fastest on this device"
_ASKED = "as asked"


@dataclass(frozen=True)
class Demand:
    """What will be asked of an engine. The default is anything, as by `gaudi_spec.load`."""

    settings: Settings | None = None  # None: each request brings its own
    assisted: bool = False  # an assistant was named
    lookup: bool | None = None  # where the settings leave it open; None: on if an assistant was named
    search: str | None = None  # the flag that asks for one, such as by beams, which is beyond our loop
    needs_loop: bool = False  # for more than the settings say, such as streaming, or each row's own settings
    without_drafts: str | None = None  # for a job that cannot do without drafts: the way out, if it gets none

    def why_no_drafts(self, options: LoadOptions, runner: str | None = None) -> str | None:
        """None if something may draft. `runner` is the target's, once that is chosen."""
        if self.search or "stock" in (options.runner, runner):
            return f"{self.search or 'the stock runner'} decodes without drafts"
        if (settings := self.settings) is None:
            return None
        if settings.num_assistant_tokens == 0:
            return "--num_assistant_tokens is 0"
        something = self.assisted or self._asks_for_lookup or settings.past_answers or settings.constraint
        return None if something else "there is neither --assistant_model nor --prompt_lookup"

    def why_no_assistant(self, options: LoadOptions, runner: str | None = None) -> str | None:
        """Why one that was named is not loaded, if it is not."""
        measures = "FP8 measurements are taken with plain decoding" if measuring(options.gaudi) else None
        return measures or self.why_no_drafts(options, runner)

    def looks_up(self, options: LoadOptions, runner: str) -> bool:
        """Whether lookup drafts for a request that does not say. It does even if no assistant came of "auto"."""
        return self._asks_for_lookup and not self.why_no_assistant(options, runner)

    def suits_optimum(self, options: LoadOptions) -> bool:
        """Whether optimum-habana's `generate` decodes on a card: nothing drafts, and it gets the settings right."""
        if self.settings is None or self.needs_loop or options.runner != "auto":
            return False
        return bool(self.why_no_drafts(options)) and stock_decodes_plainly(self.settings)

    @property
    def _asks_for_lookup(self) -> bool:
        stated = (self.settings.prompt_lookup if self.settings else None, self.lookup)
        return next((one for one in stated if one is not None), self.assisted)


@dataclass(frozen=True)
class Candidate:
    runner: str  # as in --runner
    reason: str  # for the log, if none before it has refused
    sharded: bool = False
    library: bool = False  # the library's own `generate` decodes, and not our loop
    way_out: str = ""  # for the user, if it is the last and refuses too


def for_target(checkpoint: Checkpoint, options: LoadOptions, demand: Demand) -> list[Candidate]:
    if demand.search:
        require(
            options.quantize == "none" and options.runner in ("auto", "stock"),
            f"{demand.search} runs in the library's own generate. Drop --quantize and --runner.",
        )
        options = replace(options, runner="stock")
    ranks = launch.world_size()
    if checkpoint.exported_for:
        conflicts = {
            f"the {options.runner} runner": options.runner not in ("auto", checkpoint.exported_for),
            "--peft_model": options.peft_model,
            "sharding over several ranks": ranks > 1,
        }
        for what, asked in conflicts.items():
            require(
                not asked,
                f"{checkpoint.name} was exported for {checkpoint.exported_for}, and {what} needs the original model.",
            )
        return _for_export(checkpoint.exported_for)
    if checkpoint.gguf:
        require(not options.gaudi.loader, f"--{options.gaudi.loader} does not read GGUF files. Drop it.")
    if ranks > 1:
        check_shardable(checkpoint.config, options, ranks)
        way_out = "Only the torch runner can be sharded. Start one process, without the launcher."
        return [Candidate("torch", "as it can be sharded", sharded=True, way_out=way_out)]
    if reason := _why_stock(options, demand):
        require(options.quantize == "none", f"--quantize does not apply to the stock runner, chosen {reason}. Drop it.")
        require(
            not (demand.assisted and options.runner == "stock" and demand.settings is None),
            "--runner stock decodes without drafts. Drop it, or --assistant_model.",
        )
        way_out = demand.without_drafts or ""
        require(not way_out, f"The stock runner, chosen {reason}, decodes without drafts. {way_out}")
        in_our_loop = [] if demand.search or options.device == "hpu" else [Candidate("stock", reason)]
        return [*in_our_loop, Candidate("stock", reason, library=True)]
    if options.runner != "auto" or options.quantize != "none" or demand.without_drafts:
        return _drafting(options, demand.without_drafts or "")
    return [*_drafting(options), Candidate("stock", "as no other runner takes it", library=True)]


def for_assistant(options: LoadOptions, exported_for: str | None = None) -> list[Candidate]:
    """--runner binds the target. An assistant cannot change the answer, so it may go elsewhere."""
    if exported_for:
        return _for_export(exported_for)
    if options.runner == "openvino" and (options.openvino_device or "CPU").upper() == "CPU":
        return [Candidate(name, _FASTEST) for name in ("native", "openvino", "torch")]
    usual = ("torch",) if options.device == "hpu" else _on_device(options)  # a card would compile each general step
    asked = [] if options.runner == "auto" else [Candidate(options.runner, _ASKED)]
    return asked + [Candidate(name, _FASTEST) for name in usual if name != options.runner]


def for_model(options: LoadOptions, *, assistant: bool, sharded: bool, modified: bool) -> list[Candidate]:
    """For a live model, whose own `generate` is the last resort. `modified` says that its config does not build it."""
    if sharded:
        require(
            options.runner in ("auto", "torch"), f"The {options.runner} runner cannot be sharded. Use runner='torch'."
        )
        return [Candidate("torch", "as DeepSpeed has sharded it", sharded=True)]
    if modified and options.runner != "general":  # only these two execute the model's own modules
        role = "assistant" if assistant else "target"
        require(options.runner == "auto", f"The {role}'s modules have been changed, so it needs runner='torch'.")
        return [Candidate(name, "as its modules have been changed") for name in ("torch", "general")]
    return for_assistant(options) if assistant else _drafting(options)


def _drafting(options: LoadOptions, way_out: str = "") -> list[Candidate]:
    if options.runner != "auto":
        return [Candidate(options.runner, _ASKED, way_out="Try --runner auto.")]
    return [Candidate(name, _FASTEST, way_out=way_out) for name in _on_device(options)]


def _on_device(options: LoadOptions) -> tuple[str, ...]:
    return ("torch", "general") if options.device == "hpu" else ("native", "torch", "general")


def _for_export(runner: str) -> list[Candidate]:
    return [Candidate(runner, "as it was exported for it", way_out="Give the model that was exported.")]


def _why_stock(options: LoadOptions, demand: Demand) -> str | None:
    if options.runner == "stock":
        return _ASKED
    if not uses_optimum():  # transformers' generate would compile anew at every step
        return None
    if measuring(options.gaudi):
        return "as FP8 measurements are taken with plain decoding"
    return "as nothing drafts" if options.device == "hpu" and demand.suits_optimum(options) else None
