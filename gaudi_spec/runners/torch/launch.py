"""How a step reaches its device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gaudi_spec.errors import GaudiSpecError, first_line
from gaudi_spec.runners.torch.shapes import Shape
from gaudi_spec.runners.torch.step import Step

_RECOMPILE_LIMIT = 4096  # dynamo counts over all shapes, layers and models, and silently stops compiling at its limit


class Launcher:
    """Calls the step as it is, on a CPU. An HPU has subclasses."""

    accelerator = False
    fixed_shapes = False

    def __init__(self, step: Step) -> None:
        self.step = step
        self.description = f"{torch.get_num_threads()} threads"

    def launch(self, shape: Shape, inputs: tuple[Any, ...]) -> Tensor:
        """Logits that the caller may keep."""
        return self.step(*inputs)

    def compilations(self) -> int:
        """Programs that the device has built of its own accord, such as the sampler's."""
        return 0

    def flush(self) -> None:
        """Start the work that the device has queued."""

    def reset(self) -> None:
        """Drop whatever refers to the current cache."""

    def require_memory(self, nbytes: int) -> None:
        """Refuse a cache that the device has no room for. The engine watches the host's memory."""


class CompilingLauncher(Launcher):
    """`torch.compile` on a CPU."""

    fixed_shapes = True

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self.description += ", torch.compile"
        raise_recompile_limit()
        self._compiled = torch.compile(step.forward, dynamic=False)

    def launch(self, shape: Shape, inputs: tuple[Any, ...]) -> Tensor:
        try:
            return self._compiled(*inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise GaudiSpecError(
                f"torch.compile failed: {first_line(error)} It needs a C++ compiler; or leave --torch_compile out."
            ) from error


def raise_recompile_limit(limit: int | None = None) -> None:
    config = torch._dynamo.config
    config.cache_size_limit = limit or max(config.cache_size_limit, _RECOMPILE_LIMIT)
    config.accumulated_cache_size_limit = max(config.accumulated_cache_size_limit, config.cache_size_limit)
