"""A model's files, found and checked before anything large is loaded."""

from __future__ import annotations

import filecmp
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from gaudi_spec.errors import GaudiSpecError, InputError, first_line, require
from gaudi_spec.host.files import user_path
from gaudi_spec.models import hub
from gaudi_spec.options import LoadOptions

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
OPENVINO_FILES = ("openvino_model.xml", "openvino_model.bin")  # the graph and its weights
_NOT_GGUF = "GGUF is not read: give the model that it was made from, and --quantize int8 or int4."


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    path: Path  # a local folder: the user's, or the Hub snapshot, which is named after its commit
    config: Any  # a transformers config, as published
    weight_files: tuple[Path, ...] = ()  # filled by `fetch_weights`
    from_hub: bool = False
    exported_for: str | None = None  # the only runner that can read it; None for a transformers checkpoint


def open_checkpoint(name: str, options: LoadOptions, *, revision: str | None = None) -> Checkpoint:
    """Find a model by folder or Hub name, and read its config. No weights are downloaded."""
    path = user_path(name)
    require(name.strip(), "The model's name is empty. Give a Hub name or a folder.")
    require(path.suffix.lower() != ".gguf" or path.is_dir(), f"{name} is a GGUF file. {_NOT_GGUF}")
    require(not path.is_file(), f"{name} is a file. Give the folder that holds config.json and the weights.")
    from_hub = not path.is_dir()
    require(
        from_hub or revision in (None, "main"), f"{name} is a folder, which has no revisions. Drop --model_revision."
    )
    if from_hub:
        path = hub.fetch_description(name, revision, options.token)
    if not (path / "config.json").is_file():
        raise InputError(f"{name} has no config.json. {_instead_of(path, name)}")
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=options.trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"{name} runs code of its own. Pass --trust_remote_code if you trust it.") from None
        raise InputError(
            f"Cannot read the config.json of {name}: {first_line(error)} Mend the file, or upgrade transformers."
        ) from None
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    require(
        causal and is_decoder_only(config),
        f"{name} is a {config.model_type} model, not a causal language model. Choose a decoder-only model.",
    )
    original = any((path / f"{file}{index}").is_file() for file in _WEIGHT_FILES for index in ("", ".index.json"))
    exported = (path / OPENVINO_FILES[0]).is_file() and (options.runner == "openvino" or not original)
    return Checkpoint(name, path, config, from_hub=from_hub, exported_for="openvino" if exported else None)


def is_decoder_only(config: Any) -> bool:
    """BERT and its kin have a causal class too, which only a checkpoint trained as a decoder can use."""
    if getattr(config, "is_encoder_decoder", False):
        return False
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return not masked or any(getattr(config, flag, False) for flag in ("is_decoder", "causal"))


def fetch_weights(checkpoint: Checkpoint, options: LoadOptions) -> Checkpoint:
    """Download the weights if need be, and check that every file is whole."""

    def fetch(filename: str) -> bool:
        if (checkpoint.path / filename).is_file():
            return True
        return checkpoint.from_hub and hub.fetch_file(checkpoint.name, checkpoint.path, filename, options.token)

    if checkpoint.exported_for:  # its runner checks the files
        require(fetch(OPENVINO_FILES[1]), f"{checkpoint.name} lacks {OPENVINO_FILES[1]}. Export or copy it again.")
        return replace(checkpoint, weight_files=tuple(checkpoint.path / name for name in OPENVINO_FILES))
    layouts = [_shards(checkpoint, name) for name in _WEIGHT_FILES]
    cached = [names for names in layouts if all((checkpoint.path / name).is_file() for name in names)]
    for names in cached or layouts:
        missing = next((name for name in names if not fetch(name)), None)
        if missing is None:
            files = tuple(checkpoint.path / name for name in names)
            for file in files:
                _open_file(file)
            return replace(checkpoint, weight_files=files)
        require(len(names) == 1, f"{checkpoint.name} lacks {missing}, which its index lists. Copy the model again.")
    raise InputError(
        f"{checkpoint.name} has no weights: neither {' nor '.join(_WEIGHT_FILES)}. "
        "Give a model saved with save_pretrained."
    )


def open_weights(checkpoint: Checkpoint) -> Mapping[str, torch.Tensor]:
    """The checkpoint's tensors by name, each read only when it is asked for."""
    return _Weights(checkpoint.weight_files)


def load_tokenizer(checkpoint: Checkpoint, options: LoadOptions) -> Any:
    trusted = options.trust_remote_code or options.trust_remote_code_tokenizer
    remedy = "Save the model's tokenizer into the same folder."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.path, trust_remote_code=trusted)
    except Exception as error:
        if "trust_remote_code" in str(error):
            remedy = "Pass --trust_remote_code_tokenizer if you trust its code."
        raise InputError(f"Cannot load the tokenizer of {checkpoint.name}: {first_line(error)} {remedy}") from None
    # With no tokenizer files, transformers 5 builds one that holds little but special tokens.
    require(tokenizer.encode("a b", add_special_tokens=False), f"{checkpoint.name} has no tokenizer. {remedy}")
    return tokenizer


def share_a_tokenizer(first: Checkpoint, second: Checkpoint) -> bool:
    """True where the files show it, which is far quicker than loading both to compare them."""
    files = first.path / "tokenizer.json", second.path / "tokenizer.json"
    return all(map(Path.is_file, files)) and filecmp.cmp(*files, shallow=False)


def load_generation_config(checkpoint: Checkpoint) -> Any:
    if not (checkpoint.path / "generation_config.json").is_file():
        return transformers.GenerationConfig.from_model_config(checkpoint.config)
    try:
        return transformers.GenerationConfig.from_pretrained(checkpoint.path)
    except Exception as error:
        raise InputError(
            f"Cannot read the generation_config.json of {checkpoint.name}: {first_line(error)} Mend or remove it."
        ) from None


def _instead_of(folder: Path, name: str) -> str:
    if folder.name.startswith("models--") and (folder / "snapshots").is_dir():
        return f"It is a folder of the Hugging Face cache: give the name, {folder.name[8:].replace('--', '/')}."
    if name.lower().endswith("gguf") or any(folder.glob("*.gguf")):
        return _NOT_GGUF
    return "Give a model saved by transformers; an adapter goes in --peft_model."


def _shards(checkpoint: Checkpoint, name: str) -> list[str]:
    index = checkpoint.path / f"{name}.index.json"
    if not index.is_file() or (checkpoint.path / name).is_file():
        return [name]
    try:
        names = sorted(set(json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"].values()))
        if names and all(Path(shard).name == shard for shard in names):
            return names
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"{index} is not a list of this folder's shards. Copy the model again.")


def _open_file(file: Path) -> Any:
    """A safetensors handle, or the tensors of a pickle. Both are mapped, not read."""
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


class _Weights(Mapping[str, torch.Tensor]):
    def __init__(self, files: tuple[Path, ...]) -> None:
        sources = map(_open_file, files)
        self._sources = {name: source for source in sources for name in source.keys()}  # noqa: SIM118 - no dict

    def __getitem__(self, name: str) -> torch.Tensor:
        source = self._sources[name]
        return source[name] if isinstance(source, dict) else source.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)
