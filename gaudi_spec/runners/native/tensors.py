"""Finds the weights that a plan needs among a checkpoint's tensors, and checks their shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models import leftovers
from gaudi_spec.models.quantized.matrix import Grid, Matrix, Stack, Stored, join
from gaudi_spec.models.tensors import unexpanded
from gaudi_spec.runners.native.abi import CACHE_LINE, Format, round_up
from gaudi_spec.runners.native.build import load_library
from gaudi_spec.runners.native.levels import Levels
from gaudi_spec.runners.native.library import FORMATS

_GRIDS = {Grid.SYMMETRIC: Format.INT4, Grid.SHIFTED: Format.INT4_SHIFTED, Grid.TABLE: Format.INT4_CODED}
_FOUR_BITS = _GRIDS.values()
_STORED_FORMATS: dict[Grid | torch.dtype, Format] = dict([*FORMATS.items(), *_GRIDS.items(), (Grid.OTHER, Format.INT8)])
_HUGE = 1 << 27  # a matrix of more weights waits for its packing as halves
# The last is for a language model that was taken out of its wrapper and saved: transformers keeps the names.
_PREFIXES = (
    "model.",
    "",
    "transformer.",
    "gpt_neox.",
    "model.decoder.",
    "decoder.",
    "backbone.",
    "model.language_model.",
)
# transformers' name for a module, and the one that checkpoints may have instead
_SAVED_NAMES = {"lm_head.": "embed_out.", ".mlp.": ".block_sparse_moe.", ".g_proj.": ".gate_proj."}
_SAVED_NAMES |= {
    "_moe.experts.gate_up_proj": "_moe.input_linear.weight",
    "_moe.experts.down_proj": "_moe.output_linear.weight",
    "_moe.router.": "_moe.router.layer.",
}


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
        return round_up(_matrix_bytes(self.format, self.outputs, self.inputs), CACHE_LINE) if self.stacked else 0

    @property
    def nbytes(self) -> int:
        if self.stacked:
            return len(self.parts) * self.stride
        return _matrix_bytes(self.format, self.outputs, self.inputs) if self.inputs else 4 * self.outputs

    def unstacked(self) -> list[Weight]:
        return [Weight((part,), self.format) for part in self.parts] if self.stacked else [self]


@dataclass(frozen=True)
class BorrowedWeight(Weight):
    """The target's, in a drafter's plan. It is not packed again, and differs from the drafter's own of that name."""


