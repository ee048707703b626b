"""Tiny checkpoints in the layouts of GPTQ, AWQ and compressed-tensors. test_libraries.py checks these packers."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file


@dataclass
class Rounded:
    """[outputs, inputs] levels, [outputs, groups] scales and zeros, and the group of each input."""

    levels: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    groups: torch.Tensor
    bits: int

    @property
    def weights(self):
        return (self.levels - self.zeros[:, self.groups]) * self.scales.float()[:, self.groups]


def rounded(weights, bits=4, size=32, symmetric=True, shuffled=False):
    dice, (outputs, inputs) = torch.Generator().manual_seed(0), weights.shape
    groups = (torch.randperm(inputs, generator=dice) if shuffled else torch.arange(inputs)) // size
    shape, middle = (outputs, int(groups.max()) + 1), 1 << bits - 1
    scales = (weights.abs().amax(1, keepdim=True) / middle * (0.8 + 0.4 * torch.rand(shape, generator=dice))).half()
    zeros = middle + torch.randint(-1, 2, shape, generator=dice) * (not symmetric)
    levels = ((weights / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, 2 * middle - 1)
    return Rounded(levels, scales, zeros, groups, bits)


def words(numbers, bits):
    """Each row's numbers in int32, from the lowest bits up."""
    digits = (numbers.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(numbers), -1)
    digits = np.pad(digits, ((0, 0), (0, -digits.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(digits, axis=1, bitorder="little")).view(np.int32))


def gptq(matrix, version=1):
    zeros = words(matrix.zeros.T - int(version == 1), matrix.bits)
    levels = words(matrix.levels, matrix.bits).T
    return {"qweight": levels, "qzeros": zeros, "scales": matrix.scales.T, "g_idx": matrix.groups.int()}


def awq(matrix):
    def interleaved(numbers):
        return words(numbers.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4)

    return {"qweight": interleaved(matrix.levels), "qzeros": interleaved(matrix.zeros), "scales": matrix.scales.T}


def pack_quantized(matrix):
    tensors = {"weight_packed": words(matrix.levels, matrix.bits), "weight_scale": matrix.scales}
    if matrix.zeros.unique().numel() > 1:
        tensors["weight_zero_point"] = words(matrix.zeros.T, matrix.bits).T
    if (matrix.groups.diff() < 0).any():
        tensors["weight_g_idx"] = matrix.groups.int()
    return tensors | {"weight_shape": torch.tensor(matrix.levels.shape)}


def int_quantized(matrix):
    return {"weight": (matrix.levels - 128).to(torch.int8), "weight_scale": matrix.scales}


def compressed_settings(format="pack-quantized", **weights):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "group_size": 32, **weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": {"weights": weights}}}


def quantize_folder(folder, layout, settings, **rounding):
    """Rewrites a saved model's projections, and returns its tensors as the floats that they now stand for."""
    tensors, floats = {}, load_file(folder / "model.safetensors")
    for name, tensor in floats.items():
        if name.endswith("_proj.weight") and "vis" not in name:
            matrix = rounded(tensor, **rounding)
            floats[name] = matrix.weights
            tensors |= {name.removesuffix("weight") + key: one.contiguous() for key, one in layout(matrix).items()}
        else:
            tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return floats
