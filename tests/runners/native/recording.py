"""Records calls of the kernels, and their results, for driver.c to repeat."""

import ctypes
import struct
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import gaudi_spec
from gaudi_spec.runners.base import Path as KeptPath
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.native.abi import GROUP, GROUP_BYTES, TOKEN_FIELDS, Format, Kind
from gaudi_spec.runners.native.arena import address
from gaudi_spec.runners.native.build import load_library
from gaudi_spec.runners.native.library import Guide, packing
from gaudi_spec.runners.native.packing import Layout
from gaudi_spec.runners.native.program import Program
from gaudi_spec.runners.native.self_test import multiply
from tests.runners.native.rig import (
    DTYPES,
    LEVELS,
    build,
    hard_cases,
    lossless_inputs,
    random_levels,
    read,
    start,
    text,
)
from tests.support.drafters import gemma4, muse, rewrite

_DFLASH2 = {"architectures": ["DFlash2DraftModel"], "conv_group_size": 4, "selector_rank": 4}


class Call(NamedTuple):
    label: str
    message: bytes
    result: bytes
    tolerance: float  # relative; 0 for the same bytes


class Recorder:
    """Takes a library's place."""

    def __init__(self):
        self.library, self.calls = load_library(), []
        self.matrix_bytes, self.pack_levels = self.library.matrix_bytes, self.library.pack_levels
        self.label, self.tolerance, self.arrays = "", 0.0, None

    def pack(self, matrix, format, packed, threads, guide=None):
        spans = [_span(packed), *((x.data_ptr(), x.nbytes) for x in (matrix, *(guide or ())[:3]))]
        message = _arrays(spans) + struct.pack("<Q", 0) + bytes(packing(matrix, format, packed, guide))
        yield from self.library.pack(matrix, format, packed, threads, guide)
        self.calls.append(Call(f"packing {self.label}", message, packed.tobytes(), 0))

    def replay(self, ops, work):
        if work.keeping:  # it has no result but the cache, which the next step reads
            self.record(ops, work, [(work.tokens, 4 * TOKEN_FIELDS), *self.arrays])
            return
        last = ops[-1]
        result = (last.out, 4 * last.out_stride * (work.wanted if last.wanted_only else work.count))
        arrays = [result, (work.tokens, 4 * TOKEN_FIELDS * work.count), *(self.arrays or _product_arrays(last, work))]
        self.record(ops, work, arrays)

    def record(self, ops, work, arrays):
        """The first array is the result."""
        message = _arrays(arrays) + struct.pack("<Q", len(ops)) + bytes(ops) + bytes(work)
        self.library.replay(ops, work)
        self.calls.append(Call(self.label, message, ctypes.string_at(*arrays[0]), self.tolerance))


def record_calls():
    recorder = Recorder()
    for format in DTYPES:
        recorder.label, recorder.tolerance = f"a product in {format.name}", 1e-5
        matrix = torch.randn(37, 96, generator=torch.Generator().manual_seed(0)).to(DTYPES[format])
        for count in (*range(1, 10), 64):
            multiply(recorder, matrix, format, lossless_inputs(count, 96))
        for odd in (matrix[:, :45].contiguous(), matrix.T, matrix[:1, :1].clone()):
            list(recorder.pack(odd, format, np.zeros(recorder.matrix_bytes(format, *odd.shape), np.uint8), 1))
        recorder.tolerance = 0.01  # an activation on the edge between two levels may round either way
        multiply(recorder, torch.from_numpy(hard_cases()).to(DTYPES[format]), format, hard_cases())
    for kind in LEVELS:
        levels, recorder.label, recorder.tolerance = random_levels(kind, 37, 96), f"a product of {kind} levels", 1e-5
        for count in (*range(1, 10), 64):
            multiply(recorder, levels, levels.format, lossless_inputs(count, 96))

    recorder.label = "with feedback"  # by shares whose products are exact, fused or not
    order = torch.cat([torch.arange(64).flip(0), torch.arange(32)]).int()
    guide = Guide(torch.arange(1.0, 97), order, torch.full([64**2 + 32**2], 2**-6), 64)
    odd = torch.randn(37, 90, generator=torch.Generator().manual_seed(0))
    list(recorder.pack(odd, Format.INT4, np.zeros(recorder.matrix_bytes(Format.INT4, *odd.shape), np.uint8), 1, guide))

    names = ("smollm2", "open-llama", "dynamic", "qwen3", "phi-4-mini", "gemma-2", "pythia", "gpt2", "opt-350m")
    names += ("qwen3_5_moe", "gemma4-e2b", "gemma4-moe", "lfm3", "gpt_oss", "qwen4-ngrams", "nemotron_h")
    for index, name in enumerate(names):
        for quantize in ("none", ("int8", "int4")[index % 2]):
            recorder.label, recorder.tolerance = f"{name}, {quantize}", 1e-4 if quantize == "none" else 0.05
            sliding = name == "lfm3"
            model = build(name, max_position_embeddings=1024) if sliding else build(name)
            if assistant := (name, quantize) == ("smollm2", "int8"):  # with a rescored output layer
                model = build(name, vocab_size=4099)
            runner = start(model, quantize, threads=3, rows=2, capacity=1024 if sliding else 128, assistant=assistant)
            offsets = Layout(runner._plan).offsets
            weights = [(address(runner._packed.data) + offset, weight.nbytes) for weight, offset in offsets.items()]
            runner._library, recorder.arrays = recorder, [*weights, *map(_span, runner._program._memory)]
            last_id, long = runner.vocab_size - 1, bool(runner.traits.rope_switch)
            runner.step([Window(1, 0, text(64), 0, long)])
            runner.step([Window(0, 0, text(7), 7), Window(1, 64, text(63), 3, long, [-1, -1, 1, 0, 2], 5)])
            runner.keep([KeptPath(1, 122, [1, 2, 4])])
            runner.step([Window(1, 125, [5, 6, last_id], 1, long)])
            if sliding:  # around the ring
                runner.step([Window(1, 128, text(9), 2, parents=[-1, -1], drafts=2)])
    _record_many_threads(recorder)
    _record_drafters(recorder)
    return recorder.calls


