"""A checkpoint's tensors, in which those that make up a quantized matrix have become one, under that matrix's name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from torch import Tensor

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models.quantized import schemes
from gaudi_spec.models.quantized.matrix import Stored
from gaudi_spec.models.quantized.schemes import Module, Settings

Reader = Callable[[Module, Settings], Stored]
# For a method: the suffix that marks a matrix, what its name has in that place, and its reader.
_SCHEMES: dict[str | None, list[tuple[str, str, Reader]]] = {
    "gptq": [("qweight", "weight", schemes.gptq)],
    "awq": [("qweight", "weight", schemes.awq)],
    "compressed-tensors": [
        ("weight_packed", "weight", schemes.compressed),
        ("weight_scale", "weight", schemes.compressed),
    ],
}
_UNANNOUNCED: list[tuple[str, str, Reader]] = [("_scale_inv", "", schemes.fp8), ("_blocks", "", schemes.mxfp4)]


class QuantizedTensors(Mapping[str, Stored]):
    """With no `settings`, only FP8 and MXFP4 are recognised: loading a model rearranges the other methods' tensors."""

    def __init__(self, tensors: Mapping[str, Tensor], settings: Settings | None = None) -> None:
        self._tensors, self._settings = tensors, settings or {}
        self._matrices = {
            name.removesuffix(mark) + ending: (name.removesuffix(mark), reader)
            for mark, ending, reader in _SCHEMES.get(self._settings.get("quant_method"), _UNANNOUNCED)
            for name in tensors
            if name.endswith(mark)
        }
        self._names = dict.fromkeys([*tensors, *self._matrices])
        self._read = lru_cache(maxsize=8)(self._read_matrix)  # a plan asks for a stack once for each expert
        self.quantized = bool(self._matrices)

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
