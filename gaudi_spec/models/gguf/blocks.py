"""A GGUF tensor, decoded by the gguf package, and matrices made of the rows of such tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import quants
from torch import Tensor

from gaudi_spec.models.quantized.matrix import GROUP, Codes, Grid, Matrix, in_whole_groups, join

_FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_INTEGERS = {Kind.I32: torch.int32, Kind.I64: torch.int64}  # of a drafter's table of tokens
# A block of these ends in its codes, in runs of so many bytes: first their lower halves, and then the upper ones.
_FOUR_BITS = {
    Kind.Q4_0: (16, Grid.SYMMETRIC, None),
    Kind.Q4_1: (16, Grid.SHIFTED, None),
    Kind.Q4_K: (32, Grid.SHIFTED, None),
    Kind.IQ4_NL: (16, Grid.TABLE, quants.IQ4_NL.kvalues),
    Kind.IQ4_XS: (16, Grid.TABLE, quants.IQ4_NL.kvalues),
    Kind.MXFP4: (16, Grid.TABLE, quants.MXFP4.kvalues),
}


@dataclass(eq=False)
class BlockMatrix(Matrix):
    """Indexing a stack gives an expert's matrix."""

    data: np.ndarray  # bytes: [..., rows, the bytes of a row]
    kind: Kind
    factor: np.ndarray | None = None  # of all the weights, or of each expert's

    def __post_init__(self) -> None:
        self.shape = gguf.quant_shape_from_byte_shape(self.data.shape, self.kind)  # type: ignore[assignment]
        self._run, grid, self.table = _FOUR_BITS.get(self.kind, (0, Grid.OTHER, None))
        self.storage = _FLOATS.get(self.kind, grid)

    @classmethod
    def of(cls, tensor: gguf.ReaderTensor) -> BlockMatrix:
        return cls(np.atleast_1d(tensor.data).view(np.uint8), tensor.tensor_type)

    def __getitem__(self, index: object) -> BlockMatrix:
        factor = self.factor[index] if self.factor is not None and self.factor.ndim else self.factor  # type: ignore[call-overload]
        return replace(self, data=self.data[index], factor=factor)  # type: ignore[call-overload]

    @property
    def readable(self) -> bool:
        try:
            self._decode(np.zeros((1, gguf.GGML_QUANT_SIZES[self.kind][1]), np.uint8))
        except NotImplementedError:
            return False
        return True

    def whole(self) -> Tensor:
        return self._decode(self.data.copy())

    def _floats(self, rows: Tensor) -> Tensor:
        return self._decode(self.data[rows.numpy()])

    def _codes(self, rows: Tensor) -> Codes:
        """The steps and shifts are what the package makes of the same blocks with the codes 0 and 15 in turn."""
        weights, size = gguf.GGML_QUANT_SIZES[self.kind]
        blocks = self.data[rows.numpy()].reshape(len(rows), -1, size)
        pairs = blocks[..., -weights // 2 :]
        runs = pairs.reshape(len(rows), -1, 1, self._run)
        codes = torch.from_numpy(np.concatenate([runs & 15, runs >> 4], axis=2)).flatten(1)
        pairs[...] = np.resize(np.array([0, 255], np.uint8), weights // 2)
        ends = self._decode(blocks.reshape(len(rows), -1))
        first, last, table = ends[:, ::GROUP], ends[:, 1::GROUP], self.table or range(16)
        steps = (last - first) / (table[15] - table[0])
        return Codes(codes, steps, first + 8 * steps if self.storage == Grid.SHIFTED else None)

    def _decode(self, data: np.ndarray) -> Tensor:
        weights = self._unscaled(data)
        return weights if self.factor is None else weights * torch.tensor(self.factor)[..., None, None]

    def _unscaled(self, data: np.ndarray) -> Tensor:
        if self.kind in _INTEGERS:
            return torch.from_numpy(data).view(_INTEGERS[self.kind]).long()
        if self.kind in _FLOATS:
            return torch.from_numpy(data).view(_FLOATS[self.kind]).float()
        with np.errstate(all="ignore"):  # a NaN among the weights is reported where it reaches the logits
            return torch.from_numpy(quants.dequantize(data, self.kind))


class Rearranged(Matrix):
    """The rows of matrices of one shape, counted through all of them, and their columns, in another order."""

    def __init__(self, matrices: Sequence[Matrix], rows: Tensor | None = None, columns: Tensor | None = None) -> None:
        first = matrices[0]
        self.shape = (len(matrices) * first.shape[0], first.shape[1])
        self._matrices, self._columns = matrices, columns
        self._rows = torch.arange(self.shape[0]) if rows is None else rows
        self.storage, self.table = first.storage, first.table
        if any((one.storage, one.table) != (first.storage, first.table) for one in matrices):
            self.storage = Grid.OTHER if all(isinstance(one.storage, Grid) for one in matrices) else torch.float32
        if columns is not None and isinstance(self.storage, Grid) and not in_whole_groups(columns // GROUP):
            self.storage = Grid.OTHER

    def _floats(self, rows: Tensor) -> Tensor:
        pieces, order = self._gather(rows, lambda matrix, own: matrix.floats(own))
        weights = torch.cat(pieces)[order]
        return weights if self._columns is None else weights[:, self._columns]

    def _codes(self, rows: Tensor) -> Codes:
        pieces, order = self._gather(rows, lambda matrix, own: matrix.codes(own))
        codes, *by_group = (tensor[order] for tensor in join(pieces) if tensor is not None)
        if self._columns is None:
            return Codes(codes, *by_group)
        return Codes(codes[:, self._columns], *(tensor[:, self._columns[::GROUP] // GROUP] for tensor in by_group))

    def _gather(self, rows: Tensor, read: Callable[[Matrix, Tensor], object]) -> tuple[list, Tensor]:
        """What each matrix has of the rows, and the order that puts those in their places."""
        wanted, size = self._rows[rows], self._matrices[0].shape[0]
        owners = wanted // size
        pieces = [read(self._matrices[owner], wanted[owners == owner] % size) for owner in owners.unique().tolist()]
        return pieces, owners.argsort(stable=True).argsort()
