"""The one module that a device captures or compiles."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models.config import caps_attention, max_context
from gaudi_spec.runners.torch.cache import SlotBuffer, SlotCache
from gaudi_spec.runners.torch.families import adapt_attention, adapt_recurrent_layers
from gaudi_spec.runners.torch.masks import Masks, Trees
from gaudi_spec.runners.torch.pages import Pages, attention_layers, register_pages
from gaudi_spec.runners.torch.rope import SwitchedRope, settle_ropes
from gaudi_spec.runners.torch.shapes import PAGE, slots_for
from gaudi_spec.runners.torch.taps import Taps
from gaudi_spec.runners.torch.twin import twin


class SlotStep(nn.Module):
    """A module over a cache of slots, whose `forward` takes what `Step.forward` does."""

    stores = True  # keys and values of its own
    reads_pages = False  # its `forward` takes `paged`
    reads_trees = False  # and `trees`

    def __init__(self, cache: SlotCache, max_context: int) -> None:
        super().__init__()
        self.cache, self.max_context = cache, max_context
        self.ropes: list[SwitchedRope] = []
        self.capacity = 1

    def allocate(self, rows: int, capacity: int) -> None:
        self.cache.allocate(rows, slots_for(capacity))
        self.capacity = min(capacity, self.max_context)


class Step(SlotStep):
    """Tokens and their slots in, logits out. Nothing in it depends on a tensor's values.

    It runs a twin of the model, so the model itself stays as its owner knows it.
    """

    def __init__(self, model: Any) -> None:
        own = twin(model).eval()
        text = own.config.get_text_config()
        super().__init__(SlotCache(adapt_recurrent_layers(own)), max_context(text))
        self.model = own
        self.reads_trees = not self.cache.recurrence  # such layers read their windows as chains
        self.dtype: torch.dtype = model.get_input_embeddings().weight.dtype
        self.masks = Masks(text, self.dtype)
        self.windows = self.masks.windows
        self.ropes = settle_ropes(self.model)
        adapt_attention(self.model)
        self.taps: list[Taps] = []
        self.picks: Tensor | None = None
        self._cache_name = cache_keyword(self.model)

        head = self.model.get_output_embeddings()
        if head is None:
            raise UnsupportedError("it does not name its output layer")
        head.register_forward_pre_hook(self._pick)
        if caps_attention(text):
            text._attn_implementation = "eager"
        if text.model_type == "gpt2":
            self._lift_gpt2_mask()
        self._text, self._paged = text, register_pages()
        self._page_attention("ALL_ATTENTION_FUNCTIONS")

    def allocate(self, rows: int, capacity: int) -> None:
        for taps in self.taps:
            taps.on_allocate()
        super().allocate(rows, capacity)

    def tap(self, taps: Sequence[int], join: Callable[[list[Tensor]], Tensor], like: Tensor) -> Taps:
        """Keep a feature for each slot from now on, of the size and precision of `like`."""
        added = Taps(self.model, taps, join, SlotBuffer(self.cache.cursor))
        added.buffer.learn(1, like)
        self.taps.append(added)
        self.cache.features.append(added.buffer)
        return added

    def untap(self, taps: Taps) -> None:
        if taps in self.taps:
            taps.unhook()
            self.taps.remove(taps)
            self.cache.features.remove(taps.buffer)

    def forward(
        self,
        tokens: Tensor,
        slots: Tensor,
        rows: Tensor,
        picks: Tensor,
        is_long: Tensor | None,
        span: int,
        paged: bool = False,
        trees: Trees | None = None,
    ) -> Tensor:
        """Logits, float32 [picks, vocabulary].

        tokens: [batch * width]. slots: [batch, width], past the capacity for padding. rows: [batch], the cache's
        rows in rising order. picks: indices into `tokens`. is_long: [batch], for LongRoPE.
        """
        positions = torch.where(slots < self.capacity, slots, 0)  # padding reads slot 0
        pages = Pages(rows, positions, span, self.dtype) if paged else None
        self.cache.cursor.move(rows, slots, span, pages)
        if self.cache.recurrence:
            self.cache.recurrence.move(rows, slots, self.capacity)
        self.picks = picks
        if is_long is not None:
            for rope in self.ropes:
                rope.is_long = is_long
        keys, lanes = (pages.slots, pages.lanes) if pages else (torch.arange(span, device=slots.device), None)
        if trees:
            positions, keys = trees.places(positions, keys, lanes)
        if pages:
            mask = self.attention_mask(positions.index_select(0, pages.lanes), keys.view(len(keys), 1, -1, PAGE))
        else:
            mask = self.attention_mask(positions, keys[:, None] if trees else keys)
        logits = self._call_model(tokens.reshape(slots.shape), positions, mask)
        for taps in self.taps:
            taps.store()
        return logits.reshape(picks.shape[0], -1).float()

    def attention_mask(self, positions: Tensor, slots: Tensor) -> Any:
        return self.masks.build(positions, slots)

    def _call_model(self, tokens: Tensor, positions: Tensor, mask: Any) -> Tensor:
        inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, self._cache_name: self.cache}
        if not self.cache.cursor.pages:
            return self.model(**inputs, use_cache=True).logits
        usual, self._text._attn_implementation_internal = self._text._attn_implementation, self._paged
        try:
            return self.model(**inputs, use_cache=True).logits
        finally:
            self._text._attn_implementation_internal = usual

    def _page_attention(self, entry: str) -> list[nn.Module]:
        """Show the cache to the attention layers, if they go through `entry`, where paged attention can step in."""
        layers = attention_layers(self.model, entry)
        for layer in layers:
            layer.slot_cache = self.cache
        self.reads_pages = bool(layers)
        return layers

    def _pick(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Spare the output layer the positions whose logits nobody wants."""
        hidden = inputs[0]
        return (hidden.reshape(-1, hidden.shape[-1]).index_select(0, self.picks).unsqueeze(0), *inputs[1:])  # type: ignore[arg-type]

    def _lift_gpt2_mask(self) -> None:
        """gpt2's eager attention in 4.55 adds a causal mask of its own, too small for the spare slots."""
        size = slots_for(self.max_context)
        everything = torch.ones((1, 1, size, size), dtype=torch.bool, device=self.model.device)
        for module in self.model.modules():
            if "bias" in module._buffers:
                module.bias = everything


def cache_keyword(module: nn.Module) -> str:
    """transformers 5 is renaming this argument."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"
