"""The language model inside a multimodal wrapper, as a model of its own. Runners then never meet the wrapper."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection
from typing import Any

import torch
import transformers

from gaudi_spec.models.config import quantization_method
from gaudi_spec.models.quantized.schemes import METHODS

# transformers has no causal class for these. On text, the three axes of their RoPE hold the same position, which
# makes it the ordinary one, and nothing else tells them from the family named here.
_SAME_AS = {
    "qwen2_vl_text": ("qwen2", {}),
    "qwen2_5_vl_text": ("qwen2", {}),
    "qwen3_vl_text": ("qwen3", {}),
    "qwen3_vl_moe_text": ("qwen3_moe", {"norm_topk_prob": True}),
}
_BOTH_WAYS = ("paligemma",)  # it reads its prompt without a causal mask
_OWN_LOGITS = ("cohere2_vision",)  # it leaves out the scale that its language model puts on the logits
_LANGUAGE_MODEL = re.compile(r"(model\.)*(language_model|text_model)\.(model\.)*")
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")


def auto_class(config: Any) -> Any:
    """The auto class that gives a model with `generate` for this config, or None."""
    if hasattr(config, "auto_map"):
        return transformers.AutoModelForCausalLM
    classes = (getattr(transformers, name, None) for name in _AUTO_CLASSES if config.model_type not in _BOTH_WAYS)
    return next((kind for kind in classes if kind and type(config) in kind._model_mapping), None)


def whole_class(wrapper: Any) -> Any:
    """The auto class that gives the wrapper itself. For some, the causal one gives only the language model."""
    kind = transformers.AutoModelForImageTextToText
    return kind if type(wrapper) in kind._model_mapping else auto_class(wrapper)


def text_config(config: Any) -> Any:
    """The config of a causal model that is the wrapper's language model. None if there is none, or no wrapper."""
    text = config.get_text_config()
    # A quantizer's list of layers to skip, and remote code, go by the wrapper's names. Our readers need no such list.
    if text is config or hasattr(config, "auto_map") or quantization_method(config) not in (None, *METHODS):
        return None
    if config.model_type in (*_BOTH_WAYS, *_OWN_LOGITS):
        return None
    if text.model_type in _SAME_AS:
        text = _as_family(text, *_SAME_AS[text.model_type])
    elif type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        text = copy.deepcopy(text)
    else:
        return None
    # Releases differ in which of the two says so. Either way, an output layer that is stored is used.
    text.tie_word_embeddings = any(getattr(one, "tie_word_embeddings", False) for one in (config, text))
    if quantization_method(config):
        text.quantization_config = config.quantization_config
    return text


def text_names(stored: Collection[str]) -> dict[str, str]:
    """The wrapper's name for each tensor of the language model. The other towers' tensors are left out."""
    nested = any(map(_LANGUAGE_MODEL.match, stored))  # Qwen2-VL has only its vision tower under a name of its own
    names = {}
    for name in stored:
        prefix = _LANGUAGE_MODEL.match(name)
        rest = name[prefix.end() :] if prefix else name
        if rest.startswith("lm_head."):
            names[rest] = name
        elif prefix or (not nested and name.startswith("model.")):
            names[f"model.{rest}" if prefix else name] = name
    return names


def text_model(model: Any) -> Any:
    """A causal model that shares the wrapper's own modules. Any other model is returned as it is."""
    config = text_config(model.config)
    if config is None:
        return model
    own = model.config.get_text_config()
    inner = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel) and part.config is own]
    head = model.get_output_embeddings()
    with torch.device("meta"):
        text = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=own._attn_implementation)
    if not inner or head is None or text._modules.keys() != {"model", "lm_head"}:
        return model
    text.model, text.lm_head = inner[-1], head
    if type(text.config) is type(own):
        text.config = own  # so that a setting made on the one holds for the other
    return text.eval()


def drop_towers(model: Any) -> None:
    """Free the encoders of images and sound, in a wrapper that has to run as a whole."""
    config = model.config
    others = {id(getattr(config, name, None)) for name in config.sub_configs if name.startswith(("vision", "audio"))}
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, transformers.PreTrainedModel) and id(child.config) in others:
                setattr(parent, name, None)


def _as_family(text: Any, family: str, changes: dict[str, Any]) -> Any:
    values = text.to_dict() | changes
    del values["model_type"]
    for key in ("rope_parameters", "rope_scaling"):
        if rope := values.get(key):
            rope = {name: value for name, value in rope.items() if not name.startswith("mrope")}
            values[key] = {name: "default" if value == "mrope" else value for name, value in rope.items()}
    return transformers.AutoConfig.for_model(family, **values)