class Tensors:
    """A subclass that chooses four-bit weights in its own way overrides `format_of` and `levels`."""

    stamp: object = None  # that of the checkpoint, if the tensors are just as it has them

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors, self.quantized = unexpanded(tensors)
        self._found: set[str] = set()

    def require_all_read(self, config: Any, model: str) -> None:
        """Once the plan is recorded. Another runner may know what is left."""
        left = self._tensors.keys() - self._found
        if unread := leftovers.unexplained(left, config, self._tensors):
            raise UnsupportedError(f"The native runner has no place for the tensor {unread[0]} of {model}.")

    def format_of(self, part: Part, asked: Format | None) -> Format:
        """What a matrix is packed in. One of four bits keeps its levels, whatever the plan asks for."""
        source = self._source(part)
        own = _STORED_FORMATS[source.storage if isinstance(source, Matrix) else source.dtype]
        return own if asked is None or own in _FOUR_BITS else asked

    def levels(self, weight: Weight) -> Levels | None:
        """The codes of an unstacked matrix, in its format. With none, the kernels quantize what `read` gives."""
        sources = {part: source for part in weight.parts if isinstance(source := self._source(part), Matrix)}
        own = {_STORED_FORMATS[sources[part].storage] if part in sources else None for part in weight.parts}
        if weight.format not in _FOUR_BITS or own != {weight.format}:
            return None
        codes = join([sources[part].codes(_rows(part)) for part in weight.parts])
        return Levels(*codes, table=sources[weight.parts[0]].table)

    def matrix(self, parts: Sequence[Part], asked: Format | None, *, stacked: bool = False) -> Weight:
        """Parts of different kinds are widened."""
        kinds = {self.kind_of(part, asked) for part in {part.name: part for part in parts}.values()}
        wider = Format.INT8 if all(format.quantized for format, _ in kinds) else Format.F32
        return Weight(tuple(parts), kinds.pop()[0] if len(kinds) == 1 else wider, stacked=stacked)

    def kind_of(self, part: Part, asked: Format | None) -> tuple[Format, Sequence[float] | None]:
        """Parts can share a matrix if they have the same format and the same table of levels."""
        format = self.format_of(part, asked)
        return format, getattr(self._source(part), "table", None) if format == Format.INT4_CODED else None

    def vector(self, parts: Sequence[Part], plus: float = 0.0) -> Weight:
        return Weight(self.matrix(parts, None).parts, Format.F32, plus)

    def read(self, weight: Weight) -> torch.Tensor:
        """[outputs, inputs] or [outputs]; a view of the checkpoint where there is one part, in floats."""
        dtype = next((dtype for dtype, format in FORMATS.items() if format == weight.format), None)
        dtype = dtype or (torch.float16 if weight.outputs * weight.inputs > _HUGE else torch.float32)
        pieces = [self._read(part, dtype) for part in weight.parts]
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return whole.float() if weight.format == Format.F32 else whole

    def table(self, name: str, width: int) -> torch.Tensor | Matrix:
        """A matrix of any number of rows, as it is stored."""
        stored = self._find(name)
        return self._source(Part(name, (*(() if stored is None else stored.shape[:1]), width)))

    def integers(self, name: str, size: int) -> np.ndarray:
        stored = self._find(name)
        if not (isinstance(stored, torch.Tensor) and stored.dtype == torch.int64 and stored.shape == (size,)):
            raise UnsupportedError(f"The native runner finds no tensor {name} of {size} whole numbers.")
        return np.array(stored.tolist(), np.int64)

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def differ(self, optional: str, name: str) -> bool:
        """Whether the first tensor exists and is not a copy of the second."""
        first, second = self._find(optional), self._find(name)
        if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
            return first is not None
        return first.data_ptr() != second.data_ptr() and not torch.equal(first, second)

    def _find(self, name: str) -> Stored | None:
        spellings = (name, *(name.replace(ours, saved) for ours, saved in _SAVED_NAMES.items() if ours in name))
        names = (prefix + spelling for spelling in spellings for prefix in _PREFIXES)
        if found := next((name for name in names if name in self._tensors), None):
            self._found.add(found)
            return self._tensors[found]
        return None

    def _read(self, part: Part, dtype: torch.dtype) -> torch.Tensor:
        """A stored matrix is decoded to `dtype`, and a tensor keeps its own."""
        if isinstance(source := self._source(part), Matrix):
            return source.floats(_rows(part), dtype)
        rows = slice(part.rows.start, part.rows.stop, part.rows.step) if part.rows else slice(None)
        tensor = source[tuple(slice(None) if i is None else i for i in part.pick)]
        return (tensor.T if part.transposed else tensor)[rows]

    def _source(self, part: Part) -> torch.Tensor | Matrix:
        """The whole tensor, or the one matrix that the part has rows of."""
        name, stored = part.name, self._find(part.name)
        if stored is None:
            raise UnsupportedError(f"The native runner finds no tensor {name} among the model's weights.")
        if isinstance(stored, torch.Tensor):
            if stored.dtype not in FORMATS or stored.device.type != "cpu" or stored.layout != torch.strided:
                raise UnsupportedError(f"The native runner cannot read {name}: {stored.dtype} on {stored.device}.")
            if type(stored) not in (torch.Tensor, torch.nn.Parameter):
                raise UnsupportedError(f"The native runner cannot read {name}, a {type(stored).__name__}.")
        elif part.transposed != (isinstance(stored, Stack) and stored.inputs_first):
            raise UnsupportedError(f"The native runner cannot read {name}, which is both quantized and transposed.")
        if stored.shape != part.shape:
            raise UnsupportedError(f"The tensor {name} is {tuple(stored.shape)}, but the config implies {part.shape}.")
        if isinstance(stored, Stack):
            return stored.matrix(part.pick[0] or 0)
        return stored if isinstance(stored, Matrix) else stored.detach()


def _rows(part: Part) -> torch.Tensor:
    rows = part.rows or range(part.size[0])
    return torch.arange(rows.start, rows.stop, rows.step)


@cache
def _matrix_bytes(format: Format, outputs: int, inputs: int) -> int:
    return load_library().matrix_bytes(format, outputs, inputs)
