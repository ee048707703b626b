"""Against the libraries that define the layouts, which tests/models/make_oracles.sh installs."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from gaudi_spec.models.quantized.matrix import Grid
from gaudi_spec.models.quantized.schemes import obstacle
from gaudi_spec.models.quantized.tensors import QuantizedTensors
from gaudi_spec.runners.native.levels import Levels
from tests.support import quantized

pytestmark = pytest.mark.oracles
WEIGHTS = torch.randn(256, 384, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _packages(monkeypatch):
    """AutoGPTQ's and AutoAWQ's own `__init__` import models that transformers 5 no longer has. Their layers do not."""
    monkeypatch.syspath_prepend(packages := Path(os.environ["ORACLES"], "packages"))
    for name in ("auto_gptq", "awq"):
        monkeypatch.setitem(sys.modules, name, package := ModuleType(name))
        package.__path__ = [str(packages / name)]


def check(tensors, settings, expected, tolerance=1e-6):
    assert obstacle(settings, "llama") is None
    matrix = QuantizedTensors(tensors, settings)["weight"]
    torch.testing.assert_close(matrix.floats(), expected.float(), rtol=tolerance, atol=1e-6)
    if matrix.storage != Grid.OTHER:
        levels = Levels(*matrix.codes(torch.arange(len(expected))), table=matrix.table)
        torch.testing.assert_close(levels.floats(), matrix.floats())
    return matrix.storage


def linear(weights):
    module = torch.nn.Linear(*weights.shape[::-1], bias=False)
    module.weight.data = weights.clone()
    return module


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("shuffled", [False, True])
def test_autogptq(bits, shuffled):
    kind = importlib.import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    matrix, layer = quantized.rounded(WEIGHTS, bits, 128, False, shuffled), kind(bits, 128, 384, 256, False)
    layer.pack(linear(matrix.weights), matrix.scales.float(), matrix.zeros.float(), matrix.groups.int())
    assert all(torch.equal(layer.state_dict()[name], ours) for name, ours in quantized.gptq(matrix).items())
    check(layer.state_dict(), {"quant_method": "gptq", "group_size": 128}, matrix.weights)


def test_autoawq():
    kind = importlib.import_module("awq.modules.linear.gemm").WQLinear_GEMM
    matrix = quantized.rounded(WEIGHTS, 4, 128, False)
    layer = kind.from_linear(linear(matrix.weights), 4, 128, scales=matrix.scales.T.float(), zeros=matrix.zeros.T)
    assert all(torch.equal(layer.state_dict()[name], ours) for name, ours in quantized.awq(matrix).items())
    check(layer.state_dict(), {"quant_method": "awq", "group_size": 128}, matrix.weights)


@pytest.mark.parametrize(
    ("preset", "grid"),
    [
        ("W4A16", Grid.SYMMETRIC),
        ("W4A16_ASYM", Grid.SHIFTED),
        ("MXFP4A16", Grid.TABLE),
        *((name, Grid.OTHER) for name in ("W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP8A16")),
    ],
)
def test_compressed_tensors(preset, grid):
    library = importlib.import_module("compressed_tensors.quantization")
    from compressed_tensors.compressors import compress_module, decompress_module

    scheme, module = library.preset_name_to_scheme(preset, ["Linear"]), linear(WEIGHTS)
    library.initialize_module_for_quantization(module, scheme)
    dice, floating = torch.Generator().manual_seed(0), scheme.weights.type == "float"
    for name, tensor in module.state_dict().items():
        if name == "weight_zero_point" and not scheme.weights.symmetric:
            tensor.copy_(torch.randint(-8, 8, tensor.shape, generator=dice))
        elif "scale" in name:
            scales = 2.0 ** torch.randint(-3, 0, tensor.shape, generator=dice)
            tensor.copy_(scales if floating else scales * 0.9)
    compress_module(module)
    tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    groups = {"group_0": scheme.model_dump(mode="json")}
    decompress_module(module)
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    assert check(tensors, settings, module.weight.data) == grid
