"""A quick check of a library against numpy, since users compile it for CPUs and with compilers that we never saw."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gaudi_spec.runners.base import Window
from gaudi_spec.runners.native.abi import GROUP, GROUP_BYTES, ROUTING_BYTES, Activation, Format, KernelPass, Kind, Op
from gaudi_spec.runners.native.arena import address
from gaudi_spec.runners.native.caches import Cache, ConvolutionInputs, DeltaState, KeysAndValues
from gaudi_spec.runners.native.levels import Levels
from gaudi_spec.runners.native.library import Library

_TOKENS, _INPUTS, _OUTPUTS, _HEAD = 9, 2 * GROUP, 21, 16
_TWIN = 5  # in the mixers' checks, the tokens from the one before this on are a tree, where it has a twin as a sibling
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
    cases: list[tuple[torch.Tensor | Levels, Format, float]]
    cases = [(weights.to(dtype), format, tolerance) for format, dtype, tolerance in _CASES]
    codes, steps = (weights * 4 + 8).clamp(0, 15).to(torch.uint8), weights[:, :2]
    for levels in (Levels(codes, steps, shifts=weights[:, 2:4]), Levels(codes, steps, table=range(8, -8, -1))):
        cases.append((levels, levels.format, 0.03))
    for matrix, format, tolerance in cases:
        expected = x.astype(np.float64) @ (matrix.floats() if isinstance(matrix, Levels) else matrix).double().numpy().T
        results = [multiply(library, matrix, format, x[:count], Activation.SILU) for count in range(_TOKENS, 0, -1)]
        if not _close(results[0], expected * _sigmoid(expected), tolerance):
            return f"a wrong product in {format.name.lower()}"
        if not all(np.array_equal(result, results[0][: len(result)]) for result in results):
            return f"a product in {format.name.lower()} depends on the number of tokens"
    checks = {"attention": _attends, "convolution": _convolves, "recurrence": _recurs, "routing": _routes}
    return next((f"wrong {name}" for name, check in checks.items() if not check(library, x)), None)


def multiply(
    library: Library,
    matrix: torch.Tensor | Levels,
    format: Format,
    x: np.ndarray,
    activation: Activation = Activation.IDENTITY,
) -> np.ndarray:
    """activation(x @ matrix.T) by the kernels, for contiguous float32 inputs that fill whole groups."""
    outputs, inputs = (matrix.codes if isinstance(matrix, Levels) else matrix).shape
    packed = np.zeros(library.matrix_bytes(format, outputs, inputs), np.uint8)
    y = np.zeros((len(x), outputs), np.float32)
    if isinstance(matrix, Levels):
        library.pack_levels(matrix, packed, threads=1)
    else:
        list(library.pack(matrix, format, packed, threads=1))
    shared = {"inputs": inputs, "format": format}
    ops = [_op(Kind.QUANTIZE, x, y, **shared)] if format.quantized else []
    product = _op(Kind.MATMUL, x, y, weights=address(packed), outputs=outputs, activation=activation, **shared)
    _run(library, [*ops, product], x)
    return y


def _attends(library: Library, x: np.ndarray) -> bool:
    queries, keys, values, _ = np.split(x.astype(np.float64), 4, axis=1)
    shares = np.tril(np.exp(queries @ keys.T / 4))
    expected = shares @ values / shares.sum(axis=1, keepdims=True)
    cache, kinds = KeysAndValues("", 1, _HEAD, 0, Format.F16), (Kind.STORE, Kind.ATTEND)
    return _mixes(library, kinds, cache, x, _HEAD, expected, format=Format.F16, scale=1 / 4)


def _convolves(library: Library, x: np.ndarray) -> bool:
    taps, padded = x[1:4, :_HEAD].copy(), np.pad(x[:, :_HEAD], ((2, 0), (0, 0)))
    expected = np.sum([weights * padded[tap : tap + len(x)] for tap, weights in enumerate(taps)], axis=0)
    cache = ConvolutionInputs("", _HEAD, len(taps))
    return _mixes(library, [Kind.CONVOLVE], cache, x, 0, expected, weights=address(taps), window=len(taps))


def _recurs(library: Library, x: np.ndarray) -> bool:
    x, zero, state, expected = x / 4, np.zeros(1, np.float32), np.zeros((_HEAD, _HEAD)), []
    for query, key, value, (b, a, *_) in x.reshape(len(x), 4, _HEAD):
        state *= _sigmoid(-a)  # the decay, at a rate of one
        state += np.outer(key, _sigmoid(b) * (value - key @ state))
        expected.append(query @ state)
    cache, own = DeltaState("", 1, _HEAD, _HEAD), {"weights": address(zero), "bias": address(zero), "outputs": _HEAD}
    return _mixes(library, [Kind.DELTA], cache, x, 3 * _HEAD, np.array(expected), **own)


def _mixes(
    library: Library, kinds: Sequence[Kind], cache: Cache, x: np.ndarray, other: int, expected: np.ndarray, **own: Any
) -> bool:
    """Runs operations of one head, whose other input starts at channel `other` of `x`."""
    x, memory = np.concatenate([x, x[_TWIN, None]]), np.zeros(cache.row_bytes(len(x)), np.uint8)
    y = np.zeros((len(x), _HEAD), np.float32)
    own |= {"other": address(x[:, other:]), "other_stride": _INPUTS, "cache": address(memory), "ring": cache.ring(1)}
    _run(library, [_op(kind, x, y, inputs=_HEAD, heads=1, kv_heads=1, **own) for kind in kinds], x, twin=True)
    return _close(y[:-1], expected, 2e-3) and np.array_equal(y[-1], y[_TWIN])


def _routes(library: Library, x: np.ndarray, experts: int = 5, chosen: int = 2) -> bool:
    """Experts that change nothing leave each token times its chosen experts' share of the softmax."""
    x, y, lines = x[1:], np.zeros_like(x[1:]), np.zeros((chosen * len(x), _INPUTS), np.float32)
    shares = np.sort(np.exp(x[:, :experts]))
    own = {"inputs": _INPUTS, "experts": experts, "chosen": chosen, "other": address(x), "other_stride": _INPUTS}
    _run(library, [_op(Kind.ROUTE, x, lines, **own), _op(Kind.MERGE, lines, y, **own)], x)
    return _close(y, x * (shares[:, -chosen:].sum(axis=1) / shares.sum(axis=1))[:, None], 1e-5)


def _op(kind: Kind, x: np.ndarray, y: np.ndarray, scale: float = 1, **fields: Any) -> Op:
    return Op(address(x), address(y), kind=kind, in_stride=x.shape[1], out_stride=y.shape[1], scale=scale, **fields)


def _run(library: Library, ops: list[Op], x: np.ndarray, twin: bool = False) -> None:
    parents = [*range(-1, len(x) - _TWIN - 1), 0] if twin else []
    window = Window(0, 0, [0] * len(x), 0, parents=parents, drafts=len(parents))
    places = zip(window.positions(), window.branches(), strict=True)
    tokens = np.array([(0, 0, slot, 0, branch, window.kept) for slot, branch in places], np.int32)
    groups, routing = np.zeros(x.size // GROUP * GROUP_BYTES, np.uint8), np.zeros(ROUTING_BYTES, np.uint8)
    work = KernelPass(address(tokens), address(groups), address(routing), count=len(x), threads=1, grain=1)
    library.replay((Op * len(ops))(*ops), work)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _close(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    return bool(np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected))
