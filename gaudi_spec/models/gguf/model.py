"""All that a GGUF file holds, checked before any weight is read."""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from gaudi_spec.errors import InputError, first_line, require
from gaudi_spec.models.gguf import ollama
from gaudi_spec.models.gguf.config import Keys, Unsupported, read_settings
from gaudi_spec.models.gguf.reader import AGAIN, read
from gaudi_spec.models.gguf.tensors import restore
from gaudi_spec.models.gguf.tokenizer import Vocabulary
from gaudi_spec.models.quantized.matrix import Grid

_log = logging.getLogger(__name__)


class GgufModel:
    def __init__(self, files: Sequence[Path]) -> None:
        self._file = files[0]
        metadata, stored = read(files)
        with plain_errors(self._file):
            drafts = is_drafter(metadata, stored)
        require(not drafts, f"{files[0]} is a trained drafter. Give its target, and it as --assistant_model.")
        with plain_errors(self._file):
            if (kind := metadata.get("general.type", "model")) != "model":
                raise Unsupported(f"no model, but an {kind!s:.40}")
            if any(key.startswith("prism.hadamard") for key in metadata):
                raise Unsupported("weights that are rotated")
            metadata, stored = ollama.translate(metadata, stored)
            key = Keys(metadata, stored)
            settings, self._vocabulary = read_settings(key), Vocabulary(metadata)
            if settings["model_type"] not in transformers.CONFIG_MAPPING:
                raise Unsupported(f"a {settings['model_type']} model, which needs a newer transformers")
            if len(self._vocabulary.tokens) > settings["vocab_size"]:
                raise ValueError("it has more tokens than embeddings")
            ids = {"bos_token_id": self._vocabulary.bos, "eos_token_id": self._vocabulary.ends or None}
            mtp = {"mtp_num_hidden_layers": layers} if (layers := key("nextn_predict_layers", 0)) else {}
            self._settings = settings | ids | mtp | {"pad_token_id": None}
            self.tensors = restore(key.architecture, stored, self.config())
        self.mtp = {name: self.tensors.pop(name) for name in list(self.tensors) if name.startswith("mtp.")}
        self.quantized = any(isinstance(tensor.storage, Grid) for tensor in stored.values())
        if unread := key.unread():
            _log.warning("%s has settings that are not read, such as %r, so it may answer badly.", files[0], unread[0])

    def config(self) -> Any:
        """A new one each time."""
        return transformers.AutoConfig.for_model(**copy.deepcopy(self._settings))

    def tokenizer(self) -> Any:
        with plain_errors(self._file):
            return self._vocabulary.tokenizer()


def is_drafter(metadata: Mapping[str, Any], tensors: Collection[str]) -> bool:
    only_mtp = "blk.0.attn_norm.weight" not in tensors and any(".nextn." in name for name in tensors)
    return only_mtp or metadata["general.architecture"] in ("eagle3", "dflash", "gemma4-assistant")


@contextmanager
def plain_errors(file: Path) -> Iterator[None]:
    """A damaged value may trip up transformers or tokenizers in any way."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Unsupported as error:
        raise InputError(f"{file} has {error}. Give the model that it was made from.") from None
    except Exception as error:
        reason = f"it lacks {error}." if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{file} is damaged: {reason} {AGAIN}") from None
