"""Captures the device sampler's graphs for every number of positions, and holds each to the host's choices."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gaudi_spec.card import graphs, tree_graphs
from gaudi_spec.card.choosing import Choosing, Verified
from gaudi_spec.card.drafting import CardTrees, Lane, Line
from gaudi_spec.card.graphs import Mode
from gaudi_spec.card.positions import (
    leaves_few_tokens,
    settings_fields,
)
from gaudi_spec.card.read_ahead import path_inputs
from gaudi_spec.card.tree_graphs import Form
from gaudi_spec.decoding.draft import ROOT, Draft
from gaudi_spec.decoding.request import Choice, Request
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling import host_sampler
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.decoding.tree import Tree
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.runners import tape as tapes
from gaudi_spec.runners.base import MAX_DRAFTS, Pass, Runner, Window
from gaudi_spec.runners.checks import FailedCheck, find_problem, report
from gaudi_spec.runners.queue import Queue

_BANNED = 2
_COMPARED = 128  # the most lines of logits that the host grows trees from
_GREEDY = (
    Settings(),
    Settings(repetition_penalty=3.0, bad_words_ids=((_BANNED,),), logit_bias={1: 2.0}, logprobs=2),
)
_SAMPLED = (  # one for each mode
    Settings(do_sample=True, temperature=1.5),
    Settings(do_sample=True, temperature=3.0, top_k=5, top_p=0.9),
    Settings(do_sample=True, top_p=0.15, min_p=0.02),
    Settings(do_sample=True, temperature=3.0, top_k=2 * graphs.BEST, top_p=0.1),
)


def warm_up_sampler(runner: Runner, drafts_among: int | None, blocks: bool = False) -> None:
    """For an assistant, `drafts_among` is how many of its tokens it may draft, and `blocks` whether in one pass."""
    if not (queue := runner.queue):
        return
    if drafts_among:
        check = partial(_check_trees, runner, queue, drafts_among, blocks)
    else:
        check = partial(_check_choices, queue, runner.vocab_size)
    if queue.chooses and (problem := find_problem(partial(check, _GREEDY))):
        queue.chooses = False
        report(FailedCheck("choosing tokens on the device", problem, "Logits go to the host instead, which is slower."))
    rejection = partial(_check_rejection, queue, runner.vocab_size, drafts_among)
    if queue.chooses and queue.samples and (problem := find_problem(lambda: check(_SAMPLED) or rejection())):
        queue.samples = False  # most likely the noise's hash, which needs int32 products that wrap around
        report(
            FailedCheck("sampling on the device", problem, "Sampled rounds send logits to the host, which is slower.")
        )


def _check_choices(queue: Queue, width: int, cases: tuple[Settings, ...]) -> str | None:
    """Each graph runs twice on different inputs, so that the second time is a replay."""
    draw = np.random.default_rng(0)
    for count in progress_bar(queue.sizes, description="Compiling the sampler", unit="size", logged=True):
        for seed in range(2):
            places = sorted({0, count - 1})
            logits = np.zeros((count, width), np.float32)
            logits[places] = 2 * draw.standard_normal((len(places), width), np.float32)
            logits[places, _BANNED] = logits.max() + 1
            for settings in cases:
                rows = {at: _row(replace(settings, seed=2 * at + seed), width) for at in places}
                for got, expected in _chosen(queue, logits, rows):
                    if not _agree(got, expected):
                        return f"at {count} positions it chose {got.token}, and the host {expected.token}."
    return None


def _check_trees(runner: Runner, queue: Queue, size: int, blocks: bool, cases: tuple[Settings, ...]) -> str | None:
    """The card must grow the trees that the host grows with the same code."""
    draw, host = np.random.default_rng(0), Queue()
    forms, host.rows = [form for form in queue.forms if not blocks or form[1] > 1], queue.rows
    for lanes, count in progress_bar(forms, description="Compiling the trees", unit="size", logged=True):
        for seed, settings in product(range(2), cases[:2]):
            logits = 3 * draw.standard_normal((2, min(count, _COMPARED), runner.vocab_size), np.float32)
            logits = np.resize(logits, (2, count, runner.vocab_size))
            rows = [_row(replace(settings, seed=2 * at + seed), runner.vocab_size) for at in range(lanes)]
            ways = (queue, host)[: 1 + (count <= _COMPARED)]
            grown = [_grown(_GivenLogits(runner, way, logits), rows, size, count // lanes * blocks) for way in ways]
            if grown[0] != grown[-1]:
                return f"for {lanes} rows it drafted other trees than the host."
    return _check_path(queue, runner.vocab_size) if forms and not blocks and cases is _GREEDY else None


def _check_path(queue: Queue, size: int) -> str | None:
    """The target's choices are the first cells of the record."""
    draft = Draft([1, 2, 1], parents=[ROOT, ROOT, 1], depths=[1, 1, 2])
    for choices, expected in (([2, 0, 1, 3], [2, 1, 3]), ([1, 3, 1, 2], [1, 3, 0])):
        tape = tapes.write(queue.rows, [path_inputs([(draft, range(4))], 4, 4)])
        tape[:4] = choices
        if queue.fetch(queue.run(tree_graphs.follow, queue.send(tape), size))()[:3].tolist() != expected:
            return "it followed another path through a tree than the host."
    return None


