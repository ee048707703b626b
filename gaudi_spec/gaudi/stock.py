"""The library's own `generate` on a card: optimum-habana's, set up as its script does, or else transformers'."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import require
from gaudi_spec.gaudi import software
from gaudi_spec.gaudi.classes import adapt_transformers, convert_class, optimized_class_serves
from gaudi_spec.gaudi.detect import lazy_mode
from gaudi_spec.gaudi.flags import beyond_stock
from gaudi_spec.gaudi.placing import open_device, place
from gaudi_spec.gaudi.quant_config import measuring
from gaudi_spec.gaudi.quantization import finish_measuring
from gaudi_spec.gaudi_options import STOCK_ONLY
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.shapes import round_up
from gaudi_spec.stock.batch import StockLibrary

log = logging.getLogger(__name__)

_PROMPT_BUCKET = 32  # each prompt width costs graphs of its own


def load_library(checkpoint: Checkpoint, options: LoadOptions) -> HpuLibrary:
    open_device(options)
    model = place(checkpoint, options, optimized=True)
    library = _library(model, options)
    library.is_baseline, library.profiled = False, True
    if measuring(options.gaudi):
        library.finish = partial(finish_measuring, model)
    return library


def baseline_library(model: Any, options: LoadOptions) -> HpuLibrary:
    """The rival in a race, over the same weights, with the flags of optimum-habana's published speeds."""
    gaudi = options.gaudi
    if optimized_class_serves(model.config):
        # It refuses a kept cache with buckets outside it, and allocates it anew under graphs that skip the prompt.
        keeps_cache = (gaudi.bucket_size <= 0 or gaudi.bucket_internal) and not gaudi.limit_hpu_graphs
        gaudi = replace(gaudi, reuse_cache=gaudi.reuse_cache or keeps_cache, trim_logits=True, attn_softmax_bf16=True)
    return _library(model, replace(options, gaudi=gaudi))


def _library(model: Any, options: LoadOptions) -> HpuLibrary:
    if software.uses_optimum():
        return GaudiLibrary(model, options)
    if options.torch_compile:
        log.warning("--torch_compile is not used: transformers' generate changes its shapes at every step.")
    return HpuLibrary(model, options)


class HpuLibrary(StockLibrary):
    """transformers' `generate`. Its shapes change at every step, so it is neither captured nor compiled."""

    profiled = False  # as a baseline, it leaves the profile to the other side
    is_baseline = True
    _has_sampled = False

    def generate(self, ids: Tensor, mask: Tensor, settings: Settings, seed: int, **keywords: Any) -> Tensor:
        self._seed(settings, seed)
        return super().generate(ids.to("hpu"), mask.to("hpu"), settings, seed, **keywords).cpu()

    def _seed(self, settings: Settings, seed: int) -> None:
        from habana_frameworks.torch import hpu

        if not (settings.greedy or self.is_baseline or self._has_sampled):
            self._has_sampled = True
            log.warning(
                "The stock runner samples with torch.multinomial, whose distribution is distorted on a Gaudi. "
                "The torch runner's is exact."
            )
        hpu.random.manual_seed_all(seed)


class GaudiLibrary(HpuLibrary):
    """optimum-habana's `generate`."""

    def __init__(self, model: Any, options: LoadOptions) -> None:
        adapt_transformers()
        from habana_frameworks.torch import hpu
        from optimum.habana.checkpoint_utils import model_is_optimized
        from optimum.habana.transformers.generation import GaudiGenerationConfig

        from gaudi_spec.gaudi.compiling import compile_for_hpu

        if type(model).__module__.endswith("_unpatched"):
            model = convert_class(model, transformers.AutoModelForCausalLM, options.attn_implementation or "eager")
        super().__init__(model, options)
        for name, module in model.named_modules():
            if hasattr(module, "org_allocate"):  # Neural Compressor's KVCache calls the original, and fails as a copy
                self.model.set_submodule(name, module)
        gaudi, static = options.gaudi, model_is_optimized(model.config)
        graphs = software.captures_graphs(options)
        fast_softmax = gaudi.use_flash_attention and gaudi.flash_attention_fast_softmax is not False
        self.model.generation_config = GaudiGenerationConfig()
        self.keywords = {name: getattr(gaudi, name) for name in STOCK_ONLY} | {
            "lazy_mode": lazy_mode(),
            "hpu_graphs": graphs,
            "limit_hpu_graphs": graphs and gaudi.limit_hpu_graphs,
            "static_shapes": static,
            "bucket_size": gaudi.bucket_size if static else -1,
            "attn_softmax_bf16": gaudi.attn_softmax_bf16 and options.bf16,
            "use_flash_attention": gaudi.use_flash_attention,
            "flash_attention_recompute": gaudi.use_flash_attention and gaudi.flash_attention_recompute,
            "flash_attention_causal_mask": gaudi.use_flash_attention and gaudi.flash_attention_causal_mask,
            "flash_attention_fast_softmax": fast_softmax,
            # Splitting hides the reductions between cards, and there is one card.
            "attn_batch_split": 1,
            "decode_attn_batch_split": 1,
        }
        if graphs:
            hpu.wrap_in_hpu_graph(self.model)
        elif software.compiles(options) and not measuring(gaudi):
            compile_for_hpu(self.model.base_model, gaudi)

    def prompt_width(self, longest: int, limit: int) -> int:
        return max(min(round_up(longest, _PROMPT_BUCKET), limit), longest)

    def generate(self, ids: Tensor, mask: Tensor, settings: Settings, seed: int, **keywords: Any) -> Tensor:
        wrong = beyond_stock(settings) if keywords["static_shapes"] else None
        require(not wrong, f"optimum-habana's generate gets {wrong} wrong in static shapes. Use --runner torch.")
        # In 1.21 one row's end-of-text token blanks the rows that have none, so our own criterion ends the batch.
        keywords["ignore_eos"] = settings.ignore_eos or not self.searches
        if keywords["flash_attention_causal_mask"]:  # which knows the padding only by these
            keywords["valid_sequence_lengths"] = mask.sum(1, dtype=torch.int32).to("hpu")
        if not keywords["reduce_recompile"]:  # which pads on the host
            ids, mask = ids.to("hpu"), mask.to("hpu")
        self._seed(settings, seed)
        return self.model.generate(ids, attention_mask=mask, **keywords).cpu()
