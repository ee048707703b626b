"""optimum-habana's model classes and transformers' own, side by side in one process."""

from __future__ import annotations

import copy
import importlib.util
import sys
from contextlib import redirect_stdout
from functools import cache, wraps
from typing import Any
from unittest import mock

import torch
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from gaudi_spec.errors import GaudiSpecError, UnsupportedError, first_line
from gaudi_spec.gaudi.software import uses_optimum
from gaudi_spec.models.config import SLIDING, attention_windows, rope_type
from gaudi_spec.runners.torch.weights import DTYPE_KEYWORD, build_empty

# optimum-habana 1.21's other classes have no `KVCache` (gpt2, opt, gpt_neox), or go wrong with one.
_OPTIMIZED_FAMILIES = ("falcon", "gemma2", "gemma3", "gemma3_text", "llama", "mistral", "qwen2", "qwen3")
# Its rotary embeddings apply a linear factor twice, and take dynamic or long factors from the cache's size.
_OPTIMIZED_ROPES = ("default", "llama3", "yarn")
_REPLACED_NAMES = ("Config", "ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


@cache
def adapt_transformers() -> None:
    """Put optimum-habana's classes and `generate` in the place of transformers', for the whole process."""
    try:
        with redirect_stdout(sys.stderr):  # its modules print as they are imported, and stdout is for the answer
            from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi
    except IndexError:  # it looks for the bridge in the output of `pip list`
        raise GaudiSpecError(
            "optimum-habana cannot find habana-torch-plugin with the `pip` on PATH. Activate this Python's environment."
        ) from None
    except (ImportError, RuntimeError) as error:
        raise GaudiSpecError(
            f"Cannot import optimum-habana: {first_line(error)} Run scripts/setup_gaudi.sh."
        ) from error
    adapt_transformers_to_gaudi()
    _forget_replaced_classes()
    _keep_llamas_head_dim()


def _keep_llamas_head_dim() -> None:
    """optimum-habana 1.21's LlamaConfig drops `head_dim`, so a model with wider or narrower heads cannot load."""
    from optimum.habana.transformers.models import LlamaConfig

    initialize = LlamaConfig.__init__

    @wraps(initialize)
    def initialize_whole(config: Any, *arguments: Any, head_dim: int | None = None, **keywords: Any) -> None:
        initialize(config, *arguments, **keywords)
        config.head_dim = head_dim or config.head_dim

    LlamaConfig.__init__ = initialize_whole


def _forget_replaced_classes() -> None:
    """optimum-habana replaces a class where it is defined, but its lazy package keeps any that was looked up before.

    The auto classes would then build transformers' model around optimum-habana's layers.
    """
    for name, package in list(sys.modules.items()):
        if name.startswith("transformers.models."):
            for key in vars(package).get("_class_to_module", ()):
                if key.endswith(_REPLACED_NAMES):
                    vars(package).pop(key, None)


def is_optimized(model: Any) -> bool:
    return any(
        kind.__module__.startswith("optimum.habana") and hasattr(kind, "forward") for kind in type(model).__mro__
    )


def optimized_class_serves(config: Any) -> bool:
    """Whether optimum-habana's class for this model is right on a window of drafts, once patched."""
    if not uses_optimum():
        return False
    text = config.get_text_config()
    if text.model_type.startswith("qwen") and SLIDING in attention_windows(text):
        return False  # it ignores the window
    if getattr(text, "new_decoder_architecture", False) and text.num_kv_heads not in (8, text.num_attention_heads):
        return False  # falcon repeats any other number of KV heads twice over
    return config.model_type in _OPTIMIZED_FAMILIES and rope_type(text) in _OPTIMIZED_ROPES


def share_rotary_tables(model: Any) -> None:
    """optimum-habana gives each layer the same cosines and sines for the whole context: 5.4 GB for Llama-3.1-70B."""
    if not optimized_class_serves(model.config):
        return
    first: dict[tuple[type, str], Any] = {}  # gemma3's layers each hold two kinds, under two names
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if "_cos_cached" in child._buffers:
                setattr(parent, name, first.setdefault((type(parent), name), child))


@cache
def unpatched_class(model_type: str) -> Any:
    """transformers' own class, from a fresh run of its module: the patches cannot be undone in the first one."""
    folder = model_type_to_module_name(model_type)
    name = f"transformers.models.{folder}.modeling_{folder}"
    found = importlib.util.find_spec(name) if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else None
    if found is None:
        raise UnsupportedError(f"transformers has no class of its own for {model_type}")
    spec: Any = importlib.util.spec_from_file_location(f"{name}_unpatched", found.origin)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # optimum-habana's configs have no docstrings, which `auto_docstring` cannot bear.
    with mock.patch("transformers.utils.auto_docstring", lambda target=None, **_: target or (lambda later: later)):
        spec.loader.exec_module(module)
    return getattr(module, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])


def is_unpatched(model: Any) -> bool:
    """Whether optimum-habana's patches miss the model: its class is from `unpatched_class`, or from remote code."""
    if "optimum.habana.transformers.modeling_utils" not in sys.modules:
        return True
    modules = [kind.__module__ for kind in type(model).__mro__]
    return any(name.endswith("_unpatched") or name.startswith("transformers_modules") for name in modules)


def convert_class(model: Any, model_class: Any, attention: str) -> Any:
    """The same weights in another class of the same family, with no copy. Quantized layers move over whole."""
    from accelerate import init_empty_weights

    dtype = model.get_input_embeddings().weight.dtype
    with init_empty_weights(include_buffers=False):
        rebuilt = build_empty(
            model_class, copy.deepcopy(model.config), attn_implementation=attention, **{DTYPE_KEYWORD: dtype}
        )
    for name, module in list(rebuilt.named_modules()):
        if module._parameters:
            original = model.get_submodule(name)
            is_projection = isinstance(module, torch.nn.Linear | Conv1D)
            if is_projection and type(original).__name__ != type(module).__name__:
                parent, _, leaf = name.rpartition(".")
                setattr(rebuilt.get_submodule(parent), leaf, original)
            else:
                module._parameters.update({key: getattr(original, key) for key in module._parameters})
    share_rotary_tables(rebuilt)
    for module in rebuilt.modules():
        for key, buffer in module._buffers.items():
            if buffer is not None and buffer.device.type != model.device.type:
                module._buffers[key] = buffer.to(model.device)
    return rebuilt
