"""A model's files, found and checked before anything large is loaded."""

from __future__ import annotations

import filecmp
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from gaudi_spec.errors import InputError, first_line, refusing, require
from gaudi_spec.host.files import user_path
from gaudi_spec.models import hub
from gaudi_spec.models.adapter import ADAPTER_CONFIG, Adapter, open_adapter
from gaudi_spec.models.config import FP8_METHODS, quantization_method, quantization_settings
from gaudi_spec.models.gguf import naming
from gaudi_spec.models.quantized.tensors import QuantizedTensors
from gaudi_spec.models.tensors import ExpandedTensors, ModelTensors, RenamedTensors, StoredTensors
from gaudi_spec.models.trained.dialects import is_trained_drafter
from gaudi_spec.models.wrappers import auto_class, text_config
from gaudi_spec.options import LoadOptions

if TYPE_CHECKING:
    from gaudi_spec.models.gguf.model import GgufModel

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
OPENVINO_FILES = ("openvino_model.xml", "openvino_model.bin")  # the graph and its weights


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    path: Path  # a local folder: the user's, or the Hub snapshot, which is named after its commit
    config: Any  # the causal model's: for a multimodal wrapper, that of the language model inside
    weight_files: tuple[Path, ...] = ()  # filled by `fetch_weights`, or for a GGUF model by `locate`
    from_hub: bool = False
    exported_for: str | None = None  # the only runner that can read it; None for a transformers checkpoint
    wrapper: Any = None  # the published config, where that is a wrapper's
    adapter: Adapter | None = None  # to be merged into the weights
    gguf: GgufModel | None = None  # then nothing else in the folder is read

    @property
    def place(self) -> Path:
        """What tells it from other models: a folder may hold several GGUF files."""
        return (self.weight_files[0] if self.gguf else self.path).resolve()

    @property
    def quantized(self) -> bool:
        return self.gguf.quantized if self.gguf else bool(quantization_method(self.config))

    def stamp(self) -> list[tuple[object, ...]]:
        """It changes with the weights, without reading them.

        A Hub snapshot is named after its commit. Any write to a local file moves its change time.
        """
        files = [(file.name, file.stat()) for file in self.weight_files]
        if self.from_hub:
            return [(self.path.name, name, one.st_size) for name, one in files]
        return [(name, one.st_size, one.st_ino, one.st_mtime_ns, one.st_ctime_ns) for name, one in files]

    def folder_of(self, *files: str) -> Path:
        """What was saved with the adapter, such as a tokenizer with added tokens, replaces the model's own."""
        if self.adapter and any((self.adapter.path / file).is_file() for file in files):
            return self.adapter.path
        return self.path

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder_of("tokenizer.json", "tokenizer.model", "vocab.json")

    @property
    def generation_config_file(self) -> Path | None:
        """None too for an empty one, and for one that only shares a GGUF file's folder."""
        file = self.folder_of("generation_config.json") / "generation_config.json"
        usable = file.is_file() and file.read_bytes().strip() and not (self.gguf and file.parent == self.path)
        return file if usable else None

    @property
    def has_stray_adapter(self) -> bool:
        """transformers would apply an adapter that lies beside the weights, though it may be merged into them."""
        return not (self.gguf or self.exported_for) and (self.path / ADAPTER_CONFIG).is_file()


def open_checkpoint(name: str, options: LoadOptions, *, revision: str | None = None) -> Checkpoint:
    """Find a model and read its config. No weights are downloaded, unless they share a GGUF file with that."""
    return read_config(locate(name, options, revision), options, revision)


