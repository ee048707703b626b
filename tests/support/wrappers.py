"""Tiny multimodal wrappers with random weights."""

import copy

import pytest
import torch
import transformers

from tests.support.families import NEW_FAMILIES
from tests.support.tiny import VOCAB_SIZE, tiny_tokenizer

TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LLAMA4 = {"intermediate_size_mlp": 96, "num_local_experts": 2, "attention_chunk_size": 8}
WRAPPERS = {  # a model_type, and the changes to its text and vision configs
    "mistral3": ({"model_type": "mistral"}, VISION | {"model_type": "pixtral", "head_dim": 16}),
    "llava": ({"model_type": "llama"}, VISION | {"model_type": "clip_vision_model"}),
    "smolvlm": ({"model_type": "llama"}, VISION),
    "gemma3": ({"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}, VISION),
    "qwen2_5_vl": (MROPE, QWEN_VISION),
    "qwen3_vl": (MROPE, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (MROPE | EXPERTS, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (NEW_FAMILIES["qwen3_5"][1], QWEN_VISION),
    "gemma4": (NEW_FAMILIES["gemma4-e2b"][1] | {"pad_token_id": 0}, VISION | {"num_key_value_heads": 1}),
    "llama4": (LLAMA4, VISION | {"projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16}),
    "lfm2_vl": (NEW_FAMILIES["lfm2"][1] | {"model_type": "lfm2"}, VISION | {"model_type": "siglip2_vision_model"}),
    "glm4v": (MROPE, QWEN_VISION),  # transformers has no causal class for its language model
}


def wrapper(family, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    text, vision = copy.deepcopy(WRAPPERS[family])
    config = transformers.AutoConfig.for_model(family, text_config=TEXT | text, vision_config=vision, **changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).float().eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith("weight")
        if weight is not model.get_input_embeddings().weight:  # or, if it is tied, each token predicts itself
            weight.copy_(0.15 * torch.randn_like(weight) + (weight if is_gain else 0))
    model.generation_config.eos_token_id = None
    return model


def save(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
