"""`torch.compile` on an HPU. Tracing takes about 0.6 s for each layer of each shape, and no run keeps it for the next.

So a step is compiled by layer, in such a way that all layers of one kind share a graph.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_spec.gaudi.launch import HpuLauncher
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.runners.queue import Result
from gaudi_spec.runners.torch.cache import SlotCache
from gaudi_spec.runners.torch.launch import raise_recompile_limit, traced_graphs
from gaudi_spec.runners.torch.shapes import BEAM_WIDTH, Shape
from gaudi_spec.runners.torch.step import Step
from gaudi_spec.runners.torch.taped_step import TapedStep


def is_drafting(shape: Shape) -> bool:
    """Whether an assistant's rounds usually take it. A chain's last draft is read with the target's own token."""
    return shape.width <= (BEAM_WIDTH if shape.tree else 2)


class CompiledLauncher(HpuLauncher):
    def __init__(self, step: TapedStep, gaudi: GaudiOptions, assistant: bool = False) -> None:
        """An assistant drafts in one graph. A trained drafter has few layers, and is always compiled whole."""
        super().__init__(step, gaudi, assistant)
        self.description = "torch.compile"
        _configure(gaudi)
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._drafts_whole = assistant and not gaudi.regional_compile
        self._by_layer = isinstance(step.step, Step) and _compile_layers(step.step, gaudi)

    def launch(self, shape: Shape, *tensors: Tensor) -> Tensor:
        if self._by_layer and not (self._drafts_whole and is_drafting(shape)):
            return super().run(self.step, shape, *tensors)
        return self.run(self.step.forward, shape, *tensors)

    @torch.no_grad()
    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if function not in self._compiled:
            self._compiled[function] = _compile(function, self.gaudi, dynamic=False)
        return self._compiled[function](*arguments)

    def compilations(self) -> int:
        return super().compilations() + traced_graphs()


def compile_for_hpu(module: nn.Module, gaudi: GaudiOptions) -> None:
    """For optimum-habana's `generate`: in place, whole or layer by layer, as its script does."""
    _configure(gaudi)
    for region in (gaudi.regional_compile and _layers(module)) or [module]:
        region.forward = _compile(region.forward, gaudi)


class _LayerCache(SlotCache):
    """One layer's view of the cache. It never reads the layer's number, which would make a graph for each."""

    def __init__(self, cache: SlotCache, index: int) -> None:
        super().__init__(None)
        self.own = cache.layer(index)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        return self.own[0].write(key_states), self.own[1].write(value_states)


def _compile_layers(step: Step, gaudi: GaudiOptions) -> bool:
    layers, cache = _layers(step.model), step.cache
    one_each = not cache.recurrence and list(cache.buffers) == list(range(len(layers)))
    for index, layer in enumerate(layers):
        compiled = _compile(layer.forward, gaudi, dynamic=False)
        view = _LayerCache(cache, index) if one_each else cache
        layer.forward = partial(_call_layer, layer.forward, compiled, cache, view)
    return bool(layers)


def _call_layer(
    plain: Callable[..., Any],
    compiled: Callable[..., Any],
    cache: SlotCache,
    view: SlotCache,
    /,
    *args: Any,
    **named: Any,
) -> Any:
    if torch.compiler.is_compiling():  # as part of a whole step
        return plain(*args, **named)
    view.cursor = cursor = cache.cursor
    if isinstance(view, _LayerCache):  # the first layer would work these out, and so differ from the others
        cursor.indices(view.own[0].heads)
        if cursor.pages:
            cursor.pages.indices(view.own[0].heads, cursor.slot_count)
    return compiled(
        *(view if value is cache else value for value in args),
        **{name: view if value is cache else value for name, value in named.items()},
    )


def _layers(model: nn.Module) -> list[nn.Module]:
    return list(next((part for part in model.modules() if isinstance(part, nn.ModuleList)), ()))


def _configure(gaudi: GaudiOptions) -> None:
    raise_recompile_limit(gaudi.cache_size_limit)
    if gaudi.dynamo_specialize_float:
        torch._dynamo.config.specialize_float = True
    if gaudi.dynamo_allow_unspec_int_on_nn_module:
        torch._dynamo.config.allow_unspec_int_on_nn_module = True  # type: ignore[assignment]


def _compile(function: Callable[..., Any], gaudi: GaudiOptions, **keywords: Any) -> Callable[..., Any]:
    settings: dict[str, Any] = {"force_static_compile": gaudi.force_static_compile, "keep_input_mutations": True}
    return torch.compile(function, backend="hpu_backend", options=settings, **keywords)
