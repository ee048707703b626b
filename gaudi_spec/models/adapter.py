"""A PEFT adapter's files, found and checked before the model's weights are loaded."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaudi_spec.errors import InputError, refusing, require
from gaudi_spec.host.extras import require_extra
from gaudi_spec.host.files import user_path
from gaudi_spec.models import hub
from gaudi_spec.models.tensors import EMBEDDING, HEAD, StoredTensors
from gaudi_spec.models.wrappers import text_names

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Adapter:
    name: str  # as the user gave it
    path: Path  # a local folder
    base: str | None  # the name of the model that it was trained on
    base_revision: str | None
    vocab_size: int | None  # of the embeddings saved with it, which have grown if tokens were added
    names_wrapper: bool  # its tensors go by a multimodal wrapper's names


def open_adapter(name: str, token: str | None, revision: str | None = None) -> Adapter:
    """By folder or Hub name. Its weights are small, and are fetched at once."""
    require_extra("peft", "A PEFT adapter", "peft")
    path = user_path(name)
    require(not path.is_file(), f"{name} is a file. Give the folder that holds {ADAPTER_CONFIG}.")
    from_hub = not path.is_dir()
    if from_hub:
        path = hub.fetch_description(name, revision, token)
    require((path / ADAPTER_CONFIG).is_file(), f"{name} has no {ADAPTER_CONFIG}. Give a PEFT adapter.")
    config = _read_config(name, path)
    if obstacle := _obstacle(config):
        raise InputError(
            f"{name} cannot be merged into the weights: {obstacle}. Use an adapter that can, such as LoRA."
        )
    file = next((file for file in _WEIGHT_FILES if (path / file).is_file()), None)
    file = file or next((file for file in _WEIGHT_FILES if from_hub and hub.fetch_file(name, path, file, token)), None)
    require(file, f"{name} has no {_WEIGHT_FILES[0]}. Give an adapter saved with save_pretrained.")
    tensors = StoredTensors([path / str(file)])
    tables = [tensors[key] for key in tensors if _is_whole_table(key)]
    inner = text_names([key.removeprefix(_PEFT_PREFIX) for key in tensors])
    names_wrapper = any(own != stored for own, stored in inner.items())
    base = config.base_model_name_or_path, config.revision
    return Adapter(name, path, *base, len(tables[0]) if tables else None, names_wrapper)


def _obstacle(config: Any) -> str | None:
    """Why an adapter of this PEFT config is no fixed change of weights, if its config shows that."""
    kind = config.peft_type.value
    if config.is_prompt_learning or kind == "ADAPTION_PROMPT":
        return f"{kind} adds learned tokens"
    if getattr(config, "alora_invocation_tokens", None):
        return "an activated LoRA applies only from its invocation tokens on"
    if kind == "XLORA" or getattr(config, "arrow_config", None):
        return "it mixes its LoRAs anew for each token"
    if str(getattr(config, "init_lora_weights", "")).startswith("pissa_niter"):
        return "fast PiSSA splits them at random on each load, unless it is saved as a plain LoRA"
    return None


def _read_config(name: str, path: Path) -> Any:
    import peft

    with refusing(f"Cannot read the {ADAPTER_CONFIG} of {name}", "Mend the file, or upgrade peft."):
        config = peft.PeftConfig.from_pretrained(str(path))
    task = getattr(config.task_type, "value", config.task_type)
    require(task in (None, "CAUSAL_LM"), f"{name} was trained for {task}, not to generate text. Give a CAUSAL_LM one.")
    return config


def _is_whole_table(key: str) -> bool:
    """An embedding or an output layer itself, and not one of the adapter's factors for it."""
    layer = EMBEDDING.search(key) or HEAD.search(key)
    wholes = ("weight", "base_layer.weight", "original_module.weight", "token_adapter.base_layer.weight")
    return bool(layer and key[layer.end() :] in wholes)
