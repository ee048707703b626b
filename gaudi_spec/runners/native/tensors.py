"""Finds the weights that a plan needs among a checkpoint's tensors, and checks their shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

import torch

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models.expansion import FP8, MXFP4_BLOCK, expand_fp8, expand_mxfp4, scale_grid
from gaudi_spec.runners.native.abi import CACHE_LINE, Format, round_up

if TYPE_CHECKING:
    from gaudi_spec.runners.native.levels import Levels

FORMATS = {torch.float32: Format.F32, torch.float16: Format.F16, torch.bfloat16: Format.BF16}
# The last is for a language model that was taken out of its wrapper and saved: transformers keeps the names.
_PREFIXES = ("model.", "", "transformer.", "gpt_neox.", "model.decoder.", "decoder.", "model.language_model.")
# transformers' name for a module, and the one that checkpoints may have instead
_SAVED_NAMES = {"lm_head.": "embed_out.", ".mlp.": ".block_sparse_moe.", ".g_proj.": ".gate_proj."}


class Part(NamedTuple):
    """Rows of one tensor."""

    name: str
    shape: tuple[int, ...]  # as it is stored
    rows: range | None = None  # None: all
    transposed: bool = False  # it is stored inputs first
    pick: tuple[int | None, ...] = ()  # an index for each dimension that is dropped, such as the expert's

    @property
    def size(self) -> list[int]:
        """[outputs, inputs], or [outputs] for a vector."""
        kept = [size for size, index in zip_longest(self.shape, self.pick) if index is None]
        outputs, *inputs = kept[::-1] if self.transposed else kept
        return [len(self.rows) if self.rows else outputs, *inputs]


@dataclass(frozen=True)
class Weight:
    """A matrix to be packed, or a vector of floats, made of its parts' rows in order."""

    parts: tuple[Part, ...]
    format: Format
    plus: float = 0.0
    stacked: bool = False  # each part is one expert's matrix, and is packed by itself

    @property
    def outputs(self) -> int:
        return sum(part.size[0] for part in self.parts[: 1 if self.stacked else None])

    @property
    def inputs(self) -> int:
        """0 for a vector."""
        return sum(self.parts[0].size[1:])

    @property
    def stride(self) -> int:
        """The bytes from one matrix of a stack to the next."""
        return round_up(self.format.matrix_bytes(self.outputs, self.inputs), CACHE_LINE) if self.stacked else 0

    @property
    def nbytes(self) -> int:
        if self.stacked:
            return len(self.parts) * self.stride
        return self.format.matrix_bytes(self.outputs, self.inputs) if self.inputs else 4 * self.outputs

    def unstacked(self) -> list[Weight]:
        return [Weight((part,), self.format) for part in self.parts] if self.stacked else [self]


@dataclass(frozen=True)
class Borrowed(Weight):
    """The target's, in a drafter's plan. It is not packed again, and differs from the drafter's own of that name."""


