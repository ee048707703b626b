"""Drafts the tokens that a grammar forces, such as a schema's keys."""

from collections.abc import Sequence

from gaudi_spec.decoding.drafter import Drafter
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.tree import Node

_SURE = 0.98  # the text is forced, but the target may spell it with other tokens


class ForcedTokens(Drafter):
    origin = "grammar"

    def room(self, row: Row) -> int:
        return row.remaining if row.penalties.constraint else 0

    def grow(self, nodes: Sequence[Node], depth: int) -> None:
        for node in nodes:
            if (constraint := node.row.penalties.constraint) and (forced := constraint.forced(node.path)):
                node.add(forced[0], self, _SURE)
