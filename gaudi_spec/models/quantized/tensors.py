"""A checkpoint's tensors, in which those that make up a quantized matrix have become one, under that matrix's name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models.quantized import schemes
from gaudi_spec.models.quantized.matrix import Stored
from gaudi_spec.models.quantized.schemes import Module, Settings

Reader = Callable[[Module, Settings], Stored]


class _Scheme(NamedTuple):
    marks: tuple[str, ...]  # the endings that tell a matrix of this scheme
    ending: str  # what the matrix's own name has in the place of those suffixes
    suffixes: tuple[str, ...]  # of all the tensors that the reader takes in
    reader: Reader


_PACKED = ("qweight", "qzeros", "scales")
_COMPRESSED = ("packed", "scale", "shape", "zero_point", "g_idx", "global_scale")
_SCHEMES: dict[str | None, list[_Scheme]] = {
    "gptq": [_Scheme(("qweight",), "weight", (*_PACKED, "g_idx"), schemes.gptq)],
    "awq": [_Scheme(("qweight",), "weight", _PACKED, schemes.awq)],
    "compressed-tensors": [
        _Scheme(
            ("weight_packed", "weight_scale"),
            "weight",
            tuple(f"weight_{one}" for one in _COMPRESSED),
            schemes.compressed,
        )
    ],
}
_UNANNOUNCED = [
    _Scheme(("_scale_inv", "weight_scale"), "", ("_scale_inv", "_scale"), schemes.fp8),
    _Scheme(("_blocks",), "", ("_blocks", "_scales"), schemes.mxfp4),
]


class QuantizedTensors(Mapping[str, Stored]):
    """With no `settings`, only FP8 and MXFP4 are recognised: loading a model rearranges the other methods' tensors."""

    def __init__(self, tensors: Mapping[str, Tensor], settings: Settings | None = None) -> None:
        self._tensors, self._settings = tensors, settings or {}
        self._matrices: dict[str, tuple[str, Reader]] = {}
        taken = set()
        for scheme in _SCHEMES.get(self._settings.get("quant_method"), _UNANNOUNCED):
            for name in (name for name in tensors if name.endswith(scheme.marks)):
                prefix = name.removesuffix(next(filter(name.endswith, scheme.suffixes)))
                self._matrices[prefix + scheme.ending] = prefix, scheme.reader
                taken |= {prefix + suffix for suffix in scheme.suffixes}
        self._names = dict.fromkeys([*(name for name in tensors if name not in taken), *self._matrices])
        self._read = lru_cache(maxsize=8)(self._read_matrix)  # a plan asks for a stack once for each expert
        self.quantized = bool(self._matrices)

    @property
    def readable(self) -> bool:
        try:
            return all(map(self._read_matrix, self._matrices))
        except UnsupportedError:
            return False

    def without_scales(self) -> str | None:
        """The name of a matrix in FP8 that has none, even under a name that only transformers knows."""
        plain = {name: name.rpartition(".") for name in self._names if name not in self._matrices}
        scaled = {module for module, _, leaf in plain.values() if "scale" in leaf and not leaf.startswith("input_")}
        bare = (name for name, (module, _, _) in plain.items() if module not in scaled)
        return next((name for name in bare if self._tensors[name].dtype in schemes.FP8), None)

    def __getitem__(self, name: str) -> Stored:
        return self._read(name) if name in self._matrices else self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _read_matrix(self, name: str) -> Stored:
        prefix, reader = self._matrices[name]
        try:
            return reader(Module(self._tensors, prefix), self._settings)
        except (RuntimeError, TypeError, ValueError) as error:
            # transformers may know the variant, and otherwise reports the damage after this.
            raise UnsupportedError(f"The native runner cannot read {name}: {error}.") from None
