"""A file's tensors under transformers' names, with what llama.cpp's converter did to them undone."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import gguf
import torch
import transformers
from torch import Tensor

from gaudi_spec.models.config import FULL
from gaudi_spec.models.gguf.blocks import BlockMatrix, Rearranged
from gaudi_spec.models.gguf.config import Unsupported
from gaudi_spec.models.quantized.matrix import Matrix, Stack, Stored

_ADJACENT_PAIRS = ("llama", "mistral3", "smollm3", "granite")  # RoPE turns neighbours there, and here a head's halves
_GAINS_PLUS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe")
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_ONE_EXPERT = re.compile(r"(?<=experts)\.(\d+)(?=\.)")  # as transformers 4 has them
# Within a layer, what the converter names by itself. The gguf package knows the rest, except for LFM3.
_OWN_NAMES = {
    r"(.*\.)?experts\.(gate_up|down)_proj": r"ffn_\2_exps.weight",
    r"mlp\.experts\.(gate_up|down)_proj_bias": r"ffn_\1_exps.bias",
    r".*\.experts\.(w1|gate_proj)\.weight": "ffn_gate_exps.weight",
    r".*\.experts\.(w3|up_proj)\.weight": "ffn_up_exps.weight",
    r".*\.experts\.(w2|down_proj)\.weight": "ffn_down_exps.weight",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"self_attn\.g_proj\.weight": "attn_gate.weight",
    r"linear_attn\.dt_bias": "ssm_dt.bias",
    r"layer_scalar": "layer_output_scale.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"post_operator_norm\.weight": "post_attention_norm.weight",
    r"post_ffn_norm\.weight": "post_ffw_norm.weight",
    r"nextn\..*": r"\g<0>",
}
_LFM3_NAMES = {"model.embedding_norm.weight": "output_norm.weight"}
_MTP_NAMES = {  # of what an MTP layer has beyond an ordinary one
    "nextn.eh_proj.weight": "mtp.fc.weight",
    "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "mtp.norm.weight",
}
_FUSED = {  # the converter may put these one above the other
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def restore(
    architecture: str, stored: Mapping[str, BlockMatrix], config: Any, only_mtp: bool = False
) -> dict[str, Stored]:
    """Each tensor of the model, and of its MTP layer. Raises `ValueError` for one that is missing or misshapen."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        shapes.pop("lm_head.weight")
    after = f"model.layers.{config.num_hidden_layers}."
    if architecture.startswith("qwen35") and f"blk.{config.num_hidden_layers}.nextn.eh_proj.weight" in stored:
        shapes |= {after + name: shape for name, shape in _mtp_shapes(shapes, config).items()}
    if only_mtp:  # such a file has copies of the target's embedding and output layer too
        shapes = {name: shape for name, shape in shapes.items() if name.startswith(after)}
        stored = {name: tensor for name, tensor in stored.items() if name.startswith("blk.")}
    names = _stored_names(architecture, shapes, config.num_hidden_layers + 1)
    source = _Source(
        _with_scales(stored, set(names.values())), {names[name]: shape[0] for name, shape in shapes.items()}
    )
    stacks = {name for name in shapes if "_exps." in names[name] and not names[name].endswith(".scale")}
    # All the shapes are checked first: a damaged setting could ask for any amount of memory.
    taken = {name: source.take(names[name], shape) for name, shape in shapes.items() if name not in stacks}
    restored: dict[str, Stored] = {
        name: _experts(source, name, names[name], shape, architecture == "gpt-oss")
        if name in stacks
        else _undone(architecture, config, name, taken[name], shape)
        for name, shape in shapes.items()
    }
    if extra := [name for name in source.unused if not _is_idle(name, config)]:
        raise Unsupported(f"tensors that a {config.model_type} model does not have, such as {extra[0]!r:.60}")
    for name in [name for name in restored if name.startswith(after)]:
        own = name.removeprefix(after)
        restored[_MTP_NAMES.get(own, f"mtp.layers.0.{own}")] = restored.pop(name)
    return restored


def _with_scales(stored: Mapping[str, BlockMatrix], wanted: Collection[str]) -> dict[str, BlockMatrix]:
    """NVFP4 has one more scale for each matrix or expert. Those for activations are not needed."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(".input_scale")}
    for name in [name for name in tensors if name.endswith(".scale") and name not in wanted]:
        if weights := tensors.get(owner := name.removesuffix("scale") + "weight"):
            factor, experts = tensors.pop(name).whole().numpy(), weights.shape[:-2]
            if factor.size not in (1, *experts) or len(weights.shape) < 2:
                raise ValueError(f"its tensor {name} is {factor.shape}")
            tensors[owner] = replace(weights, factor=factor.reshape(experts if factor.size > 1 else ()))
    return tensors


def halves_of_heads(rows: int, head_size: int) -> Tensor:
    """The order that takes each head's channels from adjacent pairs to halves."""
    return torch.arange(rows).view(-1, head_size // 2, 2).mT.flatten()


def _mtp_shapes(shapes: Mapping[str, tuple[int, ...]], config: Any) -> dict[str, tuple[int, ...]]:
    """A file has it as one more layer of full attention."""
    like, size = f"model.layers.{config.layer_types.index(FULL)}.", config.hidden_size
    layer = {name.removeprefix(like): shape for name, shape in shapes.items() if name.startswith(like)}
    return layer | {name: (size,) if "norm" in name else (size, 2 * size) for name in _MTP_NAMES}


class _Source:
    """The file's tensors, with the fused ones taken apart. `rows` has the height of each tensor that is wanted."""

    def __init__(self, stored: Mapping[str, BlockMatrix], rows: Mapping[str, int]) -> None:
        self._tensors = dict(stored)
        for name in stored.keys() - rows.keys():
            module = name.split(".")[-2:][0]
            pieces = [name.replace(module, piece) for piece in _FUSED.get(module, ())]
            if pieces and all(piece in rows for piece in pieces):
                whole = self._tensors.pop(name)
                if whole.shape[0] != sum(rows[piece] for piece in pieces):
                    raise ValueError(f"its tensor {name} is {whole.shape}, which its settings do not imply")
                unit, start = len(whole.data) // whole.shape[0], 0  # a vector's rows are its bytes
                for piece in pieces:
                    self._tensors[piece] = whole[start : (start := start + unit * rows[piece])]
        self.unused = dict.fromkeys(self._tensors)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, shape: tuple[int | None, ...]) -> BlockMatrix:
        """The converter drops dimensions of 1. None stands for any size."""
        if name not in self._tensors:
            raise ValueError(f"it lacks the tensor {name}")
        tensor = self._tensors[name]
        implied = [own if size is None else size for size, own in zip(shape, (*tensor.shape, 1, 1), strict=False)]
        if [size for size in tensor.shape if size != 1] != [size for size in implied if size != 1]:
            raise ValueError(f"its tensor {name} is {tensor.shape}, where its settings imply {tuple(implied)}")
        self.unused.pop(name, None)
        return tensor


