"""Which GGUF files a model's name stands for: a file, or a folder or Hub repository with an optional `:quant`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from gaudi_spec.errors import InputError, require
from gaudi_spec.host.files import user_path

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|^mtp-|(^|[-.])imatrix\.gguf$|^\.", re.IGNORECASE)  # published beside a model
_USUAL = "Q4_K_M"  # llama.cpp's choice too


def is_gguf(path: Path) -> bool:
    """Ollama's blobs have no suffix."""
    if path.suffix.lower() == ".gguf":
        return True
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def split_quant(name: str) -> tuple[str, str | None]:
    source, _, quant = name.rpartition(":")
    return (source, quant) if source and quant and not os.path.exists(user_path(name)) else (name, None)


def in_folder(folder: Path) -> list[str]:
    """Large models have a subfolder for each quantization."""
    files = (file for pattern in ("*.[gG][gG][uU][fF]", "*/*-of-*.gguf") for file in folder.glob(pattern))
    return [file.relative_to(folder).as_posix() for file in files]


def choose(source: str, files: Iterable[str], quant: str | None) -> str | None:
    """The model's file, or its first part. None if there is no GGUF at all, and none was asked for."""
    named = (file for file in files if file.lower().endswith(".gguf"))
    models = sorted({parts(file)[0] for file in named if not _COMPANION.search(PurePosixPath(file).name)})
    require(models or not quant, f"{source} has no GGUF files. Drop :{quant}.")
    if not quant and len(models) < 2:
        return next(iter(models), None)
    wanted = re.escape(_PART.sub("", quant or _USUAL).lower().removesuffix(".gguf"))
    for before in ("(.*/)?", ".*[-._]"):  # a whole name, and then an ending
        fitting = [file for file in models if re.fullmatch(rf"{before}{wanted}\.gguf", _PART.sub("", file).lower())]
        if len(fitting) == 1:
            return fitting[0]
    choices = fitting or models
    problem = f"has {'several' if fitting else 'no'} {quant} files" if quant else "has several GGUF files"
    raise InputError(f"{source} {problem}. Name one, as in {source}:{choices[0]}. It has {', '.join(choices[:40])}.")


def parts(file: str) -> list[str]:
    """All the files of a split model, given any of them."""
    if not (match := _PART.search(file)) or not int(match[2]):
        return [file]
    return [_PART.sub(f"-{index:05}-of-{match[2]}", file) for index in range(1, int(match[2]) + 1)]
