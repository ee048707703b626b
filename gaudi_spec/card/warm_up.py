"""Captures the device sampler's graphs for every number of positions, and holds each to the host's choices."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch

from gaudi_spec.card import graphs
from gaudi_spec.card.choosing import Choosing, Verified
from gaudi_spec.card.drafting import Line
from gaudi_spec.card.graphs import Mode
from gaudi_spec.card.positions import (
    leaves_few_tokens,
    mode_for,
    set_keys,
    settings_fields,
    upload_penalties,
)
from gaudi_spec.decoding.draft import ROOT, Draft
from gaudi_spec.decoding.request import Choice, Request
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling import host_sampler
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.runners.base import Runner
from gaudi_spec.runners.checks import FailedCheck, find_problem, report
from gaudi_spec.runners.queue import Queue

_BANNED = 2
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


def warm_up_sampler(runner: Runner, drafts_among: int | None) -> None:
    """For an assistant, `drafts_among` is how many of its tokens it may draft."""
    if not (queue := runner.queue):
        return
    check = partial(_check_all, queue, runner.vocab_size, drafts_among)
    if queue.chooses and (problem := find_problem(partial(check, _GREEDY))):
        queue.chooses = False
        report(FailedCheck("choosing tokens on the device", problem, "Logits go to the host instead, which is slower."))
    rejection = partial(_check_rejection, queue, runner.vocab_size, drafts_among)
    if queue.chooses and queue.samples and (problem := find_problem(lambda: check(_SAMPLED) or rejection())):
        queue.samples = False  # most likely the noise's hash, which needs int32 products that wrap around
        report(
            FailedCheck("sampling on the device", problem, "Sampled rounds send logits to the host, which is slower.")
        )


def _check_all(queue: Queue, width: int, drafts_among: int | None, cases: tuple[Settings, ...]) -> str | None:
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
                on_device = partial(_drafted, size=drafts_among) if drafts_among else _chosen
                for got, expected in on_device(queue, logits, rows):
                    if not _agree(got, expected):
                        return f"at {count} positions it chose {got.token}, and the host {expected.token}."
    return None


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
    queue.run(graphs.draft, queue.send(logits), queue.upload([fields]), Mode.WHOLE, table, 1, size)
    expected = torch.from_numpy(logits[0, :size]).softmax(-1).numpy()
    return np.abs(queue.fetch(table)()[line] - expected).sum() < 0.01


def _judges_draft(queue: Queue, logits: np.ndarray, row: Row, line: int) -> bool:
    """The draft is accepted by the table's first line, and rejected by its second."""
    token, table = int(logits[0].argmin()), np.full((2, logits.shape[1]), 1 / logits.shape[1], np.float32)
    table[:, token] = 0, 1
    on_host = Draft([token], drawn_from=[table[line]], parents=[ROOT])
    on_device = replace(on_host, drawn_from=[Line(queue.send(table), line)])
    choosing = Choosing(queue, len(logits), [Verified(row, on_device, range(1))])
    choosing.launch(queue.send(logits), queue.upload(choosing.inputs))
    expected = host_sampler.choose(torch.from_numpy(logits[[0, 0]]), [row], [on_host])[0]
    return next(choosing.read(None)[row]).token == next(expected).token


def _chosen(queue: Queue, logits: np.ndarray, rows: dict[int, Row]) -> Iterator[tuple[Choice, Choice]]:
    verified = [Verified(row, Draft(), range(at, at + 1)) for at, row in rows.items()]
    for try_best in {False, not rows[0].greedy and leaves_few_tokens(rows[0].sampling)}:
        choosing = Choosing(queue, len(logits), verified, try_best)
        choosing.launch(queue.send(logits), queue.upload(choosing.inputs))
        choices = choosing.read(None)
        for at, row in rows.items():
            yield next(choices[row]), _on_host(logits[at], row)


def _drafted(queue: Queue, logits: np.ndarray, rows: dict[int, Row], size: int) -> Iterator[tuple[Choice, Choice]]:
    """Only what must be exact is compared: no cut that may fall after the best tokens, and no penalties."""
    members, scores = list(rows.values()), queue.send(logits)
    mode = mode_for(members, exact=True)
    if mode in (Mode.TOP_P, Mode.BOTH):
        return
    if members[0].penalties.active:
        queue.run(graphs.penalize, scores, *upload_penalties(queue, scores, []))
        return
    fields = settings_fields(len(logits), members, [range(at, at + 1) for at in rows], rejection=False)
    set_keys(fields, list(rows), [row.draft_key(0) for row in members])
    tokens = queue.fetch(queue.run(graphs.draft, scores, queue.upload([fields]), mode, None, len(logits), size)[0])()
    for at, row in rows.items():
        yield Choice(int(tokens[at])), _on_host(logits[at, :size], row)


def _row(settings: Settings, width: int) -> Row:
    return Row(Request(tuple(range(0, min(width, 2000), 2)), settings), 0, None, width, time.perf_counter)


def _on_host(logits: np.ndarray, row: Row) -> Choice:
    return next(host_sampler.choose(torch.from_numpy(logits[None]), [row], [Draft()])[0])


def _agree(got: Choice, expected: Choice) -> bool:
    ids = [[choice.token, *(token for token, _ in choice.top_logprobs)] for choice in (got, expected)]
    return ids[0] == ids[1] and math.isclose(got.logprob or 0, expected.logprob or 0, abs_tol=0.01)
