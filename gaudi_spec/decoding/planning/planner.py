"""The round's one owner: it grows a tree for each row, and keeps the nodes that pay. None at all is a legal plan.

To open a node is to ask a drafter for its children. The going rate is the tokens that a unit of time brings of late.

1. The free drafters open every node that is likely enough to be verified.
2. A model opens the likeliest nodes that it has not read, several in a step, whoever proposed them. It goes on while
   the gain that is expected exceeds the going rate times its cost. After each step the free drafters go on too.
3. The best nodes of all rows are kept, as many as give the most tokens a second at the measured cost of a window.

A row is paced by those rules, unless its request has fixed the length of its drafts. `tree` has the terms for nodes.
The other files here answer the planner's questions: `chances` how likely a node is, `costs` what a step takes, `payoff`
what a choice is worth, `opening` which nodes a drafter should see, and `admission` whether reading a prompt pays.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gaudi_spec.decoding.draft import Draft, Unread
from gaudi_spec.decoding.drafter import Drafter, ModelDrafter
from gaudi_spec.decoding.planning import opening
from gaudi_spec.decoding.planning.admission import Admission, Outcome
from gaudi_spec.decoding.planning.chances import Chances, Count
from gaudi_spec.decoding.planning.costs import Costs, DrafterCosts
from gaudi_spec.decoding.planning.payoff import Cut, Payoff, weigh_by_lag
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.tree import Node, Tree
from gaudi_spec.runners.base import MAX_DRAFTS, Runner, Window

log = logging.getLogger(__name__)

_BATCH_MARGIN = 0.25  # by how much the drafts of a wide batch must promise to beat plain decoding
_GUESSABLE = 0.5  # a row of less `ease` is expected to go at the speed of plain decoding
_TRIAL_STEPS = 3  # the most that a model takes in a round, until one has been timed
_FLOOR_ROUNDS = 4  # over which the floor is averaged
_FLOOR_SLACK = 0.8  # trees are grown for a floor this much lower, since the next round's may be
_FEWEST_ROUNDS = 0.25  # for each token, however good a model is
_HANDSOME_GAIN = 0.15  # tokens for each row. If a model is refused in spite of that, its backlog is to blame
_PAYING = 1.1  # a speed-up. Above it, one round without drafts is no reason to launch the next ahead, or to rest
_PATIENCE, _LONGEST_REST = 4, 7  # rounds
_PLANNING_SHARE = 0.005  # of the time, that planning may take while it finds nothing


class _Step(NamedTuple):
    """What to ask of a model next."""

    nodes: Sequence[Node] = ()
    depth: int = 1
    gain: float = 0.0  # in tokens, of this step and of those that are likely to follow it
    size: int | None = None  # the most nodes of a row that are worth verifying, if a card ranks them


class Planner:
    """Each step of the target has a `plan` before it, and an `observe` after it."""

    def __init__(self, target: Runner, drafters: Sequence[Drafter], clock: Callable[[], float]) -> None:
        self._target, self._drafters, self._clock = target, drafters, clock
        self._costs = costs = Costs(target)
        self._models = {one: DrafterCosts(costs, target, one) for one in drafters if isinstance(one, ModelDrafter)}
        self._warnings: set[str] = set()
        self._chances: WeakKeyDictionary[Row, Chances] = WeakKeyDictionary()
        # Of the current round:
        self._trees: list[Tree] = []
        self._rooms: dict[Drafter, dict[Tree, int]] = {}  # how deep each drafter can go, in the trees where it can
        self._with_prefill = self._under_way = False
        self._ends = 0.0, 0.0  # of the last two rounds
        self._began = self._model_seconds = 0.0
        self._compilations = 0
        self._drafted_rows = 1  # by a model
        self.wants_drafts = True  # if not, a device may launch the next step ahead of its plan
        self.forget()

    def forget(self) -> None:
        """Forget what the texts so far have taught, but not what steps cost."""
        self._shared = {greedy: Chances() for greedy in (False, True)}
        self._admissions = {model: Admission(model, costs) for model, costs in self._models.items()}
        # Of late:
        self._speedup = Count()  # a row's tokens as hits, and the time in plain steps as tries
        self._floor = 0.0  # the chance that a node has needed to be verified
        self._rows: Sequence[Row] = ()
        self._fruitless = self._rest = 0  # rounds that wanted no drafts, and those still to go unplanned

    def begin(self, row: Row) -> None:
        # At a fixed length a request learns by itself, so that its statistics repeat and tell nothing of other texts.
        self._chances[row] = Chances() if row.fixed_length else self._shared[row.greedy]
        for drafter in self._drafters:
            drafter.begin(row)
        wants_tree = row.settings.tree_size and row.settings.num_assistant_tokens != 0
        if wants_tree and (reason := self._why_no_tree(row)) and reason not in self._warnings:
            self._warnings.add(reason)
            log.warning("tree_size makes no tree, since %s.", reason)

    def end(self, row: Row) -> None:
        for drafter in self._drafters:
            drafter.end(row)

    def plan(self, rows: Sequence[Row], closed: bool, with_prefill: bool, under_way: bool) -> list[Draft]:
        """`closed` says that no further prompt will come, and `with_prefill` that the step also reads a chunk of one.

        A step that is already `under_way` on a device takes no drafts, but it is found out whether any are wanted.
        """
        self._began, self._model_seconds, self._compilations = self._clock(), 0.0, self._target.compilations
        self._with_prefill, self._under_way, self._rows = with_prefill, under_way, rows or self._rows
        self.wants_drafts = any(row.settings.num_assistant_tokens for row in rows)
        self._rest, self._drafted_rows = self._rest - 1, 1
        # Drafts are judged against a plain step, so one is timed first, unless a fixed length rules it out. Beside a
        # chunk the arithmetic units are busy already, and drafts would only delay that prompt.
        may_pace = self._rest < 0 and not with_prefill and (self.wants_drafts or self._costs.knows(len(rows)))
        self._trees = trees = self._plant(rows, may_pace, closed)
        self._rooms = {drafter: _rooms(drafter, trees) for drafter in self._drafters}
        if not any(self._rooms.values()) and not (self._models and any(tree.depth for tree in trees)):
            return [Draft() for _ in rows]

        cut = self._grow_trees(closed, under_way)
        self.wants_drafts |= any(cut.counts) or self._speedup.share(1, 1) > _PAYING
        self._floor += (cut.floor - self._floor) / _FLOOR_ROUNDS
        self._rest_if_fruitless()
        return [tree.draft(0 if under_way else count) for tree, count in zip(trees, cut.counts, strict=True)]

    def observe(
        self, windows: Sequence[Window], drafts: Sequence[Draft], committed: Sequence[Sequence[int]], uneven: bool
    ) -> None:
        """Learn from the new tokens and the time. An `uneven` round began or ended a run of steps launched ahead."""
        trees, gained = self._trees, 0.0
        asked = [(drafter, rooms) for drafter, rooms in self._rooms.items() if rooms]
        for tree, draft, tokens in zip(trees, drafts, committed, strict=False):
            self._chances[tree.row].learn(tree, tokens, self._drafted_rows)
            for drafter, rooms in asked:
                if tree in rooms:
                    drafter.observe(tree, tokens, draft.logits)
            gained += tree.root.chance * (len(tokens) - 1)

        now, costs = self._clock(), self._costs
        # A device works on while the host stalls, so the round after that is too short to be timed by itself.
        seconds = (now - self._ends[0]) / 2 if self._under_way else now - self._began
        self._ends = self._ends[1], now
        if self._target.compilations == self._compilations and not uneven:
            widths = [len(window.tokens) for window in windows]
            (costs.record_prefill if self._with_prefill else costs.record_step)(widths, seconds - self._model_seconds)
        if trees and costs.unit and not self._with_prefill:
            # A round counts for four steps at most, so that an outlier does not distort the average.
            steps = 1 if uneven else min(seconds / costs.unit / costs.plain(len(trees)), 4)
            self._speedup.add(1 + gained / len(trees), steps, memory=0.97)

    def advice(self) -> str | None:
        """Why no model pays for the latest rows, if none does."""
        if not self._rows:
            return None
        chances = self._chances[self._rows[0]]
        reasons = [
            admission.advice(chances.acceptance(model), chances.doubt(model), len(self._rows))
            for model, admission in self._admissions.items()
        ]
        return reasons[0] if reasons and all(reasons) else None

    def _plant(self, rows: Sequence[Row], may_pace: bool, closed: bool) -> list[Tree]:
        """A root for each row, with the limits of its tree."""
        traits, trees, worths = self._target.traits, [], [1.0] * len(rows)
        for row in rows:
            length, size = row.settings.num_assistant_tokens, row.settings.tree_size
            slots = min(traits.chunk - row.uncached, self._target.capacity - len(row.ids), size or traits.chunk)
            # The target adds a token of its own.
            depth = min(row.remaining - 1, slots * traits.drafts, MAX_DRAFTS * may_pace if length is None else length)
            if traits.rope_switch is not None and not row.long:
                depth = min(depth, traits.rope_switch - len(row.ids))
            chain = row.uses_rejection or (row.fixed_length and not size)
            trees.append(Tree(row, max(depth, 0), 0 if chain else min(slots, traits.tree_size)))
        if closed and len(rows) > 1:
            can_draft = [tree.depth > 0 and self._chances[tree.row].ease(tree.row) > _GUESSABLE for tree in trees]
            alone, together = self._costs.alone(len(rows)), self._costs.plain(len(rows))
            worths = weigh_by_lag([row.remaining for row in rows], can_draft, alone, together)
        for tree, worth in zip(trees, worths, strict=True):
            tree.root.chance = worth
            tree.least = 0 if tree.row.fixed_length else _FLOOR_SLACK * self._floor
        return trees

    def _grow_trees(self, closed: bool, under_way: bool) -> Cut:
        """The three steps at the top of this file."""
        rows = len(self._trees)
        # Plain decoding is always on offer. A batch's costs are known less well, so its drafts must promise more.
        speedup = max(self._speedup.share(1, 1), 1 + _BATCH_MARGIN * (1 - 1 / rows))
        payoff = Payoff(self._trees, speedup * rows / self._costs.plain(rows), self._costs.of_windows)
        # The free drafters would keep an idle card waiting. They can go below the roots while its model works.
        card_is_idle = any(model.on_card and self._rooms[model] for model in self._models)
        cut = self._ask_free_drafters(payoff, roots_only=card_is_idle)
        for model in self._models:
            step, taken = self._first_step(model, payoff, cut, closed, under_way), 0
            while step.nodes:
                self._ask_model(model, step)
                taken += 1
                card_is_idle = False
                cut = self._ask_free_drafters(payoff)
                step = _Step() if model.whole_branch else self._next_step(model, payoff, cut, taken)
        return self._ask_free_drafters(payoff) if card_is_idle and any(tree.best for tree in self._trees) else cut

    def _ask_free_drafters(self, payoff: Payoff, roots_only: bool = False) -> Cut:
        """Let them go on, a level at a time, and find the best use of the trees as they then stand."""
        able = [drafter for drafter, rooms in self._rooms.items() if rooms and drafter not in self._models]
        for tree in [tree for tree in self._trees if able or tree.changed]:
            chances, free = self._chances[tree.row], [drafter for drafter in able if tree in self._rooms[drafter]]
            chances.weigh(tree)
            while free and (nodes := opening.for_free_drafter(tree, free[0])):
                for drafter in free:
                    _grow(drafter, nodes, 1, self._rooms[drafter][tree])
                chances.weigh(tree)
                if roots_only:
                    break
        return payoff.cut()

    def _first_step(self, model: ModelDrafter, payoff: Payoff, cut: Cut, closed: bool, under_way: bool) -> _Step:
        """It has a backlog to read before it can open a root. If it does not pay, it is probed now and then."""
        rooms, admission, plain = self._rooms[model], self._admissions[model], self._costs.plain(len(self._trees))
        step = self._next_step(model, payoff, cut, taken=0)
        outcome: Outcome = "drafted" if step.nodes else "not worth it" if rooms else "no room"
        if paced_rows := [node.row for node in step.nodes if node.parent is None and not node.row.fixed_length]:
            rounds_a_token = max(1 - self._chances[paced_rows[0]].acceptance(model), _FEWEST_ROUNDS)
            if not admission.admits(paced_rows, step.gain / payoff.rate * rounds_a_token, plain):
                outcome = "backlog" if step.gain > _HANDSOME_GAIN * len(paced_rows) else "not worth it"
                step = step._replace(nodes=[node for node in step.nodes if node.row.fixed_length])
        admission.outcomes[outcome] += 1
        idle = None if step.nodes else next((tree for tree in rooms if not tree.row.fixed_length), None)
        if idle and admission.probes(idle.row, plain, under_way):
            step = _Step([idle.root], size=0)
        self.wants_drafts |= bool(step.nodes)
        if under_way:
            return _Step()
        if step.nodes and len(self._trees) > 1 and not closed:
            # A long backlog is read a chunk in each round, so that the other rows do not wait for a whole prompt.
            rows = [node.row for node in step.nodes if node.parent is None and not opening.always_drafted(node.tree)]
            began, behind = self._clock(), model.prefill(rows, self._models[model].chunk)
            self._model_seconds += self._clock() - began
            return step._replace(nodes=[node for node in step.nodes if node.row not in behind])
        return step

    def _next_step(self, model: ModelDrafter, payoff: Payoff, cut: Cut, taken: int) -> _Step:
        """After `taken` steps in this round. Rows of a fixed length get their nodes anyway, and others if that pays."""
        costs, rooms = self._models[model], self._rooms[model]
        most = MAX_DRAFTS if costs.measured or model.drafts_blocks else _TRIAL_STEPS
        price = payoff.rate * costs.token()
        gains: dict[Node, float] = {}
        for tree, room in rooms.items():
            if taken < (tree.depth if tree.row.fixed_length else most) and (not taken or model in tree.root.opened):
                chances = self._chances[tree.row]
                acceptance = chances.acceptance(model)
                gains |= opening.for_model(tree, model, room, acceptance * chances.ease(tree.row), cut.floor, price)
        fixed = [node for node in gains if node.row.fixed_length]
        fixed_depth = max([rooms[node.tree] for node in fixed], default=0)

        gain, depth, size = 0.0, 0, None
        if paced := {node: own for node, own in gains.items() if not node.row.fixed_length}:
            rows = len({node.tree for node in gains})
            first, further = costs.of_steps(rows, max(opening.at_risk(gains), rows))
            first = 0 if fixed else first  # that step is taken in any case
            if model.on_card:
                trees = [node.tree for node in paced]
                deepest = min(most, max([rooms[tree] for tree in trees]))
                depths = range(deepest if model.drafts_blocks else 1, deepest + 1)
                forecasts = ((depth, model.forecast(acceptance, depth, trees)) for depth in depths)
                gain, depth, size = payoff.of_fixed_trees(paced, forecasts, cut, first, further)
            elif model.whole_branch:
                gain, depth = payoff.of_branches(paced, acceptance, cut, first, further)
            else:
                gain, depth = payoff.of_step(paced, acceptance, cut, first, further)
        levels = max(min(depth, most), fixed_depth) if model.whole_branch else 1
        return _Step(list(gains) if depth else fixed, levels, gain, size)

    def _ask_model(self, model: ModelDrafter, step: _Step) -> None:
        """Take the step, and charge its time to the model."""
        costs, trees = self._models[model], {node.tree for node in step.nodes}
        backlog = sum(model.backlog(node.row) - 1 for node in step.nodes if node.parent is None)
        rows, steps = len(trees), 1 if model.drafts_blocks else step.depth
        self._drafted_rows = max(self._drafted_rows, rows)
        compilations, began = model.runner.compilations, self._clock()
        _grow(model, step.nodes, step.depth, MAX_DRAFTS)
        unread = self._forecast_unread(model, trees, step.size)

        timed = costs.is_due(rows, backlog)
        on_card = unread.seconds() if unread and timed else None
        if timed and on_card != 0:
            # Beside a card, the host's own time does not grow with the depth, so it counts with the target's step.
            seconds = on_card if on_card and not costs.prefills(rows, backlog) else self._clock() - began
            if model.runner.compilations == compilations:
                costs.record(rows, len(step.nodes), steps, backlog, seconds)
        else:  # the device is still at it, or began ahead of this round
            seconds = steps * costs.of_steps(rows, rows)[0] * self._costs.unit
            seconds = seconds if unread else max(seconds, self._clock() - began)
        self._model_seconds += seconds

    def _forecast_unread(self, model: ModelDrafter, trees: Collection[Tree], size: int | None) -> Unread | None:
        """Drafts that stay on a card are weighed by their forecast. Returns those of any one row, if there are some."""
        unread = None
        for tree in trees:
            if tree.unread:
                unread, chances = tree.unread, self._chances[tree.row]
                forecast = unread.forecast(chances.acceptance(model))[: None if tree.row.fixed_length else size]
                worth = tree.root.chance * chances.ease(tree.row)
                tree.awaited = [worth * chance for chance in forecast]
        return unread

    def _rest_if_fruitless(self) -> None:
        """Beside a small target or a wide batch, even planning shows. While it finds nothing, it skips rounds."""
        self._fruitless = 0 if self.wants_drafts else self._fruitless + 1
        if self._fruitless >= _PATIENCE and (seconds := self._costs.unit * self._costs.plain(len(self._trees))):
            self._rest = min(int((self._clock() - self._began) / seconds / _PLANNING_SHARE), _LONGEST_REST)

    def _why_no_tree(self, row: Row) -> str | None:
        if row.uses_rejection:
            return "the rejection rule verifies chains"
        if not self._target.traits.tree_size:
            return "this runner verifies chains for this model"
        branching = [one for one in self._drafters if one.room(row) and not _drafts_chains(one)]
        return None if branching or row.settings.past_answers else "lookup is off, and no assistant drafts branches"


def _drafts_chains(drafter: Drafter) -> bool:
    return isinstance(drafter, ModelDrafter) and drafter.whole_branch and not drafter.on_card


def _rooms(drafter: Drafter, trees: Sequence[Tree]) -> dict[Tree, int]:
    return {tree: room for tree in trees if tree.depth and (room := min(drafter.room(tree.row), tree.depth)) > 0}


def _grow(drafter: Drafter, nodes: Sequence[Node], depth: int, room: int) -> None:
    for node in nodes:
        node.opened += (drafter,)
    drafter.grow([node for node in nodes if len(node.path) < room], depth)
