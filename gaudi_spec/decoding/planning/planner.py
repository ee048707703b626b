"""The round's one owner: it grows a tree for each row, and keeps the nodes that pay. None at all is a legal plan.

1. The free drafters open every node that is likely enough to be verified.
2. A model opens the likeliest nodes that it has not read, several in a step, whoever proposed them. It goes on while
   the gain that is expected exceeds the going rate times its cost. After each step the free drafters go on too.
3. The best nodes of all rows are kept, as many as give the most tokens a second at the measured cost of a window.

The other files here answer its questions: `chances` how likely a node is, `costs` what a step takes, `payoff` what a
choice is worth, `opening` which nodes a drafter should see, and `admission` whether reading a prompt pays.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.drafter import Drafter, ModelDrafter
from gaudi_spec.decoding.planning import opening
from gaudi_spec.decoding.planning.admission import Admission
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
        self._beside = False
        self._began = self._model_seconds = 0.0
        self._compilations = 0
        self.wants_drafts = True  # if not, a device may launch the next step ahead of its plan
        self.forget()

    def forget(self) -> None:
        """Forget what the texts so far have taught, but not what steps cost."""
        self._shared = {greedy: Chances() for greedy in (False, True)}
        self._admissions = {model: Admission(model, costs) for model, costs in self._models.items()}
        # Of late:
        self._speedup = Count()  # a row's tokens, over the time in plain steps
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

    def plan(self, rows: Sequence[Row], closed: bool, beside: bool, launched: bool) -> list[Draft]:
        """`closed` says that no further prompt will come, and `beside` that the step also reads a chunk of one.

        A step that has been `launched` takes no drafts, but it is found out whether any are wanted.
        """
        self._began, self._model_seconds, self._compilations = self._clock(), 0.0, self._target.compilations
        self._beside, self._rows = beside, rows or self._rows
        # Drafts are judged against a plain step, so one is timed first, unless a fixed length rules it out. Beside a
        # chunk the arithmetic units are busy already, and drafts would only delay that prompt.
        fixed = any(row.settings.num_assistant_tokens for row in rows)
        paced = not beside and (fixed or self._costs.knows(len(rows)))
        self.wants_drafts = fixed
        self._rest -= 1
        self._trees = trees = self._plant(rows, paced and self._rest < 0, closed)
        self._rooms = {drafter: _rooms(drafter, trees) for drafter in self._drafters}
        if not any(self._rooms.values()) and not (self._models and any(tree.depth for tree in trees)):
            return [Draft() for _ in rows]

        # Plain decoding is always on offer. A batch's costs are known less well, so its drafts must promise more.
        speedup = max(self._speedup.share(1, 1), 1 + _BATCH_MARGIN * (1 - 1 / len(rows)))
        payoff = Payoff(trees, speedup * len(rows) / self._costs.plain(len(rows)), self._costs.of_windows)
        # A card is idle until its model has been asked. The free drafters can go on while that one works.
        hurry = any(model.on_card and self._rooms[model] for model in self._models)
        cut = self._ask_free_drafters(payoff, roots_only=hurry)
        for model in self._models:
            step, taken = self._first_step(model, payoff, cut, closed, launched), 0
            while step.nodes:
                self._ask_model(model, step)
                cut, taken, hurry = self._ask_free_drafters(payoff), taken + 1, False
                step = _Step() if model.whole_branch else self._next_step(model, payoff, cut, taken)
        cut = self._ask_free_drafters(payoff) if hurry and any(tree.best for tree in trees) else cut
        self.wants_drafts |= any(cut.counts)
        self._floor += (cut.floor - self._floor) / 4
        # Beside a small target or a wide batch, even planning shows. While it finds nothing, some rounds go without.
        self._fruitless = 0 if self.wants_drafts else self._fruitless + 1
        if self._fruitless >= _PATIENCE and (seconds := self._costs.unit * self._costs.plain(len(rows))):
            self._rest = min(int((self._clock() - self._began) / seconds / _PLANNING_SHARE), _LONGEST_REST)
        return [tree.draft(0 if launched else count) for tree, count in zip(trees, cut.counts, strict=True)]

    def observe(
        self, windows: Sequence[Window], drafts: Sequence[Draft], committed: Sequence[Sequence[int]], uneven: bool
    ) -> None:
        """Learn from the new tokens and the time. An `uneven` round began or ended a run of steps launched ahead."""
        trees, gained, asked = self._trees, 0.0, [pair for pair in self._rooms.items() if pair[1]]
        for tree, draft, tokens in zip(trees, drafts, committed, strict=False):
            self._chances[tree.row].learn(tree, tokens)
            for drafter, rooms in asked:
                if tree in rooms:
                    drafter.observe(tree, tokens, draft.logits)
            gained += tree.root.chance * (len(tokens) - 1)

        seconds, costs = self._clock() - self._began, self._costs
        if self._target.compilations == self._compilations and not uneven:
            size = self._target.size([len(window.tokens) for window in windows])
            (costs.record_prefill if self._beside else costs.record_step)(size, seconds - self._model_seconds)
        if trees and costs.unit and not self._beside:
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

    def _plant(self, rows: Sequence[Row], paced: bool, closed: bool) -> list[Tree]:
        """A root for each row, with the limits of its tree."""
        traits, trees, worths = self._target.traits, [], [1.0] * len(rows)
        for row in rows:
            length, size = row.settings.num_assistant_tokens, row.settings.tree_size
            slots = min(traits.chunk - row.uncached, self._target.capacity - len(row.ids), size or traits.chunk)
            # The target adds a token of its own.
            depth = min(row.remaining - 1, slots * traits.drafts, MAX_DRAFTS * paced if length is None else length)
            if traits.rope_switch is not None and not row.long:
                depth = min(depth, traits.rope_switch - len(row.ids))
            chain = row.uses_rejection or (row.fixed_length and not size)
            trees.append(Tree(row, max(depth, 0), 0 if chain else min(slots, traits.tree_size)))
        if closed and len(rows) > 1:
            gains = [tree.depth > 0 and self._chances[tree.row].ease(tree.row) > _GUESSABLE for tree in trees]
            lag = [row.remaining for row in rows], gains
            worths = weigh_by_lag(*lag, self._costs.alone(len(rows)), self._costs.plain(len(rows)))
        for tree, worth in zip(trees, worths, strict=True):
            tree.root.chance, tree.floor = worth, 0 if tree.row.fixed_length else 0.8 * self._floor
        return trees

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

    def _first_step(self, model: ModelDrafter, payoff: Payoff, cut: Cut, closed: bool, launched: bool) -> _Step:
        """It has a backlog to read before it can open a root. If it does not pay, it is probed now and then."""
        rooms, admission, plain = self._rooms[model], self._admissions[model], self._costs.plain(len(self._trees))
        step = self._next_step(model, payoff, cut, taken=0)
        outcome = "drafted" if step.nodes else "not worth it" if rooms else "no room"
        if paced := [node.row for node in step.nodes if node.parent is None and not node.row.fixed_length]:
            rounds_a_token = max(1 - self._chances[paced[0]].acceptance(model), 0.25)
            if not admission.admits(paced, step.gain / payoff.rate * rounds_a_token, plain):
                outcome = "backlog" if step.gain > 0.15 * len(paced) else "not worth it"
                step = step._replace(nodes=[node for node in step.nodes if node.row.fixed_length])
        admission.outcomes[outcome] += 1  # type: ignore[index]
        idle = None if step.nodes else next((tree for tree in rooms if not tree.row.fixed_length), None)
        if idle and admission.probes(idle.row, plain, launched):
            step = _Step([idle.root], size=0)
        self.wants_drafts |= bool(step.nodes)
        if launched:
            return _Step()
        if step.nodes and len(self._trees) > 1 and not closed:
            # A long backlog is read a chunk in each round, so that the other rows do not wait for a whole prompt.
            rows = [node.row for node in step.nodes if node.parent is None and not opening.always_drafted(node.tree)]
            began, behind = self._clock(), model.prefill(rows, self._models[model].chunk)
            self._model_seconds += self._clock() - began
            return step._replace(nodes=[node for node in step.nodes if node.row not in behind])
        return step

    def _next_step(self, model: ModelDrafter, payoff: Payoff, cut: Cut, taken: int) -> _Step:
        """The rows of a fixed length get their nodes in any case, and the others if that pays."""
        costs, gains, fixed_depth, acceptance = self._models[model], dict[Node, float](), 0, 0.0
        most, price = MAX_DRAFTS if costs.measured or model.drafts_blocks else _TRIAL_STEPS, payoff.rate * costs.token()
        for tree, room in self._rooms[model].items():
            chances, fixed = self._chances[tree.row], tree.row.fixed_length
            if taken < (tree.depth if fixed else most) and (not taken or model in tree.root.opened):
                acceptance = chances.acceptance(model)
                own = opening.for_model(tree, model, room, acceptance * chances.ease(tree.row), cut.floor, price)
                gains |= own
                fixed_depth = max(fixed_depth, room) if fixed and own else fixed_depth
        gain, depth, size = 0.0, 0, None
        if paced := {node: own for node, own in gains.items() if not node.row.fixed_length}:
            rows = len({node.tree for node in gains})
            first, further = costs.of_steps(rows, max(opening.at_risk(gains), rows))
            first, trees = 0 if fixed_depth else first, [node.tree for node in paced]
            if model.on_card:
                depths = range(1, 1 + min(most, max([self._rooms[model][tree] for tree in trees])))
                forecasts = (model.forecast(acceptance, depth, trees) for depth in depths)
                gain, depth, size = payoff.of_fixed_trees(paced, forecasts, cut, first, further)
            else:
                value = payoff.of_branches if model.whole_branch else payoff.of_step
                gain, depth = value(paced, acceptance, cut, first, further)
        nodes = [node for node in gains if depth or node not in paced]
        return _Step(nodes, max(min(depth, most), fixed_depth) if model.whole_branch else 1, gain, size)

    def _ask_model(self, model: ModelDrafter, step: _Step) -> None:
        costs, trees = self._models[model], {node.tree for node in step.nodes}
        backlog = sum(model.backlog(node.row) - 1 for node in step.nodes if node.parent is None)
        steps = 1 if model.drafts_blocks else step.depth
        compilations, began = model.runner.compilations, self._clock()
        _grow(model, step.nodes, step.depth, MAX_DRAFTS)
        timed, unread = costs.is_due(len(trees), backlog), None
        for tree in trees:
            if tree.unread:
                chances, size = self._chances[tree.row], None if tree.row.fixed_length else step.size
                worth = tree.root.chance * chances.ease(tree.row)
                unread = tree.unread
                tree.awaited = [worth * chance for chance in unread.forecast(chances.acceptance(model))[:size]]
        # The host's own time does not grow with the depth, so it counts with the target's step.
        on_card = unread.seconds() if unread and timed else None
        seconds = on_card if on_card and not costs.prefills(len(trees), backlog) else self._clock() - began
        if not timed or on_card == 0:  # the device is still at it, or began before
            seconds = max(seconds * (not unread), steps * costs.of_steps(len(trees), len(trees))[0] * self._costs.unit)
        elif model.runner.compilations == compilations:
            costs.record(len(trees), len(step.nodes), steps, backlog, seconds)
        self._model_seconds += seconds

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
