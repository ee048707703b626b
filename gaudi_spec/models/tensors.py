"""The tensors in weight files, mapped and not read, under the names that the causal model gives them."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from gaudi_spec.errors import GaudiSpecError, InputError, first_line
from gaudi_spec.models.config import quantization_settings
from gaudi_spec.models.quantized.matrix import Stored
from gaudi_spec.models.quantized.tensors import QuantizedTensors
from gaudi_spec.models.wrappers import text_names

EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|embeddings)\.")
HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.")
_EMBEDDING_NAMES = {  # where it is not model.embed_tokens
    **dict.fromkeys(("gpt2", "gpt_bigcode", "gpt_neo", "gptj", "mpt"), "transformer.wte"),
    **dict.fromkeys(("bloom", "falcon"), "transformer.word_embeddings"),
    "gpt_neox": "gpt_neox.embed_in",
    "opt": "model.decoder.embed_tokens",
}


class RenamedTensors(Mapping[str, torch.Tensor]):
    """It tells which tensors there are without reading any."""

    _names: dict[str, str]  # the stored name of each

    @property
    def as_stored(self) -> bool:
        """Whether transformers would read the same from the files."""
        return False

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class StoredTensors(RenamedTensors):
    """Each tensor under its stored name."""

    def __init__(self, files: Sequence[Path]) -> None:
        sources = map(_open_file, files)
        self._sources = {name: source for source in sources for name in source.keys()}  # noqa: SIM118 - no dict
        self._names = {name: name for name in self._sources}

    def __getitem__(self, name: str) -> torch.Tensor:
        stored = self._names[name]
        source = self._sources[stored]
        return source[stored] if isinstance(source, dict) else source.get_tensor(stored)


class ModelTensors(StoredTensors):
    """Those of the causal model that `config` describes. With `wrapped`, the files hold a multimodal wrapper."""

    def __init__(self, files: Sequence[Path], config: Any, *, wrapped: bool) -> None:
        super().__init__(files)
        self._config, self._wrapped, self.quantization = config, wrapped, quantization_settings(config)
        if wrapped:
            self._names = text_names(self._sources)
        # safetensors keeps one name of a tied pair, and `safetensors.torch.save_model` keeps the output layer's.
        head = next((name for name in self if HEAD.search(name) and name.endswith(".weight")), None)
        if head and getattr(config, "tie_word_embeddings", False) and not any(map(EMBEDDING.search, self)):
            self._names[f"{_EMBEDDING_NAMES.get(config.model_type, 'model.embed_tokens')}.weight"] = self._names[head]

    @property
    def as_stored(self) -> bool:
        return self._names.keys() == self._sources.keys()

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = super().__getitem__(name)
        if tensor.dtype == torch.float64:  # no runner computes in it
            tensor = tensor.float()
        if self._wrapped and self._config.model_type == "qwen3_moe" and tensor.ndim == 3:
            # Qwen3-VL's experts are published inputs first. Like transformers, we go by the shape.
            stack = name.removesuffix("_scale_inv")  # FP8 scales are laid out as their weights are
            hidden_axis = 2 if stack.endswith("gate_up_proj") else 1  # of [experts, outputs, inputs]
            if super().__getitem__(stack).shape[hidden_axis] != self._config.hidden_size:
                return tensor.transpose(1, 2)
        return tensor


class ExpandedTensors(RenamedTensors):
    """Stored matrices as ordinary tensors."""

    def __init__(self, stored: Mapping[str, Stored], quantized: bool, dtype: torch.dtype) -> None:
        self.stored, self.quantized, self._dtype = stored, quantized, dtype
        self._names = {name: name for name in stored}

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = self.stored[name]
        return tensor if isinstance(tensor, torch.Tensor) else tensor.floats(dtype=self._dtype)


def separate_experts(name: str, stored: Container[str]) -> list[list[str]]:
    """If the name is that of a stack of experts which were saved one by one, the names of each one's matrices."""
    if name in stored or not (stack := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
        return []
    experts = ([f"{stack[1]}.{expert}.{part}_proj.weight" for part in stack[2].split("_")] for expert in count())
    return list(takewhile(lambda own: all(one in stored for one in own), experts))


def stack_experts(experts: list[list[str]], read: Callable[[str], torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return torch.cat([read(name).to(dtype) for own in experts for name in own]).unflatten(0, (len(experts), -1))


def unexpanded(tensors: Mapping[str, torch.Tensor]) -> tuple[Mapping[str, Stored], bool]:
    """The same model with each quantized matrix as one value, and whether it has any."""
    if isinstance(tensors, ExpandedTensors):
        return tensors.stored, tensors.quantized
    joined = QuantizedTensors(tensors, tensors.quantization if isinstance(tensors, ModelTensors) else None)
    return joined, joined.quantized


def _open_file(file: Path) -> Any:
    """A safetensors handle, or the tensors of a pickle."""
    try:
        if file.suffix == ".safetensors":
            return safe_open(file, framework="pt")
        with file.open("rb") as stream:
            zipped = stream.read(2) == b"PK"  # the format before torch 1.6 cannot be mapped
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise GaudiSpecError(f"Too little memory to map {file}. Raise the limit, or use a smaller model.") from None
        raise InputError(
            f"{file} is truncated or damaged: {first_line(error)} Delete it, then download or copy it again."
        ) from None
