"""From a checkpoint, or from a model that DeepSpeed has split already, to a sharded runner."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.host import launch
from gaudi_spec.host.memory import physical_cores
from gaudi_spec.models.checkpoint import Checkpoint, open_floats
from gaudi_spec.models.tensors import HEAD
from gaudi_spec.models.trained.spec import DrafterSpec
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.options import LoadOptions
from gaudi_spec.parallel.config import check_family, read_sharding
from gaudi_spec.parallel.group import join
from gaudi_spec.parallel.runner import ShardedRunner
from gaudi_spec.parallel.sharding import Sharder
from gaudi_spec.runners.backend import Backend
from gaudi_spec.runners.base import Runner
from gaudi_spec.runners.torch.backend import TorchBackend
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.trained.runner import attach
from gaudi_spec.runners.trained import TrainedRunner


class ShardedBackend(Backend):
    """Every rank makes the same calls. `shards` is the torch backend of the ranks' device."""

    def __init__(self, shards: type[TorchBackend]) -> None:
        self._shards = shards

    def check(self, config: Any, options: LoadOptions, quantize: str) -> None:
        self._shards().check(config, options, quantize)

    def load(
        self, checkpoint: Checkpoint, options: LoadOptions, quantize: str, *, assistant: bool = False
    ) -> ShardedRunner:
        group, sharding = join(options.device), read_sharding(options, launch.world_size())
        sharder = Sharder(group, checkpoint, sharding, options.device, has_adapter=bool(options.peft_model))
        # Ranks on one machine would each start a thread for every core. A launcher that binds them sets the variable.
        if not options.threads and "OMP_NUM_THREADS" not in os.environ:
            options = replace(options, threads=max(1, physical_cores() // launch.local_world_size()))
        return ShardedRunner(self._shards(sharder).load(checkpoint, options, quantize), group, checkpoint)

    def from_model(self, model: Any, options: LoadOptions, quantize: str, *, assistant: bool = False) -> ShardedRunner:
        """Over what `deepspeed.init_inference` has made of a model."""
        require(
            _shard_counts(model) == {launch.world_size()},
            f"The model must be sharded over all {launch.world_size()} ranks. Give init_inference that tp_size.",
        )
        check_family(model.config.get_text_config().model_type)
        group = join(options.device)
        return ShardedRunner(self._shards(group).from_model(model, options, quantize), group)  # type: ignore[arg-type]

    def check_drafter(self, spec: DrafterSpec, options: LoadOptions) -> None:
        if not spec.stores:
            raise UnsupportedError("It reads the target's cache, of which rank 0 has only a part.")
        self._shards().check_drafter(spec, options)

    def load_drafter(
        self, target: Runner, spec: DrafterSpec, tensors: DrafterTensors, options: LoadOptions, quantize: str
    ) -> TrainedRunner:
        """On rank 0 alone. Every rank has the whole residual stream, so the others need not know."""
        assert isinstance(target, ShardedRunner) and isinstance(target.shard, TorchRunner)
        shard = target.shard
        step = attach(shard, spec, tensors, partial(_whole_head, shard.model, target.checkpoint))
        return self._shards().drafter_runner(step, options).beside(shard, target)


def _whole_head(model: Any, checkpoint: Checkpoint | None) -> torch.nn.Linear:
    """The shard's own needs all the ranks. The embedding is whole on each, and has the same shape."""
    weight = model.get_input_embeddings().weight
    if not model.config.tie_word_embeddings:
        stored = open_floats(checkpoint) if checkpoint and not checkpoint.adapter else {}
        if not (name := next(filter(HEAD.search, stored), None)) or stored[name].shape != weight.shape:
            raise UnsupportedError("It needs the target's whole output layer, which rank 0 cannot read from a file.")
        weight = stored[name].to(weight.dtype).to(weight.device)
    head = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    head.weight = torch.nn.Parameter(weight, requires_grad=False)
    return head


def is_sharded(model: torch.nn.Module) -> bool:
    return launch.world_size() > 1 and max(_shard_counts(model), default=1) > 1


def share_random_state(device: str) -> None:
    """For code that samples on every rank: ranks that drew different tokens would sum unrelated shards."""
    torch.manual_seed(join(device).gather(int(torch.randint(2**31, (), device="cpu")))[0])


def _shard_counts(model: torch.nn.Module) -> set[int]:
    groups = {getattr(module, "mp_group", None) for module in model.modules()} - {None}
    return {torch.distributed.get_world_size(group) for group in groups}
