"""Which nodes of one tree to open next, that is, to ask a drafter for their children."""

from collections.abc import Iterable, Sequence

from gaudi_spec.decoding.drafter import Drafter, ModelDrafter
from gaudi_spec.decoding.tree import Node, Tree
from gaudi_spec.runners.base import MAX_DRAFTS

_FREE_ODDS = 0.5  # the most to expect of a free guess, unless the one before it was surer


def for_free_drafter(tree: Tree, drafter: Drafter) -> list[Node]:
    """Those that could have a child above the tree's floor."""
    if always_drafted(tree) and _has_sample(tree.root):  # more drafts would move the ends of rounds, and so the noise
        return []
    floor = tree.floor
    hopeful = [node for node in tree.best if node.chance * max(node.odds, _FREE_ODDS) > floor]
    return _unopened(tree, drafter, hopeful, tree.depth)


def for_model(
    tree: Tree, model: ModelDrafter, room: int, acceptance: float, floor: float, price: float
) -> dict[Node, float]:
    """The nodes for its next step, parents first, each with the chance that it is expected to add below it.

    If its child turns out sure, that must pass the `floor` by enough for the `price` of a further token in the step.
    """
    floor *= acceptance
    if tree.row.fixed_length:  # positions are free then, so a new node has only to displace the worst
        full = len(tree.best) == (tree.size or tree.depth) and not always_drafted(tree)
        floor = tree.best[-1].chance if full else 0 if tree.size else -1
    if model.whole_branch:
        gain = tree.root.chance * acceptance
        pays = gain > floor and not (tree.best and tree.best[0].chance > gain)
        return {tree.root: gain} if (pays or always_drafted(tree)) and not _has_sample(tree.root) else {}

    # Where a free drafter is sure of what follows, there is little to add. Such a node is read if one below it is.
    gains = {
        node: node.chance * acceptance * (1 - max([child.odds for child in node.children.values()], default=0) ** 6)
        for node in _unopened(tree, model, tree.best if model.tree_size else tree.chain(), room)
    }
    slots = MAX_DRAFTS + 1
    if model.tree_size:
        read = sum([model in node.opened for node in tree.nodes])
        slots = min(slots, min(model.tree_size, model.room(tree.row) - 1) - read + (tree.root in gains))
    chosen: dict[Node, float] = {}
    for node in sorted(gains, key=gains.__getitem__, reverse=True):
        if gains[node] <= floor:
            break
        unread = [one for one in node.lineage() if model not in one.opened]
        if len(unread) > 1 and (tree.row.uses_rejection or not model.reads_paths):
            continue
        added = {one: gains.get(one, 0) for one in unread if one not in chosen}
        if len(chosen) + len(added) <= slots and gains[node] - floor > price * (at_risk(added) - (not chosen)):
            chosen |= added
    return chosen


def at_risk(nodes: Iterable[Node]) -> float:
    """How many of them a model is expected to read in vain. One that is committed would have to be read anyway."""
    return sum([1 - node.chance / node.tree.root.chance for node in nodes])


def always_drafted(tree: Tree) -> bool:
    """Under the rejection rule, a seed repeats only if the model drafts the same in every run."""
    return tree.row.fixed_length and tree.row.uses_rejection


def _has_sample(node: Node) -> bool:
    return any(child.drawn_from is not None for child in node.children.values())


def _unopened(tree: Tree, drafter: Drafter, nodes: Sequence[Node], depth: int) -> list[Node]:
    """Of the root and these. A sampled draft has no siblings."""
    nodes = [node for node in (tree.root, *nodes) if drafter not in node.opened and len(node.path) < depth]
    return [node for node in nodes if not _has_sample(node)] if tree.row.uses_rejection else nodes
