"""Attention over just the pages of the cache that a step's rows hold, however uneven their lengths.

The pages of all lanes form one list, which is padded to a bucket. Each page is scored against the queries of its own
lane, and a lane's softmax runs over all of its pages. N is the number of pages.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_spec.runners.torch.shapes import PAGE


class Pages:
    """The list for one step, made on the device from its positions. All layers share it."""

    def __init__(self, rows: Tensor, positions: Tensor, span: int, dtype: torch.dtype) -> None:
        """There are `span` slots for each lane on average. A lane of padding takes one page."""
        lanes = torch.arange(len(rows), device=rows.device)
        places = torch.arange(len(rows) * span // PAGE, device=rows.device)
        counts = positions.amax(1) // PAGE + 1
        ends = counts.cumsum(0)
        # The last lane takes the rest of the list. Those pages lie past its end, so the mask hides them.
        self.lanes = (places[:, None] >= ends[:-1]).int().sum(1)  # [N]
        numbers = places - (ends - counts).index_select(0, self.lanes)
        self.slots = numbers[:, None] * PAGE + torch.arange(PAGE, device=rows.device)  # [N, PAGE]
        self._rows = rows.index_select(0, self.lanes)
        self._numbers = torch.where(places < ends[-1:], numbers, 0)
        own = lanes[:, None] == self.lanes  # [batch, N]
        self._sums = {kind: own.to(kind) for kind in (dtype, torch.float32)}
        self._own = own[..., None, None]
        self._indices: dict[int, Tensor] = {}

    def indices(self, heads: int, slots: int) -> Tensor:
        """Of the list's pages, among all those of a buffer: [heads * N]."""
        if heads not in self._indices:
            first = self._rows * heads + torch.arange(heads, device=self._rows.device)[:, None]  # [heads, N]
            self._indices[heads] = (first * (slots // PAGE) + self._numbers).reshape(-1)
        return self._indices[heads]

    def gather(self, stored: Tensor) -> Tensor:
        """From [rows, heads, slots, size], the list in the shape that a model expects: [batch, heads, span, size]."""
        _, heads, slots, size = stored.shape
        pages = stored.view(-1, PAGE * size).index_select(0, self.indices(heads, slots))
        return pages.view(heads, len(self._own), -1, size).transpose(0, 1)

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """[batch, query heads, width, size], like `query`. mask: [N, 1, width, PAGE]. s_aux: each head's sink."""
        batch, heads, (width, size) = len(query), key.shape[1], query.shape[2:]
        # optimum-habana's products are modules, which FP8 replaces.
        score, weigh = (getattr(module, name, torch.matmul) for name in ("matmul_qk", "matmul_av"))
        keys, values = (part.transpose(0, 1).reshape(heads, -1, PAGE, part.shape[-1]) for part in (key, value))
        queries = query.reshape(batch, heads, -1, size).transpose(0, 1).index_select(1, self.lanes)
        scores = score(queries, keys.transpose(2, 3)) * (size**-0.5 if scaling is None else scaling)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        scores = (scores.unflatten(2, (-1, width)) + mask).flatten(2, 3).float()  # [heads, N, group * width, PAGE]

        # The best score and the total of each softmax: [heads, batch, group * width, 1].
        best = torch.where(self._own, scores.amax(3, keepdim=True)[:, None], -torch.inf).amax(2)
        if s_aux is not None:
            sinks = s_aux.float().view(heads, 1, -1, 1).expand(-1, -1, -1, width).reshape(heads, 1, -1, 1)
            best = torch.maximum(best, sinks)
        odds = (scores - best.index_select(1, self.lanes)).exp()
        totals = self._by_lane(odds.sum(3, keepdim=True))
        if s_aux is not None:
            totals = totals + (sinks - best).exp()
        mixed = self._by_lane(weigh(odds.to(query.dtype), values)) / totals
        return mixed.to(query.dtype).transpose(0, 1).reshape(batch, -1, width, values.shape[-1])

    def _by_lane(self, parts: Tensor) -> Tensor:
        """Sum [heads, N, ...] over each lane's pages, as a product, since a card adds at indices slowly."""
        parts = parts.nan_to_num(0, 0, 0)  # 0 * NaN would carry one row's overflow to the others
        return (self._sums[parts.dtype] @ parts.flatten(2)).unflatten(2, parts.shape[2:])


def attention_layers(model: nn.Module, entry: str) -> list[Any]:
    """The model's attention layers, if the code of each calls the function or the table named `entry`. Else none."""
    layers = [module for module in model.modules() if type(module).__name__.endswith("Attention")]
    return layers if all(hasattr(sys.modules.get(type(layer).__module__), entry) for layer in layers) else []


def paged_or(attend: Callable[..., Any], module: Any, *states: Tensor, **keywords: Any) -> Any:
    """In the place of optimum-habana's attention function. Other callers see no change."""
    pages = module.slot_cache.cursor.pages if hasattr(module, "slot_cache") else None
    return (pages.attend(module, *states, **keywords), None) if pages else attend(module, *states, **keywords)


def _for_transformers(module: Any, *states: Tensor, **keywords: Any) -> tuple[Tensor, None]:
    return module.slot_cache.cursor.pages.attend(module, *states, **keywords).transpose(1, 2), None


def register_pages() -> str:
    """Make paged attention one of transformers' implementations, and give its name."""
    from transformers import AttentionInterface  # takes seconds, which a native run does not spend

    name = "gaudi_spec_pages"
    AttentionInterface.register(name, _for_transformers)
    return name
