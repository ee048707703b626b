"""Which runners may take a model, best first. `options.device` is resolved already."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gaudi_spec.errors import require
from gaudi_spec.gaudi.quant_config import measuring
from gaudi_spec.gaudi.software import uses_optimum
from gaudi_spec.host import launch
from gaudi_spec.loading.demand import Demand
from gaudi_spec.options import LoadOptions
from gaudi_spec.parallel.config import check_shardable

if TYPE_CHECKING:
    from gaudi_spec.models.checkpoint import Checkpoint

_FASTEST = "the fastest on this device"
_ASKED = "as asked"


@dataclass(frozen=True)
class Candidate:
    runner: str  # as in --runner
    reason: str  # for the log, if none before it has refused
    sharded: bool = False
    library: bool = False  # the library's own `generate` decodes, and not our loop
    way_out: str = ""  # for the user, if it is the last and refuses too


def for_target(checkpoint: Checkpoint, options: LoadOptions, demand: Demand) -> list[Candidate]:
    options = replace(options, runner="stock") if demand.search else options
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
        in_our_loop = [] if demand.search or options.device == "hpu" else [Candidate("stock", reason)]
        return [*in_our_loop, Candidate("stock", reason, library=True)]
    falls_back = options.runner == "auto" and options.quantize == "none"
    return _drafting(options) + [Candidate("stock", "as no other runner takes it", library=True)] * falls_back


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


def _drafting(options: LoadOptions) -> list[Candidate]:
    if options.runner != "auto":
        return [Candidate(options.runner, _ASKED, way_out="Try --runner auto.")]
    return [Candidate(name, _FASTEST) for name in _on_device(options)]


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
