"""A trained drafter in a GGUF file, as the config.json and the tensors that it was converted from."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from gaudi_spec.models.gguf.blocks import BlockMatrix
from gaudi_spec.models.gguf.config import Keys, Settings, Unsupported, read_layer_settings, read_settings
from gaudi_spec.models.gguf.model import is_drafter, plain_errors
from gaudi_spec.models.gguf.reader import read
from gaudi_spec.models.gguf.tensors import halves_of_heads, restore
from gaudi_spec.models.tensors import ExpandedTensors

_NAMES = {  # without .weight or .bias
    "token_embd": "embed_tokens",
    "output": "lm_head",
    "output_norm": "norm",
    "fc": "fc",
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "conf_proj": "confidence_head.proj",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
    "selector_hidden": "candidate_selector.hidden_projection",
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
    # Within a layer:
    **{f"attn_{one}": f"self_attn.{one}_proj" for one in "qkv"},
    **{f"attn_{one}_norm": f"self_attn.{one}_norm" for one in "qk"},
    **{f"ffn_{one}": f"mlp.{one}_proj" for one in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "attn_norm_2": "hidden_norm",
    "ffn_norm": "post_attention_layernorm",
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
}
_OWN_NAMES = {
    "eagle3": {"enc.output_norm": "input_norm"},
    "dflash": {"enc.output_norm": "hidden_norm"},
    "gemma4-assistant": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "layer_output_scale": "layer_scalar",
    },
}


class GgufDrafter(NamedTuple):
    config: Settings
    tensors: Mapping[str, Tensor]


def read_gguf_drafter(files: Sequence[Path], target_vocab_size: int) -> GgufDrafter | None:
    """None if the file holds a whole model."""
    metadata, stored = read(files)
    with plain_errors(files[0]):
        if not is_drafter(metadata, stored):
            return None
        key = Keys(metadata, stored)
        if key.architecture not in _OWN_NAMES:  # a target's MTP layer, in a file of its own
            config = transformers.AutoConfig.for_model(**read_settings(key), mtp_num_hidden_layers=1)
            described = {"speculators_model_type": "mtp", "transformer_layer_config": config.to_dict()}
            layer = restore(key.architecture, stored, config, only_mtp=True)
            return GgufDrafter(described, dict(ExpandedTensors(layer, False, torch.float32)))
        if key.architecture == "gemma4-assistant":
            described = _gemma4(metadata, stored)
        else:
            described = read_layer_settings(key) | {"vocab_size": key("vocab_size", None) or target_vocab_size}
            described["draft_vocab_size"] = stored["d2t"].shape[0] if "d2t" in stored else described["vocab_size"]
            described |= _eagle3(key) if key.architecture == "eagle3" else _dflash(key, metadata)
        return GgufDrafter(described, dict(_tensor(key, name) for name in stored if name != "rope_freqs.weight"))


def _eagle3(key: Keys) -> Settings:
    flags = {name: key(name, False) for name in ("norm_before_residual", "norm_before_fc")}
    taps = {"eagle_aux_hidden_state_layer_ids": key("target_layers"), "target_hidden_size": key("target_hidden_size")}
    return {"architectures": ["Eagle3"], "model_type": "llama", **flags, **taps}


def _dflash(key: Keys, metadata: Mapping[str, Any]) -> Settings:
    if key("attention.value_scale", 1) != 1:
        raise Unsupported("a DFlash drafter with scaled values")
    markov = key.tensors.get("markov_w1.weight")
    own = {
        "target_layer_ids": [layer - 1 for layer in key("target_layers")],
        "mask_token_id": metadata["tokenizer.ggml.mask_token_id"],
        "is_causal": key("attention.causal", None),
        "input_embedding_scale": key("embedding_scale", 1.0),
        "output_multiplier": key("logit_scale", None),
        "markov_rank": markov.shape[1] if markov else 0,
        "enable_confidence_head": key.has("conf_proj.weight"),
    }
    if confidence := key.tensors.get("conf_proj.weight"):
        own["confidence_head_with_markov"] = confidence.shape[-1] > key("embedding_length")
    same = ("block_size", "sample_from_anchor", "final_logit_softcapping", "conv_kernel_size", "conv_group_size")
    own |= {name: key(name, None) for name in (*same, "selector_rank", "selector_top_k")}
    kind = "DSpark" if markov or confidence else "DFlash2" if own["conv_kernel_size"] else "DFlash"
    return {"architectures": [kind], "dflash_config": own}


def _gemma4(metadata: Mapping[str, Any], stored: Mapping[str, BlockMatrix]) -> Settings:
    """A Gemma 4 whose layers all count as MTP layers. The converter leaves its centroids out."""
    own = {name.replace("gemma4-assistant.", "gemma4."): value for name, value in metadata.items()}
    key = Keys(own | {"general.architecture": "gemma4", "gemma4.nextn_predict_layers": 0}, stored)
    text = read_settings(key) | {"vocab_size_per_layer_input": 0}
    outer = {"backbone_hidden_size": key("embedding_length_out"), "use_ordered_embeddings": False}
    return {"model_type": "gemma4_assistant", "text_config": text, **outer}


def _tensor(key: Keys, name: str) -> tuple[str, Tensor]:
    tensor = key.tensors[name].whole()
    if name == "d2t":  # it has the tokens themselves, where a checkpoint has offsets
        return name, tensor - torch.arange(len(tensor))
    layer, module, ending = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)", name).groups()  # type: ignore[union-attr]
    if not (own := (_NAMES | _OWN_NAMES[key.architecture]).get(module)):
        raise Unsupported(f"a kind of drafter with the tensor {name!r:.60}")
    if key.architecture == "eagle3" and module in ("attn_q", "attn_k"):
        tensor = tensor[halves_of_heads(len(tensor), key.head_size)]
    ending = "" if own.endswith(("layer_scalar", "base_kernel")) else ending
    tensor = tensor[None] if name == "conf_proj.weight" and tensor.ndim == 1 else tensor
    return f"layers.{layer}.{own}{ending}" if layer else own + ending, tensor