def _record_many_threads(recorder):
    """Operations with followers, and attention whose parts are shared."""
    recorder.label, recorder.tolerance = "64 threads", 0.05
    runner = start(build("qwen3", head_dim=64, max_position_embeddings=1024), "int8", threads=64, capacity=600)
    read(runner, text(510))
    runner._library, recorder.arrays = recorder, [*map(_span, [runner._packed.data, *runner._program._memory])]
    runner.step([Window(0, 510, text(5), 5, parents=[-1, -1, 1], drafts=3)])
    runner.step([Window(0, 512, text(20), 1)])


def _record_drafters(recorder):
    """Every pass of a round that ends in floats: in a buffer, or in the cache of features."""

    def replay(program, ops, work):
        target, last = engine.target, ops[-1]
        if last.kind == Kind.STORE:
            return recorder.library.replay(ops, work)
        spans = [*map(_span, [target._packed.data, target._drafters[1].data, *program._memory])]
        spans += [(work.tokens, 4 * TOKEN_FIELDS * work.count), (work.panels or 0, 4 * work.listed)]
        end = last.out or last.cache
        logits = (end, 4 * last.out_stride * work.wanted)
        result = next((span for span in spans if 0 <= end - span[0] < span[1]), logits)
        return recorder.record(ops, work, [result, *(span for span in spans if span != result)])

    def recorded(method):
        return lambda program, _, *rest: method(program, SimpleNamespace(replay=partial(replay, program)), *rest)

    with tempfile.TemporaryDirectory() as folder:
        block, gemma = muse(Path(folder, "block")), gemma4(Path(folder, "gemma"))
        rewrite(block.assistant, lambda config: config | _DFLASH2, lambda stored: stored | _dflash2_tensors())
        for case in (block, gemma):
            recorder.label, recorder.tolerance = f"the drafter {case.assistant}", 1e-4
            engine = gaudi_spec.load(case.target, case.assistant, assistant_quantize="none", threads=3, max_context=16)
            with mock.patch.multiple(Program, replay=recorded(Program.replay), multiply=recorded(Program.multiply)):
                engine.generate([text(13), text(2)], max_new_tokens=3, num_assistant_tokens=2, batch_size=2)


def _dflash2_tensors():
    shapes = {f"candidate_selector.{side}_codebook": (320, 4) for side in ("predecessor", "successor")}
    shapes["candidate_selector.hidden_projection.weight"] = (4, 64)
    for module in (f"layers.{layer}.{part}_conv" for layer in range(2) for part in ("attention", "mlp")):
        shapes |= {f"{module}.base_kernel": (2, 2, 64), f"{module}.kernel_projection.weight": (64, 64)}
    return {name: 0.2 * torch.randn(shape, generator=torch.Generator()) for name, shape in shapes.items()}


def _product_arrays(op, work):
    assert op.kind == Kind.MATMUL
    return [
        (op.source, 4 * work.count * op.inputs),
        (op.weights, load_library().matrix_bytes(op.format, op.outputs, op.inputs)),
        (work.groups, work.count * op.inputs // GROUP * GROUP_BYTES),
    ]


def _span(array):
    return address(array), array.nbytes


def _arrays(spans):
    return struct.pack("<Q", len(spans)) + b"".join(struct.pack("<QQ", *s) + ctypes.string_at(*s) for s in spans)
