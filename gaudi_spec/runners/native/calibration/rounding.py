"""Rounds a packed model's int4 matrices again, knowing what they multiply."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from gaudi_spec.host.progress import progress_bar
from gaudi_spec.runners.native.abi import Format
from gaudi_spec.runners.native.architecture import Architecture
from gaudi_spec.runners.native.calibration.guide import expert_guides, join, start_guides
from gaudi_spec.runners.native.calibration.inputs import Inputs, gather_inputs
from gaudi_spec.runners.native.calibration.text import write_texts
from gaudi_spec.runners.native.library import Guide, Library
from gaudi_spec.runners.native.packing import Layout, Packed
from gaudi_spec.runners.native.recorder import Operation
from gaudi_spec.runners.native.runner import NativeRunner
from gaudi_spec.runners.native.tensors import Tensors, Weight

logger = logging.getLogger(__name__)

_LARGE = 10**10  # weights outside the experts


@dataclass(frozen=True)
class Effort:
    texts: int = 32
    length: int = 128
    span: int = 2048  # the inputs among which errors are passed on


def calibrate(
    model: Architecture,
    plan: list[Operation],
    packed: Packed,
    tensors: Tensors,
    library: Library,
    threads: int,
    name: str,
    bos: object,
) -> None:
    """In place. The plainly rounded model supplies the text and the inputs, so no second copy is ever in memory."""
    layout = Layout(plan)
    matrices = [weight for weight in layout.offsets if weight.format == Format.INT4]
    effort = _choose_effort(model, matrices, name)
    with _single_threaded_workers(threads) as pool:
        writer = NativeRunner(model, plan, packed, library, "int4", threads)
        bos = bos if isinstance(bos, int) and 0 <= bos < model.vocab_size else None
        texts = write_texts(writer, effort.texts, effort.length, bos)
        writer.close()
        total = sum(matrix.nbytes for matrix in matrices)
        with progress_bar(description=f"Calibrating {name}", total=total, unit="B", unit_scale=True) as bar:
            for layer in gather_inputs(plan, layout.addresses(packed), texts, library, threads):
                for whole, guides in _guides(layer, effort.span, pool):
                    for index, (matrix, guide) in enumerate(zip(whole.unstacked(), guides, strict=True)):
                        place = packed.data[layout.offsets[whole] + index * whole.stride :][: matrix.nbytes]
                        for done in library.pack(tensors.read(matrix), Format.INT4, place, threads, guide):
                            bar.update(done)


def _choose_effort(model: Architecture, matrices: list[Weight], name: str) -> Effort:
    """It depends on the model alone, so that the weights do too."""
    large = sum(matrix.outputs * matrix.inputs for matrix in matrices if not matrix.stacked) > _LARGE
    effort = Effort(texts=16, span=512) if large else Effort()
    enough = 4 * max(matrix.inputs for matrix in matrices) // effort.texts + 2
    effort = Effort(effort.texts, min(effort.length, enough, model.max_context), effort.span)
    logger.info(
        "Calibrating the int4 weights of %s on %d tokens of its own text, which can take minutes.%s%s",
        name,
        effort.texts * effort.length,
        " It is so large that it gets half the usual text, and less error feedback." * large,
        " Its experts get no error feedback." * any(matrix.stacked for matrix in matrices),
    )
    return effort


def _guides(layer: list[Inputs], span: int, pool: Executor) -> Iterator[tuple[Weight, list[Guide]]]:
    """Each matrix with its guide, or with one for each expert."""
    started = [start_guides(inputs.take_vectors(), span, pool) if inputs.vectors else () for inputs in layer]
    # All are finished first: the kernels' threads spin, and must not share the cores.
    guides = [
        [join(spans)] if inputs.squares is None else expert_guides(inputs.squares)
        for inputs, spans in zip(layer, started, strict=True)
    ]
    return ((matrix, own) for inputs, own in zip(layer, guides, strict=True) for matrix in inputs.matrices)


@contextmanager
def _single_threaded_workers(threads: int) -> Iterator[Executor]:
    """torch's own threads would make its sums, and so the weights, depend on their number."""
    before = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        torch.set_num_threads(1)
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
