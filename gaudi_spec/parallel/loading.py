"""From a checkpoint, or from a model that DeepSpeed has split already, to a sharded runner."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import torch

from gaudi_spec.errors import GaudiSpecError, UnsupportedError, require
from gaudi_spec.host import launch
from gaudi_spec.host.memory import physical_cores
from gaudi_spec.loading.choose import Selection, announce
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.options import LoadOptions
from gaudi_spec.parallel.config import check_shardable, read_sharding
from gaudi_spec.parallel.group import join
from gaudi_spec.parallel.runner import ShardedRunner
from gaudi_spec.parallel.sharding import Sharder
from gaudi_spec.runners import torch as torch_runner

__all__ = ["check", "from_model", "is_sharded", "join", "load", "share_random_state"]

_ONE_PROCESS = "Only the torch runner can be sharded. Start one process, without the launcher."


def check(config: Any, options: LoadOptions) -> None:
    """Refuse, before any weights are fetched, what cannot run on these ranks."""
    check_shardable(config, options, launch.world_size())
    try:
        torch_runner.check(config, options, "none")
    except UnsupportedError as error:
        raise GaudiSpecError(f"{error} {_ONE_PROCESS}") from None


def load(checkpoint: Checkpoint, options: LoadOptions) -> ShardedRunner:
    group, sharding = join(options.device), read_sharding(options, launch.world_size())
    sharder = Sharder(group, checkpoint, sharding, options.device, has_adapter=bool(options.peft_model))
    # Ranks on one machine would each start a thread for every core. A launcher that binds them sets the variable.
    if not options.threads and "OMP_NUM_THREADS" not in os.environ:
        options = replace(options, threads=max(1, physical_cores() // launch.local_world_size()))
    try:
        return ShardedRunner(torch_runner.load(checkpoint, options, "none", group=sharder), group)
    except UnsupportedError as error:
        raise GaudiSpecError(f"{error} {_ONE_PROCESS}") from None


def is_sharded(model: torch.nn.Module) -> bool:
    return launch.world_size() > 1 and max(_shard_counts(model), default=1) > 1


def from_model(model: Any, options: LoadOptions) -> ShardedRunner:
    """Over what `deepspeed.init_inference` has made of a model."""
    require(
        _shard_counts(model) == {launch.world_size()},
        f"The model must be sharded over all {launch.world_size()} ranks. Give init_inference that tp_size.",
    )
    require(options.runner in ("auto", "torch"), f"The {options.runner} runner cannot be sharded. Use runner='torch'.")
    group = join(options.device)
    runner = ShardedRunner(torch_runner.from_model(model, options, options.quantize, group=group), group)  # type: ignore[arg-type]
    announce(type(model).__name__, runner, Selection("torch", "as DeepSpeed has sharded it"), assistant=False)
    return runner


def share_random_state(device: str) -> None:
    """For code that samples on every rank: ranks that drew different tokens would sum unrelated shards."""
    torch.manual_seed(join(device).gather(int(torch.randint(2**31, (), device="cpu")))[0])


def _shard_counts(model: torch.nn.Module) -> set[int]:
    groups = {getattr(module, "mp_group", None) for module in model.modules()} - {None}
    return {torch.distributed.get_world_size(group) for group in groups}