def locate(name: str, options: LoadOptions, revision: str | None = None) -> Checkpoint:
    """The first half of `open_checkpoint`: it has no `config` yet."""
    require(name.strip(), "The model's name is empty. Give a Hub name, a folder or a GGUF file.")
    source, quant = naming.split_quant(name)
    path = user_path(source)
    from_hub, what = not os.path.exists(path), "file" if os.path.isfile(path) else "folder"
    require(
        from_hub or revision in (None, "main"), f"{name} is a {what}, which has no revisions. Drop --model_revision."
    )
    if from_hub:
        names_a_file = path.suffix.lower() == ".gguf" and not quant
        require(not names_a_file, f"There is no file {source}. For one on the Hub, give owner/model:file.")
        path = hub.fetch_description(source, revision, options.token)
    if what == "file":
        require(naming.is_gguf(path), f"{name} is a file. Give the folder that holds config.json and the weights.")
        require(not quant, f"{source} is one file. Drop :{quant}.")
        path, file = path.parent, path.name
    elif not (file := _find_gguf(source, quant, path, from_hub, options)):
        return Checkpoint(name, path, None, from_hub=from_hub)
    for part in naming.parts(file):
        found = (path / part).is_file() or (from_hub and hub.fetch_file(source, path, part, options.token))
        require(found, f"{name} lacks its part {part}. Download or copy that too.")
    return Checkpoint(name, path, None, tuple(path / part for part in naming.parts(file)), from_hub)


def _find_gguf(source: str, quant: str | None, folder: Path, from_hub: bool, options: LoadOptions) -> str:
    """Empty if the name stands for a model of another kind. GGUF repositories often have a config.json too."""
    others = ("*.safetensors", "*.bin", "*.index.json", ADAPTER_CONFIG, OPENVINO_FILES[0])
    if not quant and any(file for pattern in others for file in folder.glob(pattern)):
        return ""
    if not from_hub:
        return naming.choose(source, naming.in_folder(folder), quant) or ""
    if not quant and (folder / "config.json").is_file() and "gguf" not in source.lower():
        return ""
    return naming.choose(source, hub.list_files(source, folder, options.token), quant) or ""


def drafters_beside(checkpoint: Checkpoint, options: LoadOptions) -> list[str]:
    """The names of the GGUF drafters that were published with a GGUF model, best first."""
    if not checkpoint.gguf:
        return []
    source, model = naming.split_quant(checkpoint.name)[0], checkpoint.weight_files[0]
    if not checkpoint.from_hub:
        return naming.drafters_near(model)
    files = hub.list_files(source, checkpoint.path, options.token)
    return [f"{source}:{file}" for file in naming.drafters_beside(model.name, files)]


def stored_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """A located model's config.json. Empty for GGUF, or if it cannot be read, which `read_config` explains."""
    try:
        return {} if checkpoint.weight_files else {**json.loads((checkpoint.path / "config.json").read_bytes())}
    except (OSError, ValueError, TypeError):
        return {}


def read_config(located: Checkpoint, options: LoadOptions, revision: str | None = None) -> Checkpoint:
    name, path, from_hub = located.name, located.path, located.from_hub
    if located.weight_files:
        from gaudi_spec.models.gguf.model import GgufModel

        model = GgufModel(located.weight_files)
        return replace(located, config=model.config(), gguf=model)
    require(
        not is_trained_drafter(stored_config(located)),
        f"{name} is a trained drafter, which cannot decode alone. Give its target, and it as --assistant_model.",
    )
    if not (path / "config.json").is_file():
        require((path / ADAPTER_CONFIG).is_file(), f"{name} has no config.json. {_instead_of(path)}")
        return _open_base(open_adapter(name, options.token, revision), options)
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=options.trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"{name} runs code of its own. Pass --trust_remote_code if you trust it.") from None
        raise InputError(
            f"Cannot read the config.json of {name}: {first_line(error)} Mend the file, or upgrade transformers."
        ) from None
    require(
        auto_class(config) and is_decoder_only(config),
        f"{name} is a {config.model_type} model, not a causal language model. Choose a decoder-only model.",
    )
    original = any((path / f"{file}{index}").is_file() for file in _WEIGHT_FILES for index in ("", ".index.json"))
    exported = (path / OPENVINO_FILES[0]).is_file() and (options.runner == "openvino" or not original)
    if exported or (text := text_config(config)) is None:
        return Checkpoint(name, path, config, from_hub=from_hub, exported_for="openvino" if exported else None)
    return Checkpoint(name, path, text, from_hub=from_hub, wrapper=config)


