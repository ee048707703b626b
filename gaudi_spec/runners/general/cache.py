"""One text's cache, fed through the same hooks that the model's own `generate` uses."""

from __future__ import annotations

import copy
import inspect
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from gaudi_spec.runners.base import MAX_DRAFTS
from gaudi_spec.runners.torch.twin import twin

NARROW = MAX_DRAFTS + 1  # the most tokens that are read at once with a record of each one's state
# Where a model's output may have its cache. The first two go back in under the same keyword.
_OWN_KEYWORDS = ("cache_params", "state")
_OUTPUTS = (*_OWN_KEYWORDS, "cache", "past_key_values", "mems", "past_buckets_states")
_PREPARE = transformers.GenerationMixin.prepare_inputs_for_generation


class TextCache:
    """It has read `length` tokens, and can be cut back to any length from `floor` on."""

    def __init__(self, model: Any) -> None:
        self.length = self._floor = 0
        self.recorded = 0  # tokens, since the last cut
        self.recording = False
        self._model = twin(model)  # some models keep their state in their modules
        self._keyword = "cache" if _takes(_PREPARE, "cache") else "past_key_values"
        self._cache: Any = None
        if model._supports_default_dynamic_cache():
            config = model.config.get_text_config(decoder=True)
            self._cache = DynamicCache(config=config) if _takes(DynamicCache.__init__, "config") else DynamicCache()

    @property
    def is_standard(self) -> bool:
        return type(self._cache) is DynamicCache

    @property
    def keeps_every_token(self) -> bool:
        return self.is_standard and all(type(layer) is DynamicLayer for layer in self._cache.layers)

    @property
    def croppable(self) -> bool:
        return self.keeps_every_token or (self.is_standard and hasattr(self._cache, "activate_past_recording"))

    @property
    def floor(self) -> int:
        return 0 if self.keeps_every_token else self._floor

    @property
    def recurrent_states(self) -> list[Tensor]:
        layers = self._cache.layers if self.is_standard else ()
        return [one for layer in layers for one in getattr(layer, "recurrent_states", {}).values() if one is not None]

    @property
    def nbytes(self) -> int:
        copies: dict[int, Any] = {}
        copy.deepcopy(self._cache, copies)
        return sum(tensor.nbytes for tensor in copies.values() if isinstance(tensor, Tensor))

    def read(self, text: list[int], wanted: int) -> Tensor:
        """Read the rest of the text. Returns the logits of its last tokens, float32 [wanted, vocabulary]."""
        model, new = self._model, len(text) - self.length
        ids, positions = torch.tensor([text]).to(model.device), torch.arange(len(text)).to(model.device)
        given = {"attention_mask": torch.ones_like(ids), "use_cache": True, self._keyword: self._cache}
        if _takes(type(model).forward, "position_ids"):
            given["position_ids"] = positions[None]
        # transformers has changed how it tells a model which tokens are new.
        new_tokens = {"next_sequence_length": new, "is_first_iteration": not self.length}
        new_tokens["cache_position"] = positions[self.length :]  # type: ignore[assignment]
        given |= {name: value for name, value in new_tokens.items() if _takes(_PREPARE, name)}
        if self._cache is None:
            del given[self._keyword]
        inputs = model.prepare_inputs_for_generation(ids, **given)
        if _takes(type(model).forward, "logits_to_keep"):
            inputs["logits_to_keep"] = max(wanted, 1)
        output = model(**inputs, return_dict=True)
        if name := next((name for name in output if name in _OUTPUTS), None):
            self._keyword, self._cache = name if name in _OWN_KEYWORDS else self._keyword, output[name]
        self.length = len(text)
        self._floor, self.recorded = (self._floor, self.recorded + new) if self.recording else (self.length, 0)
        logits = output.logits[0]
        return logits[len(logits) - wanted :].float().cpu()

    def record(self) -> None:
        """Keep what it takes to come back to any length from here on. It has to have read something already.

        Recurrent layers then go token by token, as in plain decoding. Their scan of several tokens is padded to
        hundreds, and Mamba-1's starts from an empty state whatever the cache holds.
        """
        if not (self.recording or self.keeps_every_token):
            self._cache.activate_past_recording(recurrent_states_to_keep=NARROW)
            self.recording = True

    def keep(self, length: int) -> None:
        """It is never cut shorter than this."""
        self._floor = max(self._floor, min(length, self.length))

    def cut(self, length: int) -> None:
        """Go back to this length, and drop the record, since steps are quicker without one."""
        if length < self.length or self.recording:  # before transformers 5, cropping by 0 empties a cache
            self._cache.crop(length - self.length)
        for layer in self._cache.layers if self.recording else ():
            if hasattr(layer, "record_past"):
                layer.record_past = False
        self.length, self._floor, self.recording, self.recorded = length, length, False, 0

    def checkpoint(self) -> TextCache:
        """A copy without the keys and values that every longer text has too. `resume` makes it whole."""
        return self._copy({id(one): None for layer in self._full_layers() for one in (layer.keys, layer.values)})

    def resume(self, longer: TextCache) -> TextCache:
        """From a checkpoint, which stays as it is. Keys and values are shared: a step replaces them by new tensors."""
        resumed = self._copy({})
        for layer, source in zip(resumed._full_layers(), longer._full_layers(), strict=True):
            layer.keys, layer.values = source.keys[..., : self.length, :], source.values[..., : self.length, :]
        return resumed

    def _copy(self, replaced: dict[int, Any]) -> TextCache:
        other = copy.copy(self)
        other._cache = copy.deepcopy(self._cache, replaced)
        return other

    def _full_layers(self) -> list[Any]:
        layers = self._cache.layers if self.is_standard else ()
        full = (layer for layer in layers if getattr(type(layer), "update", None) is DynamicLayer.update)
        return [layer for layer in full if getattr(layer, "is_initialized", True)]


@cache
def _takes(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters
