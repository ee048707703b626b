"""Rows and trees for asking one drafter, and a workout of trees for any runner that takes them."""

from gaudi_spec import Settings
from gaudi_spec.decoding.request import Request
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.tree import Tree
from gaudi_spec.runners.base import Path, Window


def row_of(ids, owner=None, **settings):
    return Row(Request(tuple(ids), Settings(**settings), owner=owner), 0, None, 100, lambda: 0.0)


def follow(drafter, row, depth):
    """The drafter's best guess at each depth, and its confidences."""
    node, confidences = Tree(row, depth, 0).root, []
    for _ in range(depth):
        drafter.grow([node], 1)
        if not node.children:
            break
        node = max(node.children.values(), key=lambda child: child.evidence[drafter])
        confidences.append(node.evidence[drafter])
    return list(node.path), confidences


def read_trees(runner, texts, dice, starts, logits_after, check):
    """Read each row's text from its start through random trees, of which it is one path.

    A tree is read in one window, as by a target, or in several, as by an assistant. `check` gets the logits of
    the nodes on the path and of one other, each with `logits_after` its own text.
    """
    done = list(starts)
    while rows := [row for row, text in enumerate(texts) if done[row] < len(text)]:
        trees = {row: _random_tree(runner, texts[row][done[row] :], runner.capacity - done[row], dice) for row in rows}
        read, logits = dict.fromkeys(rows, 0), {row: [] for row in rows}
        while waiting := [row for row in rows if read[row] < len(trees[row][0])]:
            windows = []
            for row in dice.sample(waiting, len(waiting)):
                (tokens, parents, _), first = trees[row], read[row]
                read[row] = end = min(first + dice.choice([1, 3, 16, 32]), len(tokens))
                tree = {"parents": parents[: end - 1], "drafts": end - 1}
                windows.append(Window(row, done[row] + first, tokens[first:end], end - first, **tree))
            for window, lines in zip(windows, runner.step(windows).split([w.wanted for w in windows]), strict=True):
                logits[window.row] += lines
        for row, (tokens, parents, path) in trees.items():
            for at in {-1, *path, dice.randrange(-1, len(parents))}:
                branch, node = [], at
                while node >= 0:
                    branch, node = [tokens[node + 1], *branch], parents[node]
                check(logits[row][at + 1], logits_after(texts[row][: done[row] + 1] + branch))
        runner.keep([Path(row, done[row] + 1, path) for row, (_, _, path) in trees.items()])
        for row, (_, _, path) in trees.items():
            done[row] += 1 + len(path)


def _random_tree(runner, text, room, dice):
    """Its tokens, the root's first; its parents; and the path that goes on as the text does."""
    tokens, parents, depths, path = text[:1], [], {-1: 0}, []
    for at in range(min(dice.choice([0, 2, 7, 15, 31, 31]), runner.traits.tree_size, room - 1)):
        right = dice.random() < 0.25 and len(path) < min(len(text) - 1, 15)
        parent = [-1, *path][-1] if right else dice.choice([node for node, depth in depths.items() if depth < 15])
        tokens.append(text[len(path) + 1] if right else dice.randrange(runner.vocab_size // 2))
        parents.append(parent)
        depths[at] = depths[parent] + 1
        path += [at] * right
    return tokens, parents, path
