"""A model's trees of drafts, which grow on the card and stay there for the target. `tree_graphs` has their layout."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from gaudi_spec.card import graphs, tree_graphs
from gaudi_spec.card.graphs import Mode
from gaudi_spec.card.positions import Position, mode_for, set_keys, settings_fields, upload_penalties
from gaudi_spec.card.read_ahead import ReadAhead
from gaudi_spec.card.tree_graphs import POSITIONS, Form
from gaudi_spec.decoding.draft import ROOT, Draft
from gaudi_spec.decoding.drafter import Drafter
from gaudi_spec.decoding.planning.chances import Count
from gaudi_spec.decoding.request import Origin
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.tree import Tree
from gaudi_spec.runners.base import MAX_DRAFTS, Pass, Runner, Window, ahead_for, beam_for, lanes_for, power_of_two
from gaudi_spec.runners.queue import Queue
from gaudi_spec.runners.tape import parent_placeholder, placeholder

_EMPTY, _BARRED = 200, 1e5  # handicaps: of a place in the beam that holds no node, and of a level that a row cannot use
_HOPELESS = 0.003  # a chance that is not worth a node on the host
# How often a model's second choice is right, its third and so on, over acceptance * (1 - acceptance). On SmolLM2.
_RUNNERS_UP = (0.58, 0.23, 0.12, 0.08, 0.05, 0.04, 0.03)
_tables: WeakKeyDictionary[Queue, Tensor] = WeakKeyDictionary()  # under the rejection rule, the drafts' distributions


@dataclass(frozen=True)
class Line:
    """A draft's distribution, as a line of a table that stays on the device."""

    table: Tensor  # [MAX_DRAFTS * rows, V]
    index: int

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.table.cpu().numpy()[self.index]


class _Done(NamedTuple):
    """A first step that has run ahead."""

    logits: Tensor
    lines: list[int]  # of each row's root


def form_for(runner: Runner, rows: int) -> Form:
    lanes = lanes_for(rows, runner.rows)
    return Form(lanes, beam_for(lanes) if runner.traits.tree_size else 1)


class Forecaster:
    """What one model's trees are expected to hold, before they have grown."""

    def __init__(self) -> None:
        self._rescues = Count()  # of wrong first choices by its runners-up, over those that SmolLM2's would make

    def chances(self, acceptance: float, depth: int, beam: int, kept: int) -> Sequence[float]:
        """The best first, if its first choices are right this often. A chain keeps one node a level."""
        runners_up = min(round(self._rescues.share(1, 2), 1), 1)
        return _chances(max(round(50 * acceptance), 1) / 50, runners_up, depth, beam, kept)

    def learn(self, children: Sequence[int], token: int) -> None:
        """From a root's children, the best first, and the token that came."""
        if token != children[0]:
            self._rescues.add(token in children, min(0.75 * sum(_RUNNERS_UP[: len(children) - 1]), 1), 0.99)


@lru_cache(4096)
def _chances(acceptance: float, runners_up: float, depth: int, beam: int, kept: int) -> Sequence[float]:
    odds = [acceptance, *(runners_up * share * acceptance * (1 - acceptance) for share in _RUNNERS_UP)]
    level, chances = [1.0], []
    for _ in range(depth):
        level = sorted((above * own for above in level[:beam] for own in odds), reverse=True)[:kept]
        chances += level
    return sorted(chances, reverse=True)


