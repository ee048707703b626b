"""Each instruction set that this machine has, against plain numpy and transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gaudi_spec.runners.native.abi import Activation, Format, KernelPass, Kind, Op
from gaudi_spec.runners.native.arena import address
from gaudi_spec.runners.native.build import find_compiler, load_library
from gaudi_spec.runners.native.levels import Levels, stored
from gaudi_spec.runners.native.self_test import multiply
from tests.runners.native.rig import (
    DTYPES,
    LEVELS,
    TABLES,
    build,
    hard_cases,
    lossless_inputs,
    random_levels,
    read,
    reference,
    relative_error,
    start,
    text,
)
from tests.support.families import NEW_FAMILIES


@pytest.fixture(params=find_compiler().instruction_sets)
def library(request, monkeypatch):
    monkeypatch.setenv("GAUDI_SPEC_ISA", request.param)
    library = load_library()
    assert library.instructions == request.param
    return library


def random_matrix(outputs, inputs):
    return torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))


def unpack(library, matrix, format):
    """The levels and the weights that a packed matrix stands for, read as layout.h describes."""
    packed = np.zeros(library.matrix_bytes(format, *matrix.shape), np.uint8)
    list(library.pack(matrix, format, packed, threads=2))
    panels, groups = -(-matrix.shape[0] // 16), matrix.shape[1] // 32
    planes, factors, scales = np.split(packed, [-panels * 16 * (groups + 4), -panels * 16 * 4])
    planes = planes.reshape(4, panels, groups, -1, 16, 4).astype(np.int64)
    levels = planes - 128 if format == Format.INT8 else np.concatenate([planes & 15, planes >> 4], axis=3) - 8
    levels = levels.transpose(1, 4, 2, 0, 3, 5).reshape(panels * 16, groups, 32)
    steps = factors.view(np.int8).reshape(panels, groups, 16).transpose(0, 2, 1).reshape(-1, groups, 1)
    weights = levels * steps * scales.view(np.float32).astype(np.float64).reshape(-1, 1, 1)
    return levels, weights.reshape(panels * 16, -1)[: len(matrix)]


@pytest.mark.parametrize("format", DTYPES)
def test_product_is_exact_for_every_tile_size(library, format):
    matrix = random_matrix(37, 160).to(DTYPES[format])
    weights = unpack(library, matrix, format)[1] if format.quantized else matrix.double().numpy()
    for count in (*range(1, 18), 64):
        x = lossless_inputs(count, 160)
        np.testing.assert_allclose(multiply(library, matrix, format, x), x @ weights.T, atol=1e-3)


@pytest.mark.parametrize("format", [Format.INT8, Format.INT4])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_sixteen_bit_sums_never_overflow(library, format, size):
    x = hard_cases()
    levels, weights = unpack(library, torch.from_numpy(x), format)
    assert (levels.reshape(-1, 8, 2, 2) ** 2).sum(axis=(1, 3)).max() <= 181**2
    found = multiply(library, torch.from_numpy(x), format, x * np.float32(size))
    np.testing.assert_allclose(found / size, x @ weights.T, atol=0.02)


@pytest.mark.parametrize("kind", LEVELS)
def test_levels_keep_their_weights_in_products_and_embeddings(library, kind):
    levels = random_levels(kind, 37, 150)
    steps, shifts = stored(levels.steps, levels.shifts)
    packed = np.zeros(library.matrix_bytes(levels.format, 37, 150), np.uint8)
    library.pack_levels(levels, packed, threads=2)
    weights, tokens = np.zeros((37, 150), np.float32), np.array([[id, 0, 0, 0, 0, 0] for id in range(37)], np.int32)
    sizes = {"inputs": 150, "outputs": 37, "out_stride": 150, "format": levels.format}
    embed = Op(out=address(weights), weights=address(packed), kind=Kind.EMBED, scale=1, **sizes)
    library.replay((Op * 1)(embed), KernelPass(address(tokens), count=37, threads=1, grain=1))
    found = torch.from_numpy(weights)
    rounding = 0.012 if kind == "iq4" else 1e-6  # of the table; four bits themselves leave 0.08
    assert relative_error(found, replace(levels, steps=steps, shifts=shifts).floats()) < rounding
    assert relative_error(found, levels.floats()) < 0.015
    for count in (*range(1, 18), 64):
        x = lossless_inputs(count, 160)
        x[:, 150:] = 0
        np.testing.assert_allclose(
            multiply(library, levels, levels.format, x), x[:, :150] @ weights.T, rtol=1e-4, atol=0.02
        )


@pytest.mark.parametrize("code", [7, 15])
def test_a_tables_extreme_entries_never_overflow(library, code):
    levels, x = (
        Levels(torch.full((1, 32), code, dtype=torch.uint8), torch.ones(1, 1), table=TABLES["mxfp4"]),
        hard_cases(),
    )
    np.testing.assert_allclose(multiply(library, levels, levels.format, x), x @ levels.floats().numpy().T, atol=0.3)


def test_steps_that_are_powers_of_two_are_stored_exactly():
    steps = 2.0 ** torch.arange(-9, -2).repeat(3, 1)
    assert torch.equal(stored(steps)[0], steps)


def test_int4_leaves_less_error_than_scaling_by_the_extreme_weight(library):
    matrix = random_matrix(64, 256)
    groups = matrix.view(-1, 32)
    steps = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = relative_error((groups / steps).round().clamp(-8, 7) * steps, groups)
    assert relative_error(torch.from_numpy(unpack(library, matrix, Format.INT4)[1]), matrix) < 0.96 * plain


@pytest.mark.parametrize("format", DTYPES)
@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_damaged_number_reaches_its_own_outputs_only(library, format, damage):
    matrix, x = random_matrix(20, 64).to(DTYPES[format]), lossless_inputs(3, 64)
    matrix[5, 40], x[1, 3], matrix[7], x[2] = damage, damage, 0, 0
    expected = np.zeros((3, 20), bool)
    expected[:, 5] = expected[1] = True
    np.testing.assert_array_equal(~np.isfinite(multiply(library, matrix, format, x)), expected)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        (Activation.RELU, torch.relu),
        (Activation.SILU, torch.nn.functional.silu),
        (Activation.GELU, torch.nn.functional.gelu),
        (Activation.GELU_TANH, lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
        (Activation.SIGMOID, torch.sigmoid),
    ],
)
def test_activation_matches_torch(library, activation, function):
    x = torch.cat([torch.linspace(-12, 12, 1016), torch.tensor([-1e30, -1e4, -90, -1e-30, 0, 90, 1e4, 1e30])])
    found = multiply(library, torch.eye(32), Format.F32, x.view(32, 32).numpy(), activation)
    np.testing.assert_allclose(found.ravel(), function(x.double()), rtol=1e-6, atol=1e-6)


def test_every_finite_f16_is_read_exactly(library):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    matrix = halves[halves.isfinite()].view(-1, 32)
    np.testing.assert_array_equal(multiply(library, matrix, Format.F16, np.eye(32, dtype=np.float32)), matrix.T)


@pytest.mark.parametrize("name", ["open-llama", "gemma-2", "pythia", "qwen3_5_moe", "lfm3", "gpt_oss"])
def test_whole_model_is_right_and_invariant(library, name):
    model, ids = build(name), text(90)
    for quantize, tolerance in (("none", 1e-5), ("int8", 0.15 if name in NEW_FAMILIES else 0.06), ("int4", 0.6)):
        logits = read(start(model, quantize), ids, 1)
        assert relative_error(logits, reference(model, ids)) < tolerance
        assert torch.equal(read(start(model, quantize, threads=2), ids, 13), logits)
