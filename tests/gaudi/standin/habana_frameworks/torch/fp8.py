"""The card's float8 operators, under the bridge's schemas: scales are all tensors or all numbers."""

import torch

from habana_frameworks.card import DeviceError

_LARGEST = 240  # a Gaudi 2 saturates here, and takes the codes above it for infinity and NaN
_WIDE = (torch.float32, torch.bfloat16)
_CASTING = "bool stochastic_rounding=False, bool is_amax=False, ScalarType? dtype=None, int[]? scale_shape=None"
_PRODUCT = "Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype"
_ADDING = "Tensor? bias=None, bool accumulate=False, int[]? B_scale_shape=None"
_library = torch.library.Library("hpu", "DEF")


def _operator(tensors, numbers):
    def define(function):
        for overload, schema in (("", tensors), (".scalar", numbers)):
            _library.define(f"{function.__name__}{overload}{schema}")
            for key in ("CPU", "Meta"):
                _library.impl(function.__name__ + overload, function, key)

    return define


def _scaled(tensor, scale):
    return tensor.float() * (1.0 if scale is None else scale)


def _widened(tensor, scale, out_dtype):
    if tensor.dtype != torch.float8_e4m3fn or out_dtype not in _WIDE:
        raise DeviceError(f"no float8 operator takes {tensor.dtype} to {out_dtype}")
    wide = tensor.float()
    return _scaled(wide.masked_fill(wide.abs() > _LARGEST, torch.nan), scale)


@_operator(
    f"(Tensor input, Tensor? scale=None, {_CASTING}) -> (Tensor, Tensor)",
    f"(Tensor input, float scale, {_CASTING}) -> (Tensor, Tensor)",
)
def cast_to_fp8_v2(tensor, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    if tensor.dtype not in _WIDE:
        raise DeviceError(f"cast_to_fp8_v2 does not take {tensor.dtype}")
    return _scaled(tensor, scale).clamp(-_LARGEST, _LARGEST).to(dtype), tensor.new_empty(0, dtype=torch.float32)


@_operator(
    "(Tensor input, Tensor? scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor",
    "(Tensor input, float scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor",
)
def cast_from_fp8(tensor, scale, out_dtype, scale_shape=None):
    return _widened(tensor, scale, out_dtype).to(out_dtype)


@_operator(
    f"({_PRODUCT}, Tensor? A_scale_inv=None, Tensor? B_scale_inv=None, {_ADDING}) -> Tensor",
    f"({_PRODUCT}, float A_scale_inv, float B_scale_inv, {_ADDING}) -> Tensor",
)
def fp8_gemm_v2(a, trans_a, b, trans_b, d, out_dtype, a_scale=None, b_scale=None, bias=None, accumulate=False):
    a, b = (_widened(side.mT if flip else side, None, out_dtype) for side, flip in ((a, trans_a), (b, trans_b)))
    product = _scaled(_scaled(a @ b, a_scale), b_scale)
    return (product if bias is None else product + bias).to(out_dtype)