def _open_base(adapter: Adapter, options: LoadOptions) -> Checkpoint:
    """As in transformers, an adapter's name stands for the model that it names, with the adapter applied."""
    remedy = f"Give the model, and {adapter.name} as --peft_model."
    require(adapter.base, f"{adapter.name} is an adapter that does not name its model. {remedy}")
    base = user_path(str(adapter.base))
    require(
        not base.is_dir() or (base / "config.json").is_file(),
        f"{adapter.name} is an adapter for {base}, which has no config.json. {remedy}",
    )
    try:
        revision = None if base.is_dir() else adapter.base_revision
        return replace(open_checkpoint(str(adapter.base), options, revision=revision), adapter=adapter)
    except InputError as error:
        raise InputError(f"{adapter.name} is an adapter, and its model cannot be opened: {error} {remedy}") from None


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

    if checkpoint.gguf:
        return checkpoint
    if checkpoint.exported_for:  # its runner checks the files
        require(fetch(OPENVINO_FILES[1]), f"{checkpoint.name} lacks {OPENVINO_FILES[1]}. Export or copy it again.")
        return replace(checkpoint, weight_files=tuple(checkpoint.path / name for name in OPENVINO_FILES))
    named = getattr(checkpoint.wrapper or checkpoint.config, "transformers_weights", None)
    require(not named or Path(named).name == named, f"The config.json of {checkpoint.name} names weights elsewhere.")
    kinds = (named.removesuffix(".index.json"),) if named else _WEIGHT_FILES
    layouts = [_shards(checkpoint, name) for name in kinds]
    cached = [names for names in layouts if all((checkpoint.path / name).is_file() for name in names)]
    for names in cached or layouts:
        missing = next((name for name in names if not fetch(name)), None)
        if missing is None:
            files = tuple(checkpoint.path / name for name in names)
            StoredTensors(files)
            return replace(checkpoint, weight_files=files)
        require(len(names) == 1, f"{checkpoint.name} lacks {missing}, which its index lists. Copy the model again.")
    raise InputError(
        f"{checkpoint.name} has no weights: no {' and no '.join(kinds)}. Give a model saved with save_pretrained."
    )


