"""Which GGUF files a model's name stands for: a file, or a folder or Hub repository with an optional `:quant`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from gaudi_spec.errors import InputError, require
from gaudi_spec.host.files import user_path

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|(^|[-.])imatrix\.gguf$|^\.", re.IGNORECASE)  # published beside a model
_DRAFTERS = ("mtp-", "dspark-", "dflash-", "eagle3-")  # as llama.cpp names them, in our order of choice
_QUANT = re.compile(r"([-._](ud|i1|[it]?q\d\w*|b?f16|f32|(mx|nv)fp4\w*))*\.gguf$")
_USUAL = "Q4_K_M"  # llama.cpp's choice too
_FILES = "*.[gG][gG][uU][fF]"
_NAMELESS = ("model", "ggml-model")  # what converters call any model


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
    files = (file for pattern in (_FILES, "*/*-of-*.gguf") for file in folder.glob(pattern))
    return [file.relative_to(folder).as_posix() for file in files]


def choose(source: str, files: Iterable[str], quant: str | None) -> str | None:
    """The model's file, or its first part. None if there is no GGUF at all, and none was asked for."""
    listed = _first_parts(files)
    if named := [file for file in listed if quant and file.lower() == quant.lower()]:
        return named[0]
    models = [file for file in listed if not _name(file).startswith(_DRAFTERS)] or listed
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


def drafters_beside(model: str, files: Iterable[str]) -> list[str]:
    """The files that are named after this model with a drafter's prefix, best first. Their quantization may differ."""
    listed = sorted(_first_parts(files), key=lambda file: "q8_0" not in _name(file))
    return [file for prefix in _DRAFTERS for file in listed if _stem(file) == prefix + _stem(model)]


def drafters_near(model: Path) -> list[str]:
    """Nearest first: in the model's folder, below it and above it. A quantization's folder has its neighbours too."""
    folder, stem = Path(os.path.abspath(model.parent)), _stem(model.name)
    places = [(folder, _FILES), (folder, f"*/{_FILES}"), (folder.parent, _FILES)]
    rest = _stem(f"-{folder.name}.gguf")[1:]
    if rest in ("", stem) and rest != folder.name.lower():  # it is named as Q8_0 or NAME-Q8_0
        places.append((folder.parent, f"*/{_FILES}"))
    elif stem in _NAMELESS:
        del places[1:]
    found = (drafters_beside(model.name, map(str, root.glob(pattern))) for root, pattern in places)
    return list(dict.fromkeys(file for files in found for file in files))


def _first_parts(files: Iterable[str]) -> list[str]:
    return sorted(
        {parts(file)[0] for file in files if _name(file).endswith(".gguf") and not _COMPANION.search(_name(file))}
    )


def _name(file: str) -> str:
    return PurePosixPath(file).name.lower()


def _stem(file: str) -> str:
    return _QUANT.sub("", _PART.sub("", _name(file)))


def parts(file: str) -> list[str]:
    """All the files of a split model, given any of them."""
    if not (match := _PART.search(file)) or not int(match[2]):
        return [file]
    return [_PART.sub(f"-{index:05}-of-{match[2]}", file) for index in range(1, int(match[2]) + 1)]