class Tensors:
    """A subclass that chooses four-bit weights in its own way overrides `format_of` and `levels`."""

    quantized = False  # the checkpoint is, already

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def format_of(self, part: Part, asked: Format | None) -> Format:
        """What a matrix is packed in, if the plan asks for that format, or for the tensor's own."""
        own = self._format(part)
        return asked or own

    def levels(self, weight: Weight) -> Levels | None:
        """The codes of an unstacked matrix, in its format. With none, the kernels quantize what `read` gives."""
        return None

    def matrix(self, parts: Sequence[Part], asked: Format | None, *, stacked: bool = False) -> Weight:
        """Parts whose formats differ are widened."""
        formats = {self.format_of(part, asked) for part in {part.name: part for part in parts}.values()}
        wider = Format.INT8 if all(format.quantized for format in formats) else Format.F32
        return Weight(tuple(parts), formats.pop() if len(formats) == 1 else wider, stacked=stacked)

    def vector(self, parts: Sequence[Part], plus: float = 0.0) -> Weight:
        return Weight(self.matrix(parts, None).parts, Format.F32, plus)

    def read(self, weight: Weight) -> torch.Tensor:
        """[outputs, inputs] or [outputs]; a view of the checkpoint where there is one part."""
        pieces = [self._read(part) for part in weight.parts]
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return whole.float() if weight.format == Format.F32 else whole

    def has(self, name: str) -> bool:
        return self._find(name) is not None or self._is_mxfp4(name)

    def differ(self, optional: str, name: str) -> bool:
        """Whether the first tensor exists and is not a copy of the second."""
        first, second = self._find(optional), self._find(name)
        if first is None or second is None:
            return first is not None
        return first.data_ptr() != second.data_ptr() and not torch.equal(first, second)

    def _find(self, name: str) -> torch.Tensor | None:
        spellings = (name, *(name.replace(ours, saved) for ours, saved in _SAVED_NAMES.items() if ours in name))
        names = (prefix + spelling for spelling in spellings for prefix in _PREFIXES)
        return next((self._tensors[name] for name in names if name in self._tensors), None)

    def _is_mxfp4(self, name: str) -> bool:
        return self._find(f"{name}_blocks") is not None

    def _format(self, part: Part) -> Format:
        if self._is_mxfp4(part.name):
            self._mxfp4(part)
            return Format.BF16
        if self._fp8(part):
            return Format.F32
        return FORMATS[self._checked(part.name, part.shape).dtype]

    def _read(self, part: Part) -> torch.Tensor:
        rows = slice(part.rows.start, part.rows.stop, part.rows.step) if part.rows else slice(None)
        if self._is_mxfp4(part.name):
            return expand_mxfp4(*(tensor[part.pick][rows] for tensor in self._mxfp4(part)))
        if fp8 := self._fp8(part):
            levels, scales = fp8
            return expand_fp8(levels[part.pick], scales[part.pick], rows)
        tensor = self._checked(part.name, part.shape)[tuple(slice(None) if i is None else i for i in part.pick)]
        return (tensor.T if part.transposed else tensor)[rows]

    def _mxfp4(self, part: Part) -> tuple[torch.Tensor, torch.Tensor]:
        """gpt-oss's experts as they are published, which is outputs first: the levels and the exponents."""
        experts, inputs, outputs = part.shape
        shape = (experts, outputs, round_up(inputs, MXFP4_BLOCK) // MXFP4_BLOCK)
        levels = self._checked(f"{part.name}_blocks", (*shape, inputs // shape[-1] // 2), (torch.uint8,))
        return levels, self._checked(f"{part.name}_scales", shape, (torch.uint8,))

    def _fp8(self, part: Part) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The levels and the grid of scales, if the part has those."""
        scales = self._find(name := f"{part.name}_scale_inv")
        if scales is None:
            return None
        levels = self._checked(part.name, part.shape, FP8)
        scales = self._checked(name, scales.shape)
        if part.transposed or (grid := scale_grid(levels, scales)) is None:
            raise UnsupportedError(f"The native runner cannot read {part.name}: its scales are {tuple(scales.shape)}.")
        return levels, grid

    def _checked(self, name: str, shape: tuple[int, ...], dtypes: Sequence[torch.dtype] = (*FORMATS,)) -> torch.Tensor:
        tensor = self._find(name)
        if tensor is None:
            raise UnsupportedError(f"The native runner finds no tensor {name} among the model's weights.")
        if tensor.dtype not in dtypes or tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise UnsupportedError(f"The native runner cannot read {name}: {tensor.dtype} on {tensor.device}.")
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UnsupportedError(f"The native runner cannot read {name}, a {type(tensor).__name__}.")
        if tensor.shape != shape:
            raise UnsupportedError(f"The tensor {name} is {tuple(tensor.shape)}, but the config implies {shape}.")
        return tensor.detach()