class CardTrees:
    """One round's. Steps are only noted until the drafts are asked for. Then all their inputs go up together.

    The record comes to the host with the target's tokens, unless it is needed sooner.
    """

    def __init__(
        self,
        runner: Runner,
        queue: Queue,
        depths: Mapping[Tree, int],
        vocab_size: int | None,
        reads_ahead: bool = False,
        last: CardTrees | None = None,
    ) -> None:
        """Each tree may grow to its depth. Without the target's `vocab_size`, its noise and penalties do not apply.

        A model that needs none of the target's states `reads_ahead`, and the `last` trees may hold its first step.
        """
        self._runner, self._queue, self._depths = runner, queue, depths
        self._rows = rows = [tree.row for tree in depths]
        self._size = min(vocab_size or runner.vocab_size, runner.vocab_size)
        self._same_ids = same_ids = vocab_size is not None
        self._mode = mode_for(rows, exact=False) if same_ids else Mode.GREEDY
        self._penalized = same_ids and any(row.penalties.active for row in rows)
        self._constrained = self._penalized and any(row.penalties.constraint for row in rows)
        self._penalties: dict[int, tuple[Tensor, Tensor]] = {}  # by the lines that each row has
        self._noted: list[Pass | _Done] = []
        self._lines: list[Sequence[int]] = []  # for each level, each row's line of the `table`
        self.table = self._table() if same_ids and any(row.uses_rejection for row in rows) else None
        self.form, self.beam = form_for(runner, len(rows)), 1
        self.kept, self.ranked = self.form.kept, self.form.ranked
        self.block = self.form.lanes * self.kept  # the cells of one field of a level
        self.levels = 0  # that have been launched
        self.clock: Callable[[], float] = time.perf_counter
        self.began: float | None = None  # when the card got its first step, unless that ran ahead
        self.tape: Tensor | None = None
        self.cells: np.ndarray | None = None  # the record, once it has arrived
        self._first_level = 0  # the cell where the newest begins
        self._roots: Sequence[Window] = ()
        self._reads_ahead, self._earlier = reads_ahead and not self._penalized, last.ahead if last else None
        self.ahead: ReadAhead | None = None

    def grow(self, roots: Sequence[Window], depth: int) -> list[Draft] | None:
        """All steps, from the windows that end in the roots. None if the trees are chains, which grow by `extend`."""
        room = min(self._runner.traits.tree_size, self._runner.capacity - max([window.end for window in roots]))
        beam = min(self.form.beam, room // max(depth - 1, 1))
        if beam < 2 or self._constrained or not (self._same_ids and all(tree.size for tree in self._depths)):
            return None
        self.beam = beam
        self.extend(roots)
        runs = [range(first, first + beam) for first in range(0, len(roots) * self.form.kept, self.form.kept)]
        tokens, parents = [list(map(placeholder, run)) for run in runs], [list[int]() for _ in runs]
        for done in range(depth - 1):
            # The parents of earlier levels have moved back in the record, by a level in each step.
            for run, own in zip(runs, parents, strict=True):
                own[:0] = [parent_placeholder((3 * done + 2) * self.block + cell) for cell in run]
            self.extend(
                [
                    Window(root.row, root.end + done * beam, ids, beam, False, tuple(own), len(own))
                    for root, ids, own in zip(roots, tokens, parents, strict=True)
                ]
            )
        return self.drafts()

    def extend(self, windows: Sequence[Window]) -> None:
        """Step, and draft a level for each row."""
        if self._constrained and self._noted:  # the next mask cannot do without the drafts so far
            self._launch(last=False)
        self._roots, earlier, self._earlier = self._roots or windows, self._earlier, None
        if (
            earlier
            and self._reads_ahead
            and earlier.form == self.form
            and (lines := earlier.lines(self._rows, windows))
        ):
            self._noted.append(_Done(earlier.logits, lines))
        else:
            (step,) = self._runner.plan(windows)
            self._noted.append(step)

    def read_ahead(self, drafts: Mapping[Row, tuple[Draft, range]], count: int) -> ReadAhead | None:
        """For a pass of `count` positions with these rows, if another tree is likely to follow.

        After a single level it is not, as that may be a probe. And a round that was waited for is being timed.
        """
        rows, width = self._rows, ahead_for(self.form.lanes) if self._runner.traits.tree_size else 0
        fits = count <= POSITIONS and all(root.end + width < self._runner.capacity for root in self._roots)
        going_on = all(row in drafts and row.remaining > 2 for row in rows) and self.cells is None
        if self._reads_ahead and 1 < self.levels < width and fits and going_on:
            starts = {row: root.end for row, root in zip(rows, self._roots, strict=True)}
            self.ahead = ReadAhead(self._runner, self.form, starts, drafts, count)
        return self.ahead

    def latest(self) -> list[int]:
        """Each row's last first choice, for the next windows."""
        return list(range(placeholder(0), placeholder(len(self._rows) * self.form.kept), -self.form.kept))

    def drafts(self) -> list[Draft]:
        if self._noted:
            self._launch(last=True)
        lanes = [Lane(self, at, tree, min(most, self.levels)) for at, (tree, most) in enumerate(self._depths.items())]
        return [Draft(unread=lane) if self._same_ids else lane.chain() for lane in lanes]

    def blocks(self, step: Pass, stride: int, depth: int) -> list[Draft]:
        """In place of all other calls: `depth` levels at most, from one pass with `stride` positions a row."""
        queue, rows, count = self._queue, self._rows, step.positions
        self._depths = {tree: min(most, depth, stride) for tree, most in self._depths.items()}
        runs = [range(at * stride, at * stride + most) for at, most in enumerate(self._depths.values())]
        parts = [step.inputs]
        if self._mode is not Mode.GREEDY:
            parts.append(fields := settings_fields(count, rows, runs, self.table is not None))
            keys = [key for row, run in zip(rows, runs, strict=True) for key in row.draft_keys(len(run))]
            set_keys(fields, [at for run in runs for at in run], keys)
            if self.table is not None:
                fields[:, graphs.FIELDS] = range(count)
        self.levels, self._lines = stride, [range(level, count, stride) for level in range(stride)]
        ranking = self._ranking(stride)
        tape, self.began = queue.upload([*parts, *ranking]), self.clock()
        scores, tape = self._runner.launch(step, tape, None)
        if self._penalized:  # a grammar's mask is known only for the first draft
            pairs = zip(rows, runs, strict=True)
            positions = [
                Position(at, row, ()) for row, run in pairs for at in run[: 1 if row.penalties.constraint else None]
            ]
            scores = queue.run(graphs.penalize, scores, *upload_penalties(queue, scores, positions))
        arguments = self._mode, self.table, self.form, self._size, stride
        self._finish(*queue.run(tree_graphs.open_block, scores, tape, *arguments), ranks=bool(ranking))
        return self.drafts()

    def wait(self) -> np.ndarray:
        if self.cells is None:
            self.cells = self._queue.fetch(self._result)()
        return self.cells

    @cached_property
    def numbers(self) -> list[int]:
        """The cells that are in use."""
        return self.wait()[: self._first_level + 3 * self.block * self.levels].astype(int).tolist()

    def cell(self, lane: int, level: int) -> int:
        """Of the level's first token. Its cost is a `block` further on, and its parent two."""
        return self._first_level + 3 * self.block * (self.levels - 1 - level) + lane * self.kept

    def drawn_from(self, lane: int, count: int) -> list[Line]:
        sampled = self.table is not None and self._rows[lane].uses_rejection
        return [Line(self.table, lines[lane]) for lines in self._lines[:count]] if sampled else []  # type: ignore[arg-type]

    def _table(self) -> Tensor:
        queue, shape = self._queue, (MAX_DRAFTS * power_of_two(self._queue.rows), self._size)
        if queue not in _tables or _tables[queue].shape != shape:
            _tables[queue] = queue.send(np.zeros(shape, np.float32))
        return _tables[queue]

    def _launch(self, last: bool) -> None:
        queue, noted, self._noted = self._queue, self._noted, []
        drafted, before = self.tape, [list[int]()] * len(self._rows)
        if self._constrained and self.levels:
            cells, self._penalties = self.wait(), {}
            before = [[int(cells[self.cell(at, level)]) for level in range(self.levels)] for at in range(len(before))]
        ranking = self._ranking(self.levels + len(noted)) if last else []
        tape = queue.upload([*self._inputs(noted), *ranking])
        if not self.levels and isinstance(noted[0], Pass):
            self.began = self.clock()
        for step in noted:
            scores, tape = (step.logits, tape) if isinstance(step, _Done) else self._runner.launch(step, tape, drafted)
            if self._penalized and isinstance(
                step, Pass
            ):  # for all but a grammar, the committed text is enough to guess by
                if (each := step.windows[0].wanted) not in self._penalties:
                    lines = [(at // each, at) for at in range(each * len(before))]
                    positions = [Position(at, self._rows[lane], before[lane]) for lane, at in lines]
                    self._penalties[each] = upload_penalties(queue, scores, positions)
                scores = queue.run(graphs.penalize, scores, *self._penalties[each])
            result, tape = queue.run(tree_graphs.open_beam, scores, tape, self._mode, self.table, self.form, self._size)
            drafted = None
        self.levels += len(noted)
        self._finish(result, tape, ranks=bool(ranking))

    def _finish(self, result: Tensor, tape: Tensor, ranks: bool) -> None:
        if ranks:
            result, tape = self._queue.run(tree_graphs.rank, tape, self.form)
            self._first_level = 3 * self.form.lanes * self.form.ranked
        self._result, self.tape, self.cells = result, tape, None

    def _inputs(self, steps: Sequence[Pass | _Done]) -> Iterator[np.ndarray]:
        """Those of each step, and of the level after it."""
        rows, lanes, first, end = self._rows, self.form.lanes, self.levels, self.levels + len(steps)
        if sampled := self._mode is not Mode.GREEDY:
            runs = [range(lane, len(steps) * lanes, lanes) for lane in range(len(rows))]
            fields = settings_fields(len(steps) * lanes, rows, runs, self.table is not None)
            keys = [key for row in rows for key in row.draft_keys(end)[first:]]
            set_keys(fields, [at for run in runs for at in run], keys)
            if self.table is not None:
                fields[:, graphs.FIELDS] = range(first * lanes, end * lanes)
                self._lines += [range(level * lanes, (level + 1) * lanes) for level in range(first, end)]
        for at, step in enumerate(steps):
            if isinstance(step, Pass):
                yield step.inputs
            if sampled:
                yield fields[at * lanes : (at + 1) * lanes]
            if isinstance(step, Pass):
                yield _beam_inputs(self.form, self.beam, first + at, step.positions)
            else:
                yield np.repeat(step.lines + [0] * (lanes - len(rows)), self.form.beam)
                yield _beam_inputs(self.form, self.beam, 0, 1)[lanes * self.form.beam :]

    def _ranking(self, levels: int) -> list[np.ndarray]:
        """The inputs of `rank`, unless all rows take chains."""
        if not (self._same_ids and any(tree.size for tree in self._depths)):
            return []
        depths = np.arange(levels, levels - MAX_DRAFTS, -1)
        offsets = np.where(depths > 1, self.form.kept * (1 + levels - depths) - 1 - (depths - 2) * self.beam, -1)
        most = np.zeros((self.form.lanes, 1))
        most[: len(self._rows), 0] = list(self._depths.values())
        return [depths, offsets, _BARRED * ((depths < 1) | (depths > most))]


@cache
def _beam_inputs(form: Form, beam: int, level: int, positions: int) -> np.ndarray:
    """For `open_beam`, where each row has opened `beam` nodes, or at level 0 its root."""
    opened, places = beam if level else 1, np.arange(form.beam)
    own = np.minimum(places, opened - 1)
    lines = np.minimum(opened * np.arange(form.lanes)[:, None] + own, positions - 1)
    return np.concatenate([lines.ravel(), _EMPTY * (places >= opened), (own + 1 + (level - 1) * beam) * (level > 0)])


class Lane:
    """One row's `Unread` drafts."""

    __slots__ = ("_at", "_depth", "_forecaster", "_hits", "_tree", "drafter", "origin", "trees")

    def __init__(self, trees: CardTrees, at: int, tree: Tree, depth: int) -> None:
        self.trees, self._at, self._tree, self._depth = trees, at, tree, depth
        self._hits: list[bool] | None = None
        self.origin: Origin = "assistant"

    def plant(self, drafter: Drafter, forecaster: Forecaster) -> None:
        """Leave them to the row's tree: as they are, unless the host must see them before the target does."""
        tree, self.drafter, self.origin, self._forecaster = self._tree, drafter, drafter.origin, forecaster
        if not _needs_tokens(tree.row):
            tree.expect(self)
        elif not tree.size:
            tree.graft(self.chain(), drafter, self._depth)
        else:
            opened = {0: tree.root}
            for name, token, confidence, parent in self.nodes():
                if node := opened.get(parent):
                    node.opened += (drafter,) * (drafter not in node.opened)
                    opened[name] = node.add(token, drafter, confidence)

    def nodes(self) -> Iterator[tuple[int, int, float, int]]:
        """Those with any hope, parents first: each one's name (-1 if it has none), token, confidence and parent."""
        trees, costs = self.trees, {0: 0.0}
        for level in range(self._depth):
            first = trees.cell(self._at, level)
            fields = trees.wait()[first + trees.block * np.arange(3)[:, None] + np.arange(trees.kept)]
            for place, (token, cost, parent) in enumerate(fields.T.tolist()):
                if parent in costs and (math.exp(-cost) > _HOPELESS or not place):
                    name = level * trees.beam + place + 1 if place < trees.beam else -1
                    costs[name] = cost
                    yield name, int(token), math.exp(costs[parent] - cost), int(parent)

    def chances(self) -> list[float]:
        trees = self.trees
        firsts = [trees.cell(self._at, level) + trees.block for level in range(self._depth)]
        return np.exp(-trees.wait()[np.add.outer(firsts, range(trees.kept))]).ravel().tolist()

    def chain(self) -> Draft:
        """The first choices, if the beam is 1."""
        firsts = [(token, confidence) for name, token, confidence, _ in self.nodes() if name > 0]
        tokens, confidences = map(list, zip(*firsts, strict=True))
        return Draft(tokens, confidences, self.trees.drawn_from(self._at, len(tokens)))

    def in_cache(self, committed: Sequence[int]) -> Sequence[int]:
        """The tokens that the model's own row holds after the root, as a chain."""
        if (trees := self.trees).ahead:
            return trees.ahead.commit(self._tree.row, committed)
        levels = range(min(self._depth, trees.levels - 1) if trees.beam == 1 else 0)
        return [trees.numbers[trees.cell(self._at, level)] for level in levels]

    def forecast(self, acceptance: float) -> Sequence[float]:
        trees, size, chances = self.trees, self._tree.size, self._forecaster.chances
        if not size:
            return chances(acceptance, self._depth, 1, 1)
        return chances(acceptance, self._depth, trees.beam, trees.kept)[: min(size, trees.ranked)]

    def draft(self, count: int) -> Draft:
        trees, origins = self.trees, [self.origin] * count
        if not self._tree.size:
            first, level = placeholder(trees.cell(self._at, 0)), 3 * trees.block
            tokens = list(range(first, first + count * level, level))
            parents, depths = list(range(ROOT, count - 1)), list(range(1, count + 1))
            return Draft(tokens, [], trees.drawn_from(self._at, count), self, parents, depths, origins)
        token, field = placeholder(self._at * trees.ranked), trees.form.lanes * trees.ranked
        parent, depth = parent_placeholder(field) + token + 1, token - 2 * field
        tokens, parents, depths = [list(range(first, first - count, -1)) for first in (token, parent, depth)]
        parents[:1] = [ROOT][:count]  # so that a single draft is a chain
        return Draft(tokens, [], [], self, parents, depths, origins)

    def seconds(self) -> float:
        self.trees.wait()
        return 0 if self.trees.began is None else self.trees.clock() - self.trees.began

    def resolve(self, draft: Draft) -> None:
        numbers = self.trees.numbers
        draft.tokens = [numbers[-1 - token] if token < 0 else token for token in draft.tokens]
        if self._tree.size:
            draft.parents = [numbers[-2 - parent] - 1 if parent < ROOT else parent for parent in draft.parents]
            draft.depths = [numbers[-1 - depth] if depth < 0 else depth for depth in draft.depths]

    def first_choices(self, committed: Sequence[int]) -> list[bool]:
        if self._hits is None:
            self._hits, trees, name = [], self.trees, 0
            numbers, beam, block, first = trees.numbers, trees.beam, trees.block, trees.cell(self._at, 0)
            if not self._tree.row.fixed_length:
                self._forecaster.learn(numbers[first : first + trees.kept], committed[0])
            for level, token in enumerate(committed[: self._depth]):
                parents = numbers[first + 2 * block : first + 2 * block + trees.kept]
                if name not in parents:
                    break
                self._hits.append(numbers[first + (place := parents.index(name))] == token)
                while place < beam and not (numbers[first + place] == token and parents[place] == name):
                    place += 1
                name, first = level * beam + place + 1 if place < beam else -1, first - 3 * block
        return self._hits


def _needs_tokens(row: Row) -> bool:
    """Whether a position's penalties depend on the drafts before it, or on their number."""
    return row.penalties.follows_drafts or 0 < row.settings.min_new_tokens - len(row.completion.token_ids) <= MAX_DRAFTS