def _stored_names(architecture: str, names: Mapping[str, object], layers: int) -> dict[str, str]:
    known_as = "lfm2" if architecture == "lfm3" else architecture
    kind = next((kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == known_as), None)
    if kind is None:
        raise Unsupported(f"the architecture {architecture}, which needs a newer gguf package")
    usual = gguf.get_tensor_name_map(kind, layers)

    def stored_name(name: str) -> str:
        if layer := _LAYER.fullmatch(_ONE_EXPERT.sub("", name)):
            for pattern, replacement in _OWN_NAMES.items():
                if match := re.fullmatch(pattern, layer[2]):
                    return f"blk.{layer[1]}.{match.expand(replacement)}"
        own = _LFM3_NAMES.get(name) if architecture == "lfm3" else None
        if found := own or usual.get_name(name, (".weight", ".bias")):
            return found
        raise Unsupported(f"a model with the tensor {name}, which needs a newer gguf package")

    return {name: stored_name(name) for name in names}


def _experts(source: _Source, name: str, stored: str, shape: tuple[int, ...], interleaved: bool) -> Stored:
    """Files mostly keep the gates' stack apart from the other. gpt-oss has their rows in turn, and inputs first."""
    if expert := _ONE_EXPERT.search(name):
        stack = source.take(stored, (None, *shape))
        if int(expert[1]) >= stack.shape[0]:
            raise ValueError(f"its tensor {stored} has too few experts")
        return stack[int(expert[1])]
    count, outputs, *inputs = (shape[0], *shape[:0:-1]) if interleaved else shape
    fused = "gate_up" not in stored or source.has(stored)
    halves = [stored] if fused else [stored.replace("gate_up", half) for half in ("gate", "up")]
    stacks = [source.take(half, (count, outputs // len(halves), *inputs)) for half in halves]
    order = _transposed(2, outputs // 2) if interleaved and "gate_up" in stored else torch.arange(outputs)
    if not inputs:
        return torch.cat([stack.whole() for stack in stacks], 1)[:, order]
    return Stack(count, lambda index: Rearranged([stack[index] for stack in stacks], order), interleaved)


def _undone(architecture: str, config: Any, name: str, stored: BlockMatrix, shape: tuple[int, ...]) -> Tensor | Matrix:
    rows = columns = None
    if architecture in _ADJACENT_PAIRS and re.search(r"\.[qk]_proj\.", name):
        rows = halves_of_heads(shape[0], config.head_dim)
    elif ".linear_attn." in name:
        rows, columns = _value_head_order(config, name.split(".linear_attn.")[1].split(".")[0], shape)
    if len(shape) == 2 and stored.shape == shape:
        return stored if rows is None and columns is None else Rearranged([stored], rows, columns)
    tensor = stored.whole().reshape(shape)
    tensor = tensor if rows is None else tensor[rows]
    if name.endswith("A_log"):
        return (-tensor).log()
    plus_one = architecture in _GAINS_PLUS_ONE and name.endswith("norm.weight") and ".linear_attn." not in name
    return tensor - 1 if plus_one else tensor


def _value_head_order(config: Any, module: str, shape: tuple[int, ...]) -> tuple[Tensor | None, Tensor | None]:
    """Of a DeltaNet tensor's rows and columns. Files have the first value head of every key head, then the second."""
    keys, values, size = config.linear_num_key_heads, config.linear_num_value_heads, config.linear_value_head_dim
    if module == "norm" or keys == values:
        return None, None
    heads = _transposed(values // keys, keys)
    channels = (heads[:, None] * size + torch.arange(size)).flatten()
    if module == "out_proj":
        return None, channels
    if module in ("in_proj_qkv", "in_proj_z", "conv1d"):  # the values come last
        before = shape[0] - len(channels)
        return torch.cat([torch.arange(before), before + channels]), None
    return heads, None


def _transposed(height: int, width: int) -> Tensor:
    return torch.arange(height * width).view(height, width).T.flatten()


def _is_idle(name: str, config: Any) -> bool:
    """Further MTP layers, and the keys and values that Gemma 4's checkpoints have for layers that read another's."""
    if not (match := re.fullmatch(r"blk\.(\d{1,4})\.(\w+)\..*", name)):
        return name in _IN_CONFIG
    layer, layers = int(match[1]), config.num_hidden_layers
    if layer >= layers:
        return layer < layers + getattr(config, "mtp_num_hidden_layers", 0)
    return layer >= layers - getattr(config, "num_kv_shared_layers", 0) and match[2].startswith(("attn_k", "attn_v"))
