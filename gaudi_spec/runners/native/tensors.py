"""Finds the weights that a plan needs among a checkpoint's tensors, and checks their shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.runners.native.abi import Format

FORMATS = {torch.float32: Format.F32, torch.float16: Format.F16, torch.bfloat16: Format.BF16}
_PREFIXES = (
    *("model.", "", "transformer.", "gpt_neox.", "model.decoder.", "decoder."),
    *("language_model.model.", "model.language_model.", "language_model."),
)
_OLD_NAMES = {"lm_head.weight": "embed_out.weight"}


class Part(NamedTuple):
    """Rows of one tensor."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor, outputs first
    rows: range | None = None  # None: all
    transposed: bool = False  # it is stored inputs first


@dataclass(frozen=True)
class Weight:
    """A matrix to be packed, or a vector of floats, made of its parts' rows in order."""

    parts: tuple[Part, ...]
    format: Format
    plus: float = 0.0

    @property
    def outputs(self) -> int:
        return sum(len(part.rows) if part.rows else part.shape[0] for part in self.parts)

    @property
    def inputs(self) -> int:
        """0 for a vector."""
        return sum(self.parts[0].shape[1:])

    @property
    def nbytes(self) -> int:
        return self.format.matrix_bytes(self.outputs, self.inputs) if self.inputs else 4 * self.outputs


class Tensors:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def matrix(self, parts: Sequence[Part], format: Format | None) -> Weight:
        """With no format, the tensors keep their own."""
        own = {FORMATS[self._read(part).dtype] for part in parts}
        return Weight(tuple(parts), format or (own.pop() if len(own) == 1 else Format.F32))

    def vector(self, parts: Sequence[Part], plus: float = 0.0) -> Weight:
        return Weight(self.matrix(parts, None).parts, Format.F32, plus)

    def read(self, weight: Weight) -> torch.Tensor:
        """[outputs, inputs] or [outputs]; a view of the checkpoint where there is one part."""
        pieces = [self._read(part) for part in weight.parts]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def differ(self, optional: str, name: str) -> bool:
        """Whether the first tensor exists and is not a copy of the second."""
        first, second = self._find(optional), self._find(name)
        if first is None or second is None:
            return first is not None
        return first.data_ptr() != second.data_ptr() and not torch.equal(first, second)

    def _find(self, name: str) -> torch.Tensor | None:
        names = (*(prefix + name for prefix in _PREFIXES), _OLD_NAMES.get(name, name))
        return next((self._tensors[name] for name in names if name in self._tensors), None)

    def _read(self, part: Part) -> torch.Tensor:
        tensor = self._find(part.name)
        if tensor is None:
            raise UnsupportedError(f"The native runner finds no tensor {part.name} among the model's weights.")
        if tensor.dtype not in FORMATS or tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise UnsupportedError(f"The native runner cannot read {part.name}: {tensor.dtype} on {tensor.device}.")
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UnsupportedError(f"The native runner cannot read {part.name}, a {type(tensor).__name__}.")
        shape = part.shape[::-1] if part.transposed else part.shape
        if tensor.shape != shape:
            raise UnsupportedError(f"The tensor {part.name} is {tuple(tensor.shape)}, but the config implies {shape}.")
        tensor = tensor.detach().T if part.transposed else tensor.detach()
        return tensor[part.rows.start : part.rows.stop] if part.rows else tensor
