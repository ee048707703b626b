"""A checkpoint's way into DeepSpeed's shards, one block at a time.

DeepSpeed can read a checkpoint into a meta model itself, but it maps each whole file on every rank, and leaves
uninitialised any layer whose class is not on its list, such as gemma's norms (0.16 to 0.20). So we read, and it splits.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from gaudi_spec.errors import InputError, refusing, require
from gaudi_spec.gaudi.parallel import scope_reductions
from gaudi_spec.host import launch
from gaudi_spec.host.memory import give_back_memory, require_memory
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.models import leftovers
from gaudi_spec.models.checkpoint import Checkpoint, open_floats
from gaudi_spec.models.tensors import separate_experts, stack_experts
from gaudi_spec.parallel import slicing
from gaudi_spec.parallel.config import SLICED_FAMILIES, Sharding
from gaudi_spec.parallel.group import GET_DEEPSPEED, RankGroup

log = logging.getLogger(__name__)

_HEADS = ("lm_head", "embed_out")  # the names by which DeepSpeed knows an output layer


class _HeadBlock(nn.ModuleDict):
    """DeepSpeed's policies go by a block's class."""


@dataclass(frozen=True)
class Sharder:
    """What the torch runner takes as its `group`."""

    group: RankGroup
    checkpoint: Checkpoint
    sharding: Sharding
    device: str
    has_adapter: bool

    def agree(self, holds: bool, error: str | None = None) -> bool:
        return self.group.agree(holds, error)

    def load(self, build: Callable[[bool], Any]) -> Any:
        """This rank's share of the model. `build(meta)` makes the whole one, with or without its weights."""
        from gaudi_spec.gaudi.classes import share_rotary_tables  # late, since it imports much of transformers

        self.group.jointly(self._check_splitter)
        model, names = self.group.jointly(lambda: self._build(build))
        share_rotary_tables(model)  # before DeepSpeed moves each block to the card
        if self._is_sliced:
            return self._slice(model, names)
        policy = _policy(model)
        blocks = {name: block for name, block in model.named_modules() if type(block) in policy}
        # DeepSpeed casts buffers along with the weights, and RoPE's frequencies need their precision.
        buffers = [(module, *item) for module in model.modules() for item in module.named_buffers(recurse=False)]
        self._read(model, names, blocks, lambda block: self._split_block(model, block, policy[type(block)]))
        self._split_head(model)
        self._split(model, policy)
        for module, name, buffer in buffers:
            setattr(module, name, buffer.to(getattr(module, name).device))
        scope_reductions(model)
        return model.requires_grad_(False)

    @property
    def _is_sliced(self) -> bool:
        return self.checkpoint.config.get_text_config().model_type in SLICED_FAMILIES

    def _check_splitter(self) -> None:
        if self._is_sliced:
            has_grain = "tp_grain_size" in self.sharding.tensor_parallel
            require(not has_grain, "tp_grain_size is DeepSpeed's, which does not split this model. Drop it.")
            return
        require(find_spec("deepspeed"), f"Several ranks need DeepSpeed for this model. {GET_DEEPSPEED[self.device]}")
        _check_grain(self.sharding)

    def _slice(self, model: Any, names: dict[str, str]) -> Any:
        layers = {f"model.layers.{index}": layer for index, layer in enumerate(model.model.layers)}
        self._read(model, names, layers, slicing.slice_layer)
        slicing.slice_head(model)
        return model.requires_grad_(False)

    def _read(self, model: Any, names: dict[str, str], blocks: Mapping[str, Any], split: Callable[[Any], None]) -> None:
        """Each block is split as soon as it is read. The tensors outside them come last."""
        hidden = None if launch.is_leader() else True
        for name, block in progress_bar(blocks.items(), description="Sharding", unit="layer", disable=hidden):
            self._fill(model, {key: names.pop(key) for key in list(names) if key.startswith(f"{name}.")})
            split(block)
            give_back_memory()  # the gaps that whole tensors leave between the shards would add a fifth
        self._fill(model, names)

    def _build(self, build: Callable[[bool], Any]) -> tuple[Any, dict[str, str]]:
        """The model, and the checkpoint's name for each tensor that it still lacks."""
        model = build(True)
        model.tie_weights()
        names = None if self.has_adapter else _stored_names(model, self.checkpoint)
        size = sum(weight.numel() for weight in model.parameters()) * (2 if self.sharding.bf16 else 4)
        if names is None:
            self._require_memory(size, "a whole model on each rank")
            reason = "its adapter must be merged" if self.has_adapter else "transformers must convert its checkpoint"
            log.warning("Each rank reads the whole model into host memory before it is sharded, since %s.", reason)
            return build(False), {}
        if self.device == "cpu" or self.sharding.keep_module_on_host or self._is_sliced:
            self._require_memory(size // launch.world_size(), "the ranks' shares of the model")
        return model, names

    def _require_memory(self, each: int, what: str) -> None:
        require_memory(each * launch.local_world_size(), what, "use --bf16 or a smaller model")

    def _fill(self, model: nn.Module, names: Mapping[str, str]) -> None:
        # Opened anew each time, so that the pages read do not stay mapped.
        weights = open_floats(self.checkpoint, checked=True) if names else {}
        for name, stored in names.items():
            owner, _, leaf = name.rpartition(".")
            empty, experts = getattr(model.get_submodule(owner), leaf), separate_experts(stored, weights)
            value = stack_experts(experts, weights.__getitem__, self._dtype) if experts else weights[stored]
            require(
                value.shape == empty.shape,
                f"In {self.checkpoint.name}, {stored} is {list(value.shape)}, but config.json makes it "
                f"{list(empty.shape)}. Copy the model again.",
            )
            if isinstance(empty, nn.Parameter):
                # Swapping keeps the parameter's identity, and with it any tie.
                torch.utils.swap_tensors(empty, nn.Parameter(value.to(self._dtype, copy=True), requires_grad=False))
            else:
                empty.copy_(value)

    def _split_head(self, model: Any) -> None:
        """Habana's fork leaves the output layer whole, unless it reads the checkpoint itself or a policy names it."""
        name = next((name for name in _HEADS if type(getattr(model, name, None)) is nn.Linear), None)
        if name is None:
            return
        head = getattr(model, name)
        head.weight = nn.Parameter(head.weight.data, requires_grad=False)  # an embedding that is tied to it stays whole
        block = _HeadBlock({name: head})
        self._split_block(model, block, (name,))
        setattr(model, name, block[name])

    def _split_block(self, model: Any, block: nn.Module, summed: tuple[str, ...]) -> None:
        holder = nn.ModuleDict({"block": block})
        holder.config = model.config
        self._split(holder, {type(block): summed})

    def _split(self, module: nn.Module, policy: dict[type, tuple[str, ...]]) -> None:
        import deepspeed

        with self.group.in_step(), _without_routers(module):
            deepspeed.init_inference(
                module,
                dtype=self._dtype,
                tensor_parallel=dict(self.sharding.tensor_parallel),
                keep_module_on_host=self.sharding.keep_module_on_host,
                injection_policy=policy,
                enable_cuda_graph=False,
            )
        if self.sharding.keep_module_on_host:  # DeepSpeed then leaves each shard a view of the whole tensor
            for weight in module.parameters():
                if weight.untyped_storage().nbytes() > weight.nbytes:
                    weight.data = weight.data.clone(memory_format=torch.contiguous_format)

    @property
    def _dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.sharding.bf16 else torch.float32


def _check_grain(sharding: Sharding) -> None:
    import deepspeed
    from deepspeed.inference.config import DeepSpeedTPConfig

    require(
        "tp_grain_size" not in sharding.tensor_parallel or "tp_grain_size" in DeepSpeedTPConfig.model_fields,
        f"DeepSpeed {deepspeed.__version__} takes no tp_grain_size, and always splits in grains of 64. "
        "Drop it from the DeepSpeed config.",
    )


@contextmanager
def _without_routers(module: nn.Module) -> Iterator[None]:
    """Every rank must choose among all experts, but DeepSpeed 0.16 splits qwen3_moe's router like any other layer."""
    routers = {part: part.gate for part in module.modules() if {"gate", "experts"} <= part._modules.keys()}
    for part in routers:
        part.gate = nn.Identity()
    yield
    for part, router in routers.items():
        part.gate = router


def _policy(model: Any) -> dict[type, tuple[str, ...]]:
    """For each class of block, the layers whose outputs are summed over the ranks."""
    from deepspeed.module_inject.auto_tp import AutoTP

    family = model.config.model_type
    with refusing(f"DeepSpeed cannot shard {family} models", "Start one process instead.", AssertionError):
        return {kind: tuple(sorted(layers)) for kind, layers in AutoTP.tp_parser(model)}


def _stored_names(model: Any, checkpoint: Checkpoint) -> dict[str, str] | None:
    """None if some weight is not in the checkpoint under its own name, with or without the base model's prefix."""
    available, prefix = open_floats(checkpoint), f"{model.base_model_prefix}."
    tensors = model.state_dict(keep_vars=True)
    found: dict[int, tuple[str, str]] = {}  # tied weights are stored under any one of their names
    left = set(available)
    for name, tensor in tensors.items():
        for key in (name, name.removeprefix(prefix)):
            if (experts := separate_experts(key, available)) or key in available:
                found.setdefault(id(tensor), (name, key))
                left.difference_update([key], *experts)
    if any(tensor.is_meta and id(tensor) not in found for tensor in (*model.parameters(), *model.buffers())):
        return None
    if unread := leftovers.unexplained(left, checkpoint.config, available):
        raise InputError(leftovers.complaint(checkpoint.name, unread))
    return dict(found.values())
