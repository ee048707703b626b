"""From a checkpoint, or from a model that DeepSpeed has split already, to a sharded runner."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import torch

from gaudi_spec.checkpoint import Checkpoint
from gaudi_spec.errors import require
from gaudi_spec.memory import physical_cores
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.choose import Selection, announce
from gaudi_spec.runners.parallel import launch
from gaudi_spec.runners.parallel.config import read_sharding
from gaudi_spec.runners.parallel.group import join
from gaudi_spec.runners.parallel.runner import ShardedRunner
from gaudi_spec.runners.parallel.sharding import Sharder


def sharder(checkpoint: Checkpoint, options: LoadOptions) -> Sharder:
    sharding = read_sharding(options, launch.world_size())
    return Sharder(join(options.device), checkpoint, sharding, options.device, has_adapter=bool(options.peft_model))


def share_cores(options: LoadOptions) -> LoadOptions:
    """Ranks on one machine would each start a thread for every core. A launcher that binds them sets the variable."""
    if options.threads or "OMP_NUM_THREADS" in os.environ:
        return options
    return replace(options, threads=max(1, physical_cores() // launch.local_world_size()))


def is_sharded(model: torch.nn.Module) -> bool:
    return launch.world_size() > 1 and max(_shard_counts(model), default=1) > 1


def sharded_runner(model: Any, options: LoadOptions) -> ShardedRunner:
    """Over what `deepspeed.init_inference` has made of a model."""
    from gaudi_spec.runners import torch as torch_runner

    require(
        _shard_counts(model) == {launch.world_size()},
        f"The model must be sharded over all {launch.world_size()} ranks. Give init_inference that tp_size.",
    )
    require(options.runner in ("auto", "torch"), f"The {options.runner} runner cannot be sharded. Use runner='torch'.")
    group = join(options.device)
    runner = ShardedRunner(torch_runner.from_model(model, options, options.quantize, group=group), group)  # type: ignore[arg-type]
    announce("Target", type(model).__name__, runner, Selection("torch", "as DeepSpeed has sharded it"))
    return runner


def share_random_state(device: str) -> None:
    """For code that samples on every rank: ranks that drew different tokens would sum unrelated shards."""
    torch.manual_seed(join(device).gather(int(torch.randint(2**31, (), device="cpu")))[0])


def _shard_counts(model: torch.nn.Module) -> set[int]:
    groups = {getattr(module, "mp_group", None) for module in model.modules()} - {None}
    return {torch.distributed.get_world_size(group) for group in groups}
