"""How a step reaches its device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gaudi_spec.errors import GaudiSpecError, first_line
from gaudi_spec.runners.queue import Queue
from gaudi_spec.runners.torch.shapes import FixedShapes, Shape, Shapes
from gaudi_spec.runners.torch.taped_step import TapedStep

_RECOMPILE_LIMIT = 4096  # dynamo counts over all shapes, layers and models, and silently stops compiling at its limit


class Launcher(Queue):
    """Calls the step as it is, on a CPU. An HPU has subclasses."""

    accelerator = False
    shapes: type[Shapes] = Shapes

    def __init__(self, step: TapedStep) -> None:
        self.step = step
        self.description = f"{torch.get_num_threads()} threads"

    def launch(self, shape: Shape, *tensors: Tensor) -> Tensor:
        """`TapedStep.forward`."""
        return self.run(self.step, shape, *tensors)

    def compilations(self) -> int:
        """A count that grows whenever something is captured or compiled."""
        return 0

    def flush(self) -> None:
        """Start the work that the device has queued."""

    def reset(self) -> None:
        """Drop whatever refers to the current cache."""

    def free_memory(self) -> int | None:
        """The device's, in bytes."""
        return None

    def require_memory(self, nbytes: int) -> None:
        """Refuse a cache that the device has no room for. The engine watches the host's memory."""


class CompilingLauncher(Launcher):
    """`torch.compile` on a CPU."""

    shapes = FixedShapes

    def __init__(self, step: TapedStep) -> None:
        super().__init__(step)
        self.description += ", torch.compile"
        raise_recompile_limit()
        self._compiled: Callable[..., Any] = torch.compile(step.forward, dynamic=False)

    def launch(self, shape: Shape, *tensors: Tensor) -> Tensor:
        try:
            return self._compiled(shape, *tensors)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise GaudiSpecError(
                f"torch.compile failed: {first_line(error)} It needs a C++ compiler; or leave --torch_compile out."
            ) from error

    def compilations(self) -> int:
        return traced_graphs()


def traced_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def raise_recompile_limit(limit: int | None = None) -> None:
    config = torch._dynamo.config
    config.cache_size_limit = limit or max(config.cache_size_limit, _RECOMPILE_LIMIT)
    config.accumulated_cache_size_limit = max(config.accumulated_cache_size_limit, config.cache_size_limit)
