"""Files that Ollama's converter wrote, put into llama.cpp's terms. Other files pass through unchanged."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from gaudi_spec.models.gguf.blocks import BlockMatrix

Metadata = dict[str, Any]
Tensors = dict[str, BlockMatrix]

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2", "qwen25vl": "qwen2vl"}
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
}
# It keeps the other towers in the same file, and Qwen3.5's MTP layer in a form of its own.
_NOT_TEXT = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_PRE = "tokenizer.ggml.pre"
_PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken"}  # where it writes "default"
# Ollama keeps its templates in files of their own, and in Go.
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].role == 'system' %}"
    "{% for message in messages[1 if system else 0:] %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{% if system and loop.first %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
    "{{ message.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def translate(metadata: Metadata, tensors: Tensors) -> tuple[Metadata, Tensors]:
    written = metadata["general.architecture"]
    architecture: str = _ARCHITECTURES.get(written) or written

    def renamed(key: str) -> str:
        own = key.removeprefix(f"{written}.")
        return key if own == key else f"{architecture}.{_KEYS.get(own, own)}"

    ours = {renamed(key): value for key, value in metadata.items()} | {"general.architecture": architecture}
    marked = ours.keys() != metadata.keys() or any(name.startswith(_NOT_TEXT) for name in tensors)
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_NOT_TEXT)}
    for pattern, replacement in _TENSORS.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    if ours.get(_PRE, "default") in ("", "default"):
        is_llama3 = (ours.get("tokenizer.ggml.tokens") or [])[128009:128010] == ["<|eot_id|>"]
        ours[_PRE] = "llama-bpe" if is_llama3 else _PRE_TOKENIZERS.get(architecture, ours.get(_PRE))
    if mend := _MENDS.get(architecture):
        mend(ours, tensors, marked)
    return ours, tensors


def _gemma3(metadata: Metadata, tensors: Tensors, marked: bool) -> None:
    if not marked and "gemma3.attention.layer_norm_rms_epsilon" in metadata:
        return
    unsaid: Metadata = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if metadata["gemma3.context_length"] >= 131072:  # the sizes from 4B on
        unsaid |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    for key, value in unsaid.items():
        metadata.setdefault(f"gemma3.{key}", value)
    metadata.setdefault("tokenizer.chat_template", _GEMMA3_TEMPLATE)
    for key in metadata.keys() & {f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")}:
        metadata[key] = metadata[key][: tensors["token_embd.weight"].shape[0]]  # the image token has no embedding


def _gpt_oss(metadata: Metadata, tensors: Tensors, marked: bool) -> None:
    if marked:
        metadata.setdefault("gpt-oss.expert_feed_forward_length", tensors["blk.0.ffn_gate_exps.weight"].shape[1])
        metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
        for name in [name for name in tensors if ".ffn_norm." in name]:
            tensors[name.replace(".ffn_norm.", ".post_attention_norm.")] = tensors.pop(name)


def _lfm2(metadata: Metadata, tensors: Tensors, marked: bool) -> None:
    if "output_norm.weight" in tensors and "token_embd_norm.weight" not in tensors:
        tensors["token_embd_norm.weight"] = tensors.pop("output_norm.weight")
        metadata["lfm2.feed_forward_length"] = tensors["blk.0.ffn_gate.weight"].shape[0]


def _qwen3_5(metadata: Metadata, tensors: Tensors, marked: bool) -> None:
    if not metadata.pop(f"{metadata['general.architecture']}.ssm.v_head_reordered", True):
        raise ValueError("its value heads are in an order that llama.cpp does not read either")


_MENDS: dict[str, Callable[[Metadata, Tensors, bool], None]] = {
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
    **dict.fromkeys(("qwen35", "qwen35moe"), _qwen3_5),
}