class _GivenLogits:
    """Stands for an assistant's runner, for two steps."""

    def __init__(self, runner: Runner, queue: Queue, logits: np.ndarray) -> None:
        self.rows, self.capacity, self.vocab_size = runner.rows, runner.capacity, runner.vocab_size
        self.traits, self.queue, self._logits = runner.traits, queue, list(logits)

    def plan(self, windows: Sequence[Window]) -> list[Pass]:
        return [Pass(windows, len(self._logits[0]), np.empty(0))]

    def launch(self, step: Pass, tape: Tensor, drafted: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.queue.send(self._logits.pop()), self.queue.run(torch.clone, tape)


def _grown(runner: Any, rows: list[Row], size: int, stride: int) -> list[Draft]:
    """The nodes of each row that are likely enough to have no ties."""
    trees = CardTrees(runner, runner.queue, {Tree(row, MAX_DRAFTS, MAX_DRAFTS): MAX_DRAFTS for row in rows}, size)
    roots = [Window(at, 0, [0], 1) for at in range(len(rows))]
    if stride:
        drafts = trees.blocks(runner.plan(roots)[0], stride, stride)
    elif not (drafts := trees.grow(roots, 2) or []):
        trees.extend(roots)
        trees.extend(roots)
        drafts = trees.drafts()
    lanes = [cast(Lane, draft.unread) for draft in drafts]
    drafts = [lane.draft(min(sum(chance > 0.01 for chance in lane.chances()), MAX_DRAFTS)) for lane in lanes]
    for draft in drafts:
        draft.settle()
    return drafts


def _check_rejection(queue: Queue, width: int, drafts_among: int | None) -> str | None:
    """At one size only, as few requests use this rule. Each side of the table of distributions is checked alone."""
    draw = np.random.default_rng(0)
    for count, line in product(queue.sizes[:1], range(2)):
        logits = 2 * draw.standard_normal((count, width), np.float32)
        row = _row(Settings(do_sample=True, acceptance="rejection", seed=line), width)
        if drafts_among and not _keeps_distribution(queue, logits, row, line, drafts_among):
            return "under the rejection rule it did not keep the distribution of a draft."
        if not (drafts_among or _judges_draft(queue, logits, row, line)):
            return "under the rejection rule it chose another token than the host."
    return None


def _keeps_distribution(queue: Queue, logits: np.ndarray, row: Row, line: int, size: int) -> bool:
    table = queue.send(np.zeros((2, size), np.float32))
    fields = settings_fields(1, [row], [range(1)], rejection=True)
    fields[0, graphs.FIELDS] = line
    queue.run(tree_graphs.open_beam, queue.send(logits), queue.upload([fields]), Mode.WHOLE, table, Form(1, 1), size)
    expected = torch.from_numpy(logits[0, :size]).softmax(-1).numpy()
    return np.abs(queue.fetch(table)()[line] - expected).sum() < 0.01


def _judges_draft(queue: Queue, logits: np.ndarray, row: Row, line: int) -> bool:
    """The draft is accepted by the table's first line, and rejected by its second."""
    token, table = int(logits[0].argmin()), np.full((2, logits.shape[1]), 1 / logits.shape[1], np.float32)
    table[:, token] = 0, 1
    on_host = Draft([token], drawn_from=[table[line]], parents=[ROOT], depths=[1])
    on_device = replace(on_host, drawn_from=[Line(queue.send(table), line)])
    on_device.parents = []  # only the choice after the root is read
    choosing = Choosing(queue, len(logits), [Verified(row, on_device, range(1))])
    choosing.launch(queue.send(logits), queue.upload(choosing.inputs))
    expected = host_sampler.choose(torch.from_numpy(logits[[0, 0]]), [row], [on_host])[0]
    return next(choosing.read(None)[row]).token == next(expected).token


def _chosen(queue: Queue, logits: np.ndarray, rows: dict[int, Row]) -> Iterator[tuple[Choice, Choice]]:
    tries = {False, not rows[0].greedy and leaves_few_tokens(rows[0].sampling)}
    for try_best in tries:
        verified = [Verified(row, Draft(recycle=lambda _: None), range(at, at + 1)) for at, row in rows.items()]
        choosing = Choosing(queue, len(logits), verified, try_best)
        choosing.launch(queue.send(logits), queue.upload(choosing.inputs))
        choices = choosing.read(None)
        for at, row in rows.items():
            yield next(choices[row]), _on_host(logits[at], row)


def _row(settings: Settings, width: int) -> Row:
    return Row(Request(tuple(range(0, min(width, 2000), 2)), settings), 0, None, width, time.perf_counter)


def _on_host(logits: np.ndarray, row: Row) -> Choice:
    return next(host_sampler.choose(torch.from_numpy(logits[None]), [row], [Draft()])[0])


def _agree(got: Choice, expected: Choice) -> bool:
    ids = [[choice.token, *(token for token, _ in choice.top_logprobs)] for choice in (got, expected)]
    return ids[0] == ids[1] and math.isclose(got.logprob or 0, expected.logprob or 0, abs_tol=0.01)
