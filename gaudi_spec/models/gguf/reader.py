"""The metadata and the mapped tensors of a GGUF file, checked to be whole."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from gaudi_spec.errors import InputError, first_line, require
from gaudi_spec.models.gguf.blocks import BlockMatrix

AGAIN = "Delete it, then download or copy it again."
_MAX_ARRAY = 1 << 24
_LENGTH, _ARRAY = struct.Struct("<Q"), struct.Struct("<IQ")


class _Reader(gguf.GGUFReader):
    """gguf 0.19 reads on past the end of a file, and takes half a minute to make a view of each token and merge."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError("it ends too soon")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = self.data.data, orig_offs + _ARRAY.size
        kind, count = _ARRAY.unpack_from(data, orig_offs)
        if count > _MAX_ARRAY:
            raise ValueError(f"it has a list of {count} items")
        types = [GGUFValueType.ARRAY, GGUFValueType(kind)]
        if kind != GGUFValueType.STRING:
            numbers = self._get(at, self.gguf_scalar_to_np[kind], count)
            return _ARRAY.size + numbers.nbytes, [numbers], [0], types
        strings = []
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            strings.append(data[start:at])
        return at - orig_offs, strings, range(count), types


def read(files: Sequence[Path]) -> tuple[dict[str, Any], dict[str, BlockMatrix]]:
    """The first part's metadata, and the tensors of all."""
    parts = [_read_file(file) for file in files]
    metadata, tensors = parts[0][0], {name: tensor for _, own in parts for name, tensor in own.items()}
    count = metadata.get("split.count") or 1
    require(
        count == len(files),
        f"{files[0]} is one of {count} parts. Keep them in one folder, under names that end like -00001-of-00002.gguf.",
    )
    in_order = all(own.get("split.no", index) == index for index, (own, _) in enumerate(parts))
    require(
        in_order and (count == 1 or metadata.get("split.tensors.count") == len(tensors)),
        f"The parts of {files[0]} do not belong together. Download or copy them all again.",
    )
    return metadata, tensors


def _read_file(file: Path) -> tuple[dict[str, Any], dict[str, BlockMatrix]]:
    _check_start(file)
    try:
        with np.errstate(over="raise"):
            reader = _Reader(file)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
        end = reader.data_offset
        for tensor in reader.tensors:  # llama.cpp asks the same, and it shows up a wrong type, shape or offset
            if not 0 <= tensor.data_offset - end < reader.alignment or not tensor.n_elements:
                raise ValueError(f"the tensor {tensor.name} is out of place")
            end = tensor.data_offset + tensor.n_bytes
    except OSError as error:
        raise InputError(f"Cannot map {file}: {error.strerror}. Raise the memory limit, or copy the file.") from None
    except (ArithmeticError, EOFError, LookupError, TypeError, ValueError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise _unknown_type(file, "an unknown") from None
        reason = "it ends too soon." if isinstance(error, struct.error) else first_line(error)
        raise InputError(f"{file} is truncated or damaged: {reason} {AGAIN}") from None
    tensors = {tensor.name: BlockMatrix.of(tensor) for tensor in reader.tensors}
    for kind, sample in {tensor.kind: tensor for tensor in tensors.values()}.items():
        if not sample.readable:
            raise _unknown_type(file, f"the {kind.name}")
    return metadata, tensors


def _check_start(file: Path) -> None:
    try:
        with file.open("rb") as stream:
            start = stream.read(32)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Download or copy it again.") from None
    require(
        not start.startswith(b"version https://git-lfs"),
        f"{file} is a Git LFS pointer, not the model. Run `git lfs pull`, or give the Hub name.",
    )
    require(start.startswith(b"GGUF"), f"{file} is not a GGUF file: it does not begin as one. {AGAIN}")
    require(
        start[4:8] in (b"\2\0\0\0", b"\3\0\0\0"),
        f"{file} is damaged, big-endian, or of another version of GGUF than 2 and 3. Take a recent file.",
    )


def _unknown_type(file: Path, which: str) -> InputError:
    return InputError(
        f"{file} has tensors of {which} type, which the gguf package cannot decode. "
        "Take another quantization, such as Q4_K_M or Q8_0, or upgrade that package."
    )
