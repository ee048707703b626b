"""The types and sizes that Python and the kernels share."""

import ctypes
from enum import IntEnum

PANEL = 16
GROUP = 32
SHIFT_UNIT = 4
PAGE = 64
MAX_TOKENS = 64
MAX_HEAD = 512
GROUP_BYTES = GROUP + 12
MAX_TAPS = 64
MAX_EXPERTS = 4096
MAX_BLOCKS = 4096
MAX_CHOSEN = 32
RECORDS = 32
ROUTING_BYTES = MAX_TOKENS * MAX_CHOSEN * (8 + 12) + 4
TOKEN_FIELDS = 6
CACHE_LINE = 64
SCAN_BLOCK = 1 << 16

Kind = IntEnum(
    "Kind",
    "EMBED POSITION NORM QUANTIZE MATMUL ROPE STORE ATTEND SCALE CONVOLVE DELTA ROUTE MERGE KEEP RECALL "
    "CONVOLVE_BLOCK SCORE_TWICE MAMBA SELECT GATHER SCATTER AGREE",
    start=0,
)
Activation = IntEnum(
    "Activation",
    "IDENTITY RELU SILU GELU GELU_TANH SOFTCAP SIGMOID CLAMPED_SWISH CLAMPED_PLUS_ONE RELU_SQUARED",
    start=0,
)
Combine = IntEnum("Combine", "SET ADD MULTIPLY", start=0)


class Format(IntEnum):
    F32 = 0
    F16 = 1
    BF16 = 2
    INT8 = 3
    INT4 = 4
    INT4_SHIFTED = 5
    INT4_CODED = 6

    @property
    def quantized(self) -> bool:
        return self >= Format.INT8


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _fields(pointers: str, integers: str, *, longs: str = "", floats: str = "") -> list[tuple[str, type]]:
    kinds = (pointers, ctypes.c_void_p), (longs, ctypes.c_int64), (integers, ctypes.c_int32), (floats, ctypes.c_float)
    return [(name, kind) for names, kind in kinds for name in names.split()]


class Op(ctypes.Structure):
    _fields_ = _fields(
        "source out other weights bias cache",
        "kind wanted_only in_stride out_stride other_stride inputs outputs format activation combine heads kv_heads "
        "window ring centered span experts chosen renormalize anchored both_ways split followers groups_at",
        longs="expert_bytes",
        floats="scale epsilon cap",
    )


class KernelPass(ctypes.Structure):  # `Pass` in kernels/plan.h
    _fields_ = _fields("tokens groups routing panels", "listed count wanted block threads grain keeping")


class Packing(ctypes.Structure):
    _fields_ = _fields(
        "source packed importance order shares",
        "source_format format inputs outputs first last span",
        longs="output_stride input_stride",
    )


class Coding(ctypes.Structure):
    _fields_ = _fields("codes factors shifts scales table packed", "format inputs outputs")