def open_weights(checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> RenamedTensors:
    """The checkpoint's tensors by name, each read only when it is asked for. GGUF's are decoded to `dtype`."""
    if checkpoint.gguf:
        return ExpandedTensors(checkpoint.gguf.tensors, checkpoint.gguf.quantized, dtype)
    return ModelTensors(checkpoint.weight_files, checkpoint.config, wrapped=checkpoint.wrapper is not None)


def open_floats(checkpoint: Checkpoint, dtype: torch.dtype = torch.float32, checked: bool = False) -> RenamedTensors:
    """As `open_weights`, for transformers' classes. FP8 is expanded here, as they drop most kinds of scale.

    It looks at every tensor, unless an earlier call has `checked` them.
    """
    tensors = open_weights(checkpoint, dtype)
    settings = quantization_settings(checkpoint.config)
    if checkpoint.gguf or quantization_method(checkpoint.config) not in (None, *FP8_METHODS):
        return tensors
    joined = QuantizedTensors(tensors, settings)
    if not (joined.quantized or settings) or not (checked or joined.readable):
        return tensors
    if not checked and (bare := joined.without_scales()):
        raise InputError(f"{checkpoint.name} has {bare} in FP8, but not its scales. Copy the model again.")
    return ExpandedTensors(joined, True, dtype) if joined.quantized else tensors


def open_drafter_weights(checkpoint: Checkpoint) -> Mapping[str, torch.Tensor]:
    """Under their stored names. A GGUF file's MTP layer is decoded at once, since a plan asks for a stack often."""
    if checkpoint.gguf:
        return dict(ExpandedTensors(checkpoint.gguf.mtp, False, torch.bfloat16))
    return StoredTensors(checkpoint.weight_files)


def stored_names(checkpoint: Checkpoint) -> list[str] | None:
    """The names of its tensors, if they can be known without a download."""
    if checkpoint.gguf:
        return [*checkpoint.gguf.tensors, *checkpoint.gguf.mtp]
    for name in _WEIGHT_FILES:
        if (files := _shards(checkpoint, name)) != [name]:
            return list(json.loads((checkpoint.path / f"{name}.index.json").read_bytes())["weight_map"])
        if (checkpoint.path / files[0]).is_file():
            return list(StoredTensors([checkpoint.path / name]))
    return None


def is_plain(checkpoint: Checkpoint) -> bool:
    """Whether transformers makes of the folder just the model that `config` and `open_weights` describe."""
    return not (checkpoint.wrapper or checkpoint.has_stray_adapter) and open_floats(checkpoint).as_stored


def load_tokenizer(checkpoint: Checkpoint, options: LoadOptions) -> Any:
    trusted = options.trust_remote_code or options.trust_remote_code_tokenizer
    remedy, folder = "Save the model's tokenizer into the same folder.", checkpoint.tokenizer_folder
    own = checkpoint.gguf.tokenizer() if checkpoint.gguf and folder == checkpoint.path else None
    try:
        tokenizer = own or transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        tokenizer.chat_template = _chat_template(checkpoint, tokenizer.chat_template)
    except Exception as error:
        if "trust_remote_code" in str(error):
            remedy = "Pass --trust_remote_code_tokenizer if you trust its code."
        raise InputError(f"Cannot load the tokenizer of {checkpoint.name}: {first_line(error)} {remedy}") from None
    # With no tokenizer files, transformers 5 builds one that holds little but special tokens.
    require(tokenizer.encode("a b", add_special_tokens=False), f"{checkpoint.name} has no tokenizer. {remedy}")
    return tokenizer


def _chat_template(checkpoint: Checkpoint, own: Any) -> Any:
    """The tokenizer's `own`, unless an adapter brings only a template, or a wrapper keeps it with its processor."""
    folder = checkpoint.folder_of("chat_template.jinja")
    if folder not in (checkpoint.path, checkpoint.tokenizer_folder):
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    file = checkpoint.path / "chat_template.json"
    return own or (json.loads(file.read_bytes())["chat_template"] if file.is_file() and not checkpoint.gguf else None)


def share_a_tokenizer(first: Checkpoint, second: Checkpoint) -> bool:
    """True where the files show it, which is far quicker than loading both to compare them."""
    files = first.tokenizer_folder / "tokenizer.json", second.tokenizer_folder / "tokenizer.json"
    return not (first.gguf or second.gguf) and all(map(Path.is_file, files)) and filecmp.cmp(*files, shallow=False)


def load_generation_config(checkpoint: Checkpoint) -> Any:
    if (file := checkpoint.generation_config_file) is None:
        return transformers.GenerationConfig.from_model_config(checkpoint.wrapper or checkpoint.config)
    with refusing(f"Cannot read the generation_config.json of {checkpoint.name}", "Mend or remove it."):
        return transformers.GenerationConfig.from_pretrained(file.parent)


def _instead_of(folder: Path) -> str:
    if folder.name.startswith("models--") and (folder / "snapshots").is_dir():
        return f"It is a folder of the Hugging Face cache: give the name, {folder.name[8:].replace('--', '/')}."
    return "Give a model saved by transformers, or a GGUF file."


def _shards(checkpoint: Checkpoint, name: str) -> list[str]:
    index = checkpoint.path / f"{name}.index.json"
    if not index.is_file() or (checkpoint.path / name).is_file():
        return [name]
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if names and not any(Path(shard).is_absolute() or ".." in Path(shard).parts for shard in names):
            return names
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"{index} is not a list of this folder's shards. Copy the model again.")
