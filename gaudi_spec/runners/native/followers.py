"""Finds the operations that can be done in the job of the one before them (kernels/followers.h).

Threads wait for each other at the end of every job. A dense layer has 14 operations, and this leaves seven jobs: five
large ones, and two norms, which for a few tokens the caller does alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile

from gaudi_spec.runners.native.abi import GROUP, MAX_BLOCKS, MAX_HEAD, PANEL, Kind
from gaudi_spec.runners.native.recorder import Operation, View


def count_followers(plan: Sequence[Operation]) -> Iterator[int]:
    """For each operation. A follower has none of its own."""
    at = 0
    while at < len(plan):
        count = _followers(plan[at], plan[at + 1 : at + 7])
        yield from (count, *[0] * count)
        at += 1 + count


def _followers(first: Operation, later: Sequence[Operation]) -> int:
    def alike(operation: Operation) -> bool:
        own = operation.numbers
        return own.get("wanted_only") == first.numbers.get("wanted_only") and not own.get("experts")

    later, numbers = list(takewhile(alike, later)), first.numbers
    if not (later and alike(first) and first.out):
        return 0
    if first.kind == Kind.NORM:
        return numbers["heads"] == 1 and _quantizes(later[0], first.out, numbers["inputs"])
    if first.kind == Kind.ATTEND:
        return numbers["inputs"] % GROUP == 0 and _quantizes(later[0], first.out, numbers["heads"] * numbers["inputs"])
    if first.kind != Kind.MATMUL or numbers["outputs"] > MAX_BLOCKS * GROUP:
        return 0
    twins = int(_is_twin(later[0], first))
    if later[twins:] and _quantizes(later[twins], first.out, numbers["outputs"]):
        return twins + 1
    return twins or _on_heads(later, first.out, numbers["outputs"])


def _quantizes(operation: Operation, out: View, width: int) -> bool:
    return operation.kind == Kind.QUANTIZE and operation.source == out and operation.numbers["inputs"] == width


def _is_twin(operation: Operation, product: Operation) -> bool:
    """Another product from the same input to the same outputs, as a gate has."""
    sides = [(one.kind, one.source, one.out, one.numbers.get("outputs")) for one in (operation, product)]
    return sides[0] == sides[1] and operation.numbers["format"] == product.numbers["format"]


def _on_heads(later: Sequence[Operation], out: View, width: int) -> int:
    """How many of them norm, turn or store whole heads of this output, each head by itself."""
    size = later[0].numbers.get("inputs", 0)
    if not 0 < size <= MAX_HEAD or size % PANEL or width % size or width > MAX_BLOCKS * size:
        return 0

    def fits(operation: Operation) -> bool:
        numbers = operation.numbers
        in_place = operation.kind == Kind.NORM and operation.source == operation.out and not numbers.get("span")
        if operation.kind == Kind.STORE:
            view, heads = operation.other, 2 * numbers["kv_heads"]
        elif operation.kind == Kind.ROPE or in_place:
            view, heads = operation.out, numbers["heads"]
        else:
            return False
        assert view
        start = view.offset - out.offset
        within = view.buffer == out.buffer and 0 <= start <= width - heads * size
        return within and start % size == 0 and numbers["inputs"] == size

    return len(list(takewhile(fits, later)))
