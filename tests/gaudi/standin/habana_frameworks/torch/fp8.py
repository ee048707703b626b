"""The card's float8 operators, as Neural Compressor calls them."""

from types import SimpleNamespace

import torch


def cast_to_fp8_v2(tensor, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    scaled = tensor.float() * (1.0 if scale is None else scale)
    return scaled.clamp(-240, 240).to(dtype), None  # Gaudi 2's range


def cast_from_fp8(tensor, scale, out_dtype, scale_shape=None):
    return (tensor.float() * (1.0 if scale is None else scale)).to(out_dtype)


def fp8_gemm_v2(a, trans_a, b, trans_b, d, out_dtype, a_scale=None, b_scale=None, bias=None, accumulate=False):
    a, b = (side.float().mT if flip else side.float() for side, flip in ((a, trans_a), (b, trans_b)))
    product = a @ b * (1.0 if a_scale is None else a_scale) * (1.0 if b_scale is None else b_scale)
    return (product if bias is None else product + bias).to(out_dtype)


for operator in (cast_to_fp8_v2, cast_from_fp8, fp8_gemm_v2):
    operator.scalar = operator  # the overload for scales that are plain numbers
torch.ops.hpu = SimpleNamespace(cast_to_fp8_v2=cast_to_fp8_v2, cast_from_fp8=cast_from_fp8, fp8_gemm_v2=fp8_gemm_v2)
