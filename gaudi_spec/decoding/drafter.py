"""The protocol of all drafters. They add to trees and decide nothing: the planner does."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import numpy as np

from gaudi_spec.decoding.request import Origin
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.tree import Node, Tree
from gaudi_spec.runners.base import Runner


class Drafter(ABC):
    """Proposes tokens for the target to verify, so it cannot change the answer.

    It is taken to be free, and is asked about every node that is likely enough, unless it is a `ModelDrafter`.
    """

    origin: Origin = "lookup"  # what its tokens are reported as

    def begin(self, row: Row) -> None:  # noqa: B027 - not every drafter keeps state
        """A request has taken the row."""

    def room(self, row: Row) -> int:
        """How deep it can draft for the row now. With 0 it is neither asked nor told of the round."""
        return row.remaining

    @abstractmethod
    def grow(self, nodes: Sequence[Node], depth: int) -> None:
        """`Node.add` to each node the tokens that may follow it, each with a confidence from 0 to 1.

        The planner learns what a confidence is worth. `depth` is 1, except for a model that drafts a `whole_branch`.
        """

    def observe(self, tree: Tree, committed: Sequence[int], logits: np.ndarray | None) -> None:  # noqa: B027
        """A round has added these tokens to the row. `logits` follow the root, and then each of `tree.verified`."""

    def end(self, row: Row) -> None:  # noqa: B027
        """The request has ended, or was cancelled."""

    def forget(self) -> None:  # noqa: B027
        """Drop what is kept from earlier requests, the content of its runner's cache included."""


class ModelDrafter(Drafter):
    """Each `grow` costs time, so it is timed, and asked only while that pays. It reads a node in order to open it."""

    origin: Origin = "assistant"
    runner: Runner
    tree_size = 0  # the most nodes of a row that it can read in a round, beside the root; 0 for those of one branch
    reads_paths = False  # it can open a node in the same step as the node's parent
    whole_branch = False  # it opens only the root, and `Tree.graft`s a chain of `depth` tokens
    drafts_blocks = False  # and that chain takes it one step
    on_card = False  # in the place of a chain, it leaves `Tree.unread` drafts of that depth on its device
    prefill_share = 1.0  # of the weights that a step reads, those that a token of its backlog goes through

    def backlog(self, row: Row) -> int:
        """The committed tokens that it must read to open the root, that one included. It is asked only after `room`."""
        return 1

    def forecast(self, acceptance: float, depth: int, trees: Sequence[Tree]) -> Sequence[float]:
        """If it is `on_card`: the chances that its nodes are expected to have in one of these trees, the best first."""
        raise NotImplementedError

    def allow(self, row: Row, tokens: int) -> None:
        """There is time to read about this many tokens. It may read less of the text, or more, than it has so far."""

    def prefill(self, rows: Sequence[Row], most: int) -> Collection[Row]:
        """Read `most` tokens of the backlogs that are longer than that. Returns their rows, which sit out the round."""
        return ()
