"""A step on an HPU: as it is, through HPU graphs in lazy mode, or through `torch.compile` in eager mode."""

from __future__ import annotations

from typing import Any

import habana_frameworks.torch.core as htcore
import torch
from habana_frameworks.torch import hpu
from habana_frameworks.torch.hpu.metrics import metric_global
from torch import Tensor, nn

from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.gaudi.detect import lazy_mode
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.runners.torch.launch import Launcher, raise_recompile_limit
from gaudi_spec.runners.torch.shapes import NARROW, Shape
from gaudi_spec.runners.torch.step import Step


class HpuLauncher(Launcher):
    """Without graphs. Shapes stay fixed, since the bridge compiles a recipe for each."""

    accelerator = True
    fixed_shapes = True

    def __init__(self, step: Step, gaudi: GaudiOptions) -> None:
        self.step, self.gaudi = step, gaudi
        self.description = "no graphs"
        self._lazy = lazy_mode()
        self._metric = metric_global("graph_compilation")

    def launch(self, shape: Shape, inputs: tuple[Any, ...]) -> Tensor:
        self.flush()  # what made the inputs must not join the step's recipe, or each caller would compile it anew
        logits = self._call(shape, inputs)
        self.flush()  # nobody reads a prompt's logits, or a follower's
        return logits

    def compilations(self) -> int:
        return dict(self._metric.stats())["TotalNumber"] if self._metric else 0

    def flush(self) -> None:
        if self._lazy:
            htcore.mark_step()

    def reset(self) -> None:
        hpu.synchronize()

    def require_memory(self, nbytes: int) -> None:
        memory = hpu.memory_stats()
        free = memory["Limit"] - memory["InUse"]
        if nbytes > free:
            raise GaudiSpecError(
                f"Too little memory on the Gaudi for the cache: {nbytes / 1e9:.1f} GB needed, {free / 1e9:.1f} GB "
                "free. Lower --batch_size or --max_context, or use FP8 or more cards."
            )

    def _call(self, shape: Shape, inputs: tuple[Any, ...]) -> Tensor:
        return self.step(*inputs)


class GraphLauncher(HpuLauncher):
    def __init__(self, step: Step, gaudi: GaudiOptions) -> None:
        super().__init__(step, gaudi)
        self.description = "HPU graphs"
        self._graphs = hpu.wrap_in_hpu_graph(_Holder(step))

    def reset(self) -> None:
        super().reset()
        self._graphs.clear_cache()

    def _call(self, shape: Shape, inputs: tuple[Any, ...]) -> Tensor:
        if self.gaudi.limit_hpu_graphs and shape.width > NARROW:
            return self.step(*inputs)
        return self._graphs(*inputs).clone()  # the next replay overwrites the graph's own output


class _Holder(nn.Module):
    """`wrap_in_hpu_graph` replaces a module's `forward`, and the step must keep its own."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step

    def forward(self, *inputs: Any) -> Tensor:
        return self.step(*inputs)


class CompiledLauncher(HpuLauncher):
    def __init__(self, step: Step, gaudi: GaudiOptions) -> None:
        super().__init__(step, gaudi)
        self.description = "torch.compile"
        compile_for_hpu(step, gaudi, dynamic=False)


def compile_for_hpu(module: nn.Module, gaudi: GaudiOptions, **keywords: Any) -> None:
    """Compile the module in place, whole or layer by layer, with the settings of optimum-habana's script."""
    raise_recompile_limit(gaudi.cache_size_limit)
    if gaudi.dynamo_specialize_float:
        torch._dynamo.config.specialize_float = True
    if gaudi.dynamo_allow_unspec_int_on_nn_module:
        torch._dynamo.config.allow_unspec_int_on_nn_module = True  # type: ignore[assignment]
    regions = [module]
    if gaudi.regional_compile:
        regions = list(next((part for part in module.modules() if isinstance(part, nn.ModuleList)), regions))
    settings: dict[str, Any] = {"force_static_compile": gaudi.force_static_compile, "keep_input_mutations": True}
    for region in regions:
        region.forward = torch.compile(region.forward, backend="hpu_backend", options=settings, **keywords)
