"""The one module that a device captures or compiles."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models.config import caps_attention, max_context
from gaudi_spec.runners.torch.cache import SlotCache
from gaudi_spec.runners.torch.families import adapt_attention, adapt_recurrent_layers
from gaudi_spec.runners.torch.masks import Masks
from gaudi_spec.runners.torch.rope import settle_ropes
from gaudi_spec.runners.torch.shapes import slots_for
from gaudi_spec.runners.torch.twin import twin


class Step(nn.Module):
    """Tokens and their slots in, logits out. Nothing in it depends on a tensor's values.

    It runs a twin of the model, so the model itself stays as its owner knows it.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = twin(model).eval()
        text = self.model.config.get_text_config()
        self.dtype: torch.dtype = model.get_input_embeddings().weight.dtype
        self.max_context = max_context(text)
        self.masks = Masks(text, self.dtype)
        self.windows = self.masks.windows
        self.ropes = settle_ropes(self.model)
        adapt_attention(self.model)
        self.cache = SlotCache(adapt_recurrent_layers(self.model))
        self.capacity = 1
        self.picks: Tensor | None = None
        # transformers 5 is renaming this argument.
        self._cache_name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

        head = self.model.get_output_embeddings()
        if head is None:
            raise UnsupportedError("it does not name its output layer")
        head.register_forward_pre_hook(self._pick)
        if caps_attention(text):
            text._attn_implementation = "eager"
        if text.model_type == "gpt2":
            self._lift_gpt2_mask()

    def allocate(self, rows: int, capacity: int) -> None:
        self.cache.allocate(rows, slots_for(capacity))
        self.capacity = min(capacity, self.max_context)

    def forward(
        self, tokens: Tensor, slots: Tensor, rows: Tensor, picks: Tensor, is_long: Tensor | None, span: int
    ) -> Tensor:
        """Logits, float32 [picks, vocabulary].

        tokens: [batch * width]. slots: [batch, width], past the capacity for padding. rows: [batch], the cache's
        rows in rising order. picks: indices into `tokens`. is_long: [batch], for LongRoPE.
        """
        self.cache.cursor.move(rows, slots, span)
        if self.cache.recurrence:
            self.cache.recurrence.move(rows, slots, self.capacity)
        self.picks = picks
        if is_long is not None:
            for rope in self.ropes:
                rope.is_long = is_long
        positions = torch.where(slots < self.capacity, slots, torch.zeros_like(slots))  # padding reads slot 0
        logits = self._call_model(tokens.reshape(slots.shape), positions, self.attention_mask(positions, span))
        return logits.reshape(picks.shape[0], -1).float()

    def attention_mask(self, positions: Tensor, span: int) -> Any:
        return self.masks.build(positions, span)

    def _call_model(self, tokens: Tensor, positions: Tensor, mask: Any) -> Tensor:
        cache = {self._cache_name: self.cache}
        return self.model(input_ids=tokens, position_ids=positions, attention_mask=mask, use_cache=True, **cache).logits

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
