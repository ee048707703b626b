"""A quick check of a library against numpy, since users compile it for CPUs and with compilers that we never saw."""

from collections.abc import Sequence

import numpy as np
import torch

from gaudi_spec.runners.native.abi import GROUP, GROUP_BYTES, PAGE, Activation, Format, Kind, Op, Pass
from gaudi_spec.runners.native.arena import address
from gaudi_spec.runners.native.library import Library

_TOKENS, _INPUTS, _OUTPUTS = 9, 2 * GROUP, 21
_CASES = (  # the format, the type that it is packed from, and the error allowed, relative to the result's size
    (Format.F32, torch.float32, 1e-5),
    (Format.F16, torch.float16, 1e-5),
    (Format.BF16, torch.bfloat16, 1e-5),
    (Format.INT8, torch.bfloat16, 0.02),
    (Format.INT4, torch.float32, 0.15),
)


def self_test(library: Library) -> str | None:
    """What the library gets wrong, if anything."""
    random = np.random.default_rng(0)
    x = random.standard_normal((_TOKENS, _INPUTS), np.float32)
    weights = torch.from_numpy(random.standard_normal((_OUTPUTS, _INPUTS), np.float32))
    x[0], weights[0] = 1, 1  # the worst case for 16-bit sums
    for format, dtype, tolerance in _CASES:
        matrix = weights.to(dtype)
        expected = x.astype(np.float64) @ matrix.double().numpy().T
        results = [multiply(library, matrix, format, x[:count], Activation.SILU) for count in range(_TOKENS, 0, -1)]
        if not _close(results[0], expected / (1 + np.exp(-expected)), tolerance):
            return f"a wrong product in {format.name.lower()}"
        if not all(np.array_equal(result, results[0][: len(result)]) for result in results):
            return f"a product in {format.name.lower()} depends on the number of tokens"
    return None if _attends(library, x) else "wrong attention"


def multiply(
    library: Library, matrix: torch.Tensor, format: Format, x: np.ndarray, activation: Activation = Activation.IDENTITY
) -> np.ndarray:
    """activation(x @ matrix.T) by the kernels, for contiguous float32 inputs that fill whole groups."""
    outputs, inputs = matrix.shape
    packed, y = np.zeros(format.matrix_bytes(outputs, inputs), np.uint8), np.zeros((len(x), outputs), np.float32)
    list(library.pack(matrix, format, packed, threads=1))
    shared = {"source": address(x), "in_stride": inputs, "inputs": inputs, "format": format}
    own = {"out": address(y), "out_stride": outputs, "outputs": outputs, "activation": activation}
    ops = [Op(kind=Kind.QUANTIZE, **shared)] if format.quantized else []
    _run(library, [*ops, Op(kind=Kind.MATMUL, weights=address(packed), **shared, **own)], x)
    return y


def _attends(library: Library, x: np.ndarray, size: int = 16) -> bool:
    queries, keys, values = (x[:, start : start + size].astype(np.float64) for start in (0, size, 2 * size))
    shares = np.tril(np.exp(queries @ keys.T / 4))
    x = np.concatenate([x, x[5:6]])  # the last token stands aside in slot 5
    y, cache = np.zeros((len(x), size), np.float32), np.zeros(2 * PAGE * size, np.float16)
    shared = {"source": address(x), "in_stride": _INPUTS, "inputs": size, "heads": 1, "kv_heads": 1}
    shared |= {"cache": address(cache), "format": Format.F16}
    attend = Op(kind=Kind.ATTEND, out=address(y), out_stride=size, scale=1 / 4, **shared)
    _run(library, [Op(kind=Kind.STORE, **shared), attend], x, aside=[5])
    return _close(y[:-1], shares @ values / shares.sum(axis=1, keepdims=True), 2e-3) and np.array_equal(y[-1], y[5])


def _run(library: Library, ops: list[Op], x: np.ndarray, aside: Sequence[int] = ()) -> None:
    stored = [(0, 0, slot, 0, 0) for slot in range(len(x) - len(aside))]
    tokens = np.array(stored + [(0, 0, slot, 0, 1) for slot in aside], np.int32)
    groups = np.zeros(x.size // GROUP * GROUP_BYTES, np.uint8)
    work = Pass(address(tokens), address(groups), count=len(x), pages=1, threads=1, grain=1)
    library.replay((Op * len(ops))(*ops), work)


def _close(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    return bool(np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected))
