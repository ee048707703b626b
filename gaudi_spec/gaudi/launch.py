"""A step on an HPU: as it is, or through HPU graphs in lazy mode."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest import mock

import habana_frameworks.torch.core as htcore
import numpy as np
import torch
from habana_frameworks.torch import hpu
from habana_frameworks.torch.hpu.metrics import metric_global
from torch import Tensor, nn

from gaudi_spec.errors import GaudiSpecError, first_line
from gaudi_spec.gaudi.detect import lazy_mode
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.runners.queue import Result
from gaudi_spec.runners.torch.launch import Launcher
from gaudi_spec.runners.torch.shapes import NARROW, CardShapes, Shape
from gaudi_spec.runners.torch.taped_step import TapedStep


class HpuLauncher(Launcher):
    """Without graphs. Shapes stay fixed, since the bridge compiles a recipe for each."""

    accelerator = True
    shapes = CardShapes

    def __init__(self, step: TapedStep, gaudi: GaudiOptions, assistant: bool = False) -> None:
        """An assistant's layers take the card less time than their launches take the host, so they share one."""
        self.step, self.gaudi, self.assistant = step, gaudi, assistant
        self.description = "no graphs"
        self._lazy = lazy_mode()
        self._metric = metric_global("graph_compilation")

    def send(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to("hpu", non_blocking=True)

    @torch.no_grad()
    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        self.flush()  # what made the inputs must not join this recipe, or each caller would compile it anew
        result = function(*arguments)
        self.flush()  # nobody reads a prompt's logits, or a follower's
        return result

    def fetch(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        host, arrived = torch.empty(tensor.shape, pin_memory=True), hpu.Event()  # only pinned memory does not block
        host.copy_(tensor, non_blocking=True)
        arrived.record()

        def wait() -> np.ndarray:
            arrived.synchronize()
            return host.numpy()

        return wait

    def compilations(self) -> int:
        return dict(self._metric.stats())["TotalNumber"] if self._metric else 0

    def flush(self) -> None:
        if self._lazy:
            htcore.mark_step()

    def reset(self) -> None:
        hpu.synchronize()

    def free_memory(self) -> int:
        memory = hpu.memory_stats()
        return memory["Limit"] - memory["InUse"]

    def require_memory(self, nbytes: int) -> None:
        if nbytes > (free := self.free_memory()):
            raise GaudiSpecError(
                f"Too little memory on the Gaudi for the cache: {nbytes / 1e9:.1f} GB needed, {free / 1e9:.1f} GB "
                "free. Lower --batch_size or --max_context, or use FP8 or more cards."
            )


class GraphLauncher(HpuLauncher):
    def __init__(self, step: TapedStep, gaudi: GaudiOptions, assistant: bool = False) -> None:
        super().__init__(step, gaudi, assistant)
        self.description = "HPU graphs"
        # With the tensor cache, a replay would copy its inputs in one more launch, and keep all that a graph computes.
        self._graphs = hpu.wrap_in_hpu_graph(_Holder(self._capture), disable_tensor_cache=True)
        self._captures = 0

    def launch(self, shape: Shape, *tensors: Tensor) -> Tensor:
        if self.gaudi.limit_hpu_graphs and shape.width > NARROW and not shape.tree:
            return super().run(self.step, shape, *tensors)
        return self.run(self.step, shape, *tensors)

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return self._graphs.forward(function, *arguments)
        except BaseException as error:
            _abandon_capture(error)
            raise

    def compilations(self) -> int:
        return super().compilations() + self._captures

    def reset(self) -> None:
        super().reset()
        self._graphs.clear_cache()

    @torch.no_grad()
    def _capture(self, function: Callable[..., Result], *arguments: Any) -> Result:
        self._captures += 1
        # optimum-habana 1.21 marks every layer, and in qwen's attention it cannot be told not to.
        with mock.patch.object(htcore, "mark_step") if self.assistant else nullcontext():
            return function(*arguments)


def _abandon_capture(error: BaseException) -> None:
    """Bridge 1.19 leaves a capture that raised open, and skips every launch outside a graph from then on.

    Destroying the graph closes the capture. Only the end of another capture ends its dry run.
    """
    traceback.clear_frames(error.__traceback__)  # they hold the graph
    gc.collect()
    try:
        empty = hpu.HPUGraph()
        empty.capture_begin()
        empty.capture_end()
        empty.reset()
        computes = (torch.tensor([2.0]).to("hpu") + 1).item() == 3
    except RuntimeError:
        computes = False
    if not computes and isinstance(error, Exception):
        raise GaudiSpecError(
            f"An HPU graph failed, and the card no longer computes: {first_line(error)} "
            "Start again without --use_hpu_graphs, and please report this."
        ) from error


class _Holder(nn.Module):
    """`wrap_in_hpu_graph` takes a module, and replaces its `forward`."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward
