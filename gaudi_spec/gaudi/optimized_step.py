"""A step through optimum-habana's model classes. Two patches let them verify a window on a static cache."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.gaudi.detect import lazy_mode
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.models.config import FULL, SLIDING
from gaudi_spec.runners.torch.cache import SlotBuffer
from gaudi_spec.runners.torch.pages import paged_or
from gaudi_spec.runners.torch.step import Step

_MASK_BUILDER = "_gaudi_prepare_4d_causal_attention_mask"
_ATTENTION = "gaudi_eager_attention_forward"


class _Past:
    """Stands where these classes expect a tensor of past keys or values. They only ask for its shape and type."""

    def __init__(self, buffer: SlotBuffer, length: int) -> None:
        self.buffer = buffer
        self.shape = (0, 0, length, 0)  # they slice their RoPE tables to this length
        self.dtype = buffer.lines.dtype


class OptimizedStep(Step):
    def __init__(self, model: Any, gaudi: GaudiOptions) -> None:
        super().__init__(model)
        text = self.model.config.get_text_config()
        self.layer_count = text.num_hidden_layers
        # gemma's flash attention leaves out its scale and its cap on scores.
        self.flash = gaudi.use_flash_attention and not text.model_type.startswith("gemma")
        self.keywords = {
            "use_flash_attention": self.flash,
            "flash_attention_recompute": self.flash and gaudi.flash_attention_recompute,
            "attn_softmax_bf16": gaudi.attn_softmax_bf16 and self.dtype == torch.bfloat16,
            "lazy_mode": lazy_mode(),
        }
        caches = [module for name, module in self.model.named_modules() if name.endswith((".k_cache", ".v_cache"))]
        if not caches:
            raise UnsupportedError("its optimum-habana class has no KVCache")
        for kv_cache in caches:
            # Neural Compressor's wrapper quantizes, then calls the `update` that it found.
            setattr(kv_cache, "org_update" if hasattr(kv_cache, "org_update") else "update", _write_at_slots)
        for name in {type(module).__module__ for module in self.model.modules()}:
            _wrap_once(sys.modules[name], _MASK_BUILDER, _given_or_built)
        for layer in self._page_attention(_ATTENTION):
            _wrap_once(sys.modules[type(layer).__module__], _ATTENTION, paged_or)

    def attention_mask(self, positions: Tensor, slots: Tensor) -> dict[str, Tensor]:
        """Always a dict, by which the patched mask builder knows ours from its other callers'."""
        mask = super().attention_mask(positions, slots)
        return mask if isinstance(mask, dict) else dict.fromkeys(self.windows, mask)

    def _call_model(self, tokens: Tensor, positions: Tensor, mask: Any) -> Tensor:
        layers = [self.cache.layer(index) for index in range(self.layer_count)]
        length = max(self.capacity, tokens.shape[1])  # optimum-habana never gives FusedRoPE a table below its query
        past = tuple((_Past(keys, length), _Past(values, length)) for keys, values in layers)
        return self.model(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=mask,
            past_key_values=past,
            use_cache=True,
            token_idx=positions,  # its presence says that the cache is static; the cursor has the slots
            **self.keywords | ({"use_flash_attention": False} if self.cache.cursor.pages else {}),
        ).logits


def _write_at_slots(past: _Past, states: Tensor, *_: Any) -> Tensor:
    """`KVCache.update` in 1.21 takes any window wider than one token for a prompt, and writes it at slot 0."""
    return past.buffer.write(states)


def _wrap_once(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    function = getattr(module, name, None)
    if function and not isinstance(function, partial):
        setattr(module, name, partial(wrapper, function))


def _given_or_built(build: Any, mask: Any, *arguments: Any, **keywords: Any) -> Any:
    """The mask builder in 1.21 takes the cache's capacity for the text's length. Other callers see no change."""
    if not isinstance(mask, dict):
        return build(mask, *arguments, **keywords)
    return mask.get(FULL, mask.get(SLIDING))  # classes with both kinds of layer take the dict itself
