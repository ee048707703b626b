"""Each precision's logits, to the last bit.

`--resume` finishes another release's run, and at int8 a last bit soon changes the text. So never edit a digest.
To change the bits, give them a new key, which `--resume` records: a higher `ROUNDING`, or another `attention_split`.
"""

import hashlib
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from gaudi_spec.runners.native import backend, bits
from gaudi_spec.runners.native.build import find_compiler, load_library
from gaudi_spec.runners.native.levels import Levels
from gaudi_spec.runners.native.self_test import multiply
from tests.runners.native.rig import LEVELS, TABLES, read, sizes, start
from tests.support.tiny import tiny_model

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
PRECISIONS = [*FLOATS, "int8", "int4"]
# One for each precision. VNNI changes no bit. AVX-512's were taken under the emulation of test_other_builds.py.
FIRST_256 = {
    "avx512": "4d373c1a 13344e40 55d2b197 e2d40d39 1df51bf9",
    "avx2": "beaf4b71 509ea5d6 45e0f0d1 0077fb49 e91410a1",
    "portable": "2702f326 a63a4cca 6e06001d 463bf52e b7ae9f48",
}
LATER = {  # by `attention_split`
    0: {
        "avx512": "6f00d024 81f0fb85 e23ecbfd d9062d3e 7f281e47",
        "avx2": "55f117a2 a768ac4d c083a538 3556bc87 ee479618",
        "portable": "ba4e5d28 ef7fec5c f8a7bcca 9dfc0d73 919a0aa3",
    },
    256: {
        "avx512": "8b6ffe45 f99d3290 fbdc1579 c632ce20 b055225a",
        "avx2": "3f043085 98811ce6 b35be5b0 14fb8b69 251a3a25",
        "portable": "f410fae9 b3ca8f52 aa6ca1d2 acf204ee 24540e67",
    },
}
FOUR_BIT_CHECKPOINTS = {
    "avx512": "40874c34 0194bc22 6d7efccb 376dd5d0",
    "avx2": "40874c34 0194bc22 fdd396c7 3ba56f92",
    "portable": "88597ed2 52b1806b c1feed59 d9e3f67f",
}


def numbers(seed, *shape):
    """From -1 to 1, and the same on any processor and with any library's generator."""
    stream = hashlib.shake_128(str(seed).encode()).digest(2 * int(np.prod(shape)))
    return torch.from_numpy(np.frombuffer(stream, "<i2").reshape(shape) / np.float32(2**15))


def digest(array):
    return hashlib.sha256(np.asarray(array).tobytes()).hexdigest()[:8]


def logits_at(precision, length):
    config = sizes(64, 4, 2, 96, head_dim=32, rope_theta=2.0**16, max_position_embeddings=1024)
    model = tiny_model("qwen3", **config)  # its frequencies are powers of two
    for name, parameter in model.named_parameters():
        parameter.data = numbers(name, *parameter.shape) / 4 + (parameter.ndim == 1)
    quantize = "none" if precision in FLOATS else precision
    runner = start(model.to(FLOATS.get(precision, torch.float32)), quantize, capacity=length)
    return read(runner, [at * at % 301 for at in range(length)])


def product_of(library, kind):
    codes, shifts = (numbers(0, 37, 96) * 7.9 + 8).to(torch.uint8), numbers(1, 37, 3) if kind == "shifted" else None
    levels = Levels(codes, numbers(2, 37, 3), shifts, TABLES.get(kind))
    return multiply(library, levels, levels.format, numbers(3, 9, 96).numpy())


@pytest.fixture(params=[name for name in find_compiler().instruction_sets if name != "neon"])
def library(request, monkeypatch):
    monkeypatch.setenv("GAUDI_SPEC_ISA", request.param)
    monkeypatch.setattr(backend, "calibrate", lambda *_: None)  # torch's sums depend on the processor
    for name in ("cos", "sin"):  # and so does the last bit of these
        monkeypatch.setattr(torch.Tensor, name, lambda x, name=name: getattr(torch, name)(x.double()).float())
    return load_library()


def pinned(digests, library):
    assert bits.ROUNDING == 2, "int4 and four-bit checkpoints need new digests"
    return digests[library.instructions.removesuffix("-vnni")].split()


@pytest.mark.parametrize("order", [nullcontext, bits.unsplit_attention])
def test_logits_keep_their_bits(library, order):
    with order():
        logits, later = [logits_at(precision, 600) for precision in PRECISIONS], LATER[bits.attention_split]
    assert [digest(lines[:256]) for lines in logits] == pinned(FIRST_256, library)
    assert [digest(lines[256:]) for lines in logits] == pinned(later, library)


def test_products_of_four_bit_checkpoints_keep_their_bits(library):
    assert [digest(product_of(library, kind)) for kind in LEVELS] == pinned(FOUR_BIT_CHECKPOINTS, library)
