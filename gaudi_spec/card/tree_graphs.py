"""The graphs that grow trees of drafts on a card, a level a step, and rank their nodes.

A node is a token, a cost (minus the logarithm of its chance) and a parent. A level is each row's cheapest nodes in
rising order, [3, lanes, kept], and goes to the front of the tape's record. The next step opens its first few, the beam.
A parent is named by its place among the nodes that have been opened, from 1; the root is 0.

Drafts cannot change the answer, so they may miss a likely token. But a child always costs more than its parent, even
if the logits are not numbers, and so the cheapest nodes are always a tree.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gaudi_spec.card import graphs
from gaudi_spec.card.graphs import Mode
from gaudi_spec.runners import tape as tapes
from gaudi_spec.runners.base import MAX_DRAFTS

POSITIONS = 128  # the most that `follow` takes, and the cells that it gives
_LEAST_ODDS, _MOST_ODDS = 1e-12, 0.995


class Form(NamedTuple):
    lanes: int  # rows, with padding
    beam: int

    @property
    def kept(self) -> int:
        """The nodes of a level."""
        return 16 if self.lanes == 1 else 4 if self.lanes <= 8 else 2

    @property
    def ranked(self) -> int:
        """As many as the widest window holds."""
        return 63 if self.lanes == 1 else MAX_DRAFTS


def open_beam(
    scores: Tensor, tape: Tensor, mode: Mode, drawn_from: Tensor | None, form: Form, size: int
) -> tuple[Tensor, Tensor]:
    """A level of tokens below `size`, followed by the record; and the rest of the tape.

    The tape has the sampling fields of each lane, unless all are greedy. Then, for each place in the beam: its line of
    the scores in each lane, a handicap if it is empty, and its name as a parent.
    """
    (lanes, beam), kept = form, form.kept
    fields, count = _fields(tape, lanes, mode, drawn_from)
    inputs = tapes.read(tape, end := count + (lanes + 2) * beam)[count:]
    lines, handicaps, names = inputs.split([lanes * beam, beam, beam])
    costs, ids = _guesses(scores.index_select(0, lines.long())[:, :size], fields, mode, drawn_from, beam)
    above = tapes.record(tape)[lanes * kept : 2 * lanes * kept].view(lanes, kept)[:, :beam].clamp(min=0) + handicaps
    costs, places = (costs.view(lanes, beam, -1) + above[..., None]).flatten(1).topk(kept, largest=False)
    tokens = ids.reshape(lanes, -1).gather(1, places).float().clamp(0, size - 1)
    parents = names.index_select(0, places.reshape(-1) // ids.shape[1])
    return graphs.push(tape, end, tokens.reshape(-1), costs.reshape(-1), parents)


def open_block(
    scores: Tensor, tape: Tensor, mode: Mode, drawn_from: Tensor | None, form: Form, size: int, levels: int
) -> tuple[Tensor, Tensor]:
    """`open_beam` for all levels at once, from a line of scores each. A level follows the best node before it."""
    fields, count = _fields(tape, len(scores), mode, drawn_from)
    costs, ids = _guesses(scores[:, :size], fields, mode, drawn_from, 1)
    costs, places = costs.topk(form.kept, largest=False)
    depths = torch.arange(levels - 1, -1, -1, device=scores.device)[:, None]  # the newest first
    lines = (depths + levels * torch.arange(form.lanes, device=scores.device)).clamp(max=len(scores) - 1).reshape(-1)
    tokens, costs = (
        part.index_select(0, lines).view(levels, form.lanes, -1)
        for part in (ids.gather(1, places).float().clamp(0, size - 1), costs)
    )
    firsts = costs[..., :1].cumsum(0)
    costs = costs + (firsts[-1:] - firsts)
    return graphs.push(
        tape, count, torch.stack([tokens, costs, depths[..., None].float().expand_as(costs)], 1).view(-1)
    )


def rank(tape: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    """The cheapest nodes of all levels as [3, lanes, ranked]: tokens, parents among them from 1, and depths.

    For each level, the newest first, the tape has: its depth, what turns its parents' names into their places among
    all levels' nodes, and a handicap in each lane.
    """
    lanes, kept = form.lanes, form.kept
    inputs = tapes.read(tape, count := (2 + lanes) * MAX_DRAFTS).view(-1, MAX_DRAFTS, 1)
    levels = tapes.record(tape)[: MAX_DRAFTS * 3 * lanes * kept].view(MAX_DRAFTS, 3, lanes, kept)
    tokens, costs, parents = levels.permute(1, 2, 0, 3)  # [lanes, level, kept]
    places = (costs + inputs[2:]).flatten(1).topk(form.ranked, largest=False).indices
    tokens, above, depths = (
        part.flatten(1).gather(1, places) for part in (tokens, parents + inputs[1], inputs[0].expand_as(costs))
    )
    numbers = torch.arange(1, form.ranked + 1, device=tape.device).float()
    parents = ((above[..., None] == places[:, None]) * numbers).sum(-1)
    return graphs.push(tape, count, tokens.reshape(-1), parents.reshape(-1), depths.reshape(-1))


def follow(tape: Tensor, size: int) -> Tensor:
    """After the target's choices: put those along each lane's accepted path at the front of the record, below `size`.

    For each position the tape has its token, its parent's position and its cell, each as the sum of a number that may
    be a placeholder and one that is not. A root is its own parent.
    """
    record = tapes.record(tape)
    named, offsets = tapes.read(tape, count := 6 * POSITIONS).chunk(2)
    tokens, parents, cells = (tapes.resolve(named, record) + offsets).chunk(3)
    above, choices, numbers = parents.long(), record[:POSITIONS], torch.arange(POSITIONS, device=tape.device)
    accepted = ((choices.index_select(0, above) == tokens) | (above == numbers)).float()
    for _ in range(MAX_DRAFTS.bit_length()):  # each turn doubles the generations
        accepted, above = accepted * accepted.index_select(0, above), above.index_select(0, above)
    path = ((cells == numbers[:, None]) * (accepted * choices)).amax(-1)
    return tapes.advance(tape, count, torch.cat([path.clamp(0, size - 1), record]))


def _fields(tape: Tensor, count: int, mode: Mode, drawn_from: Tensor | None) -> tuple[Tensor, int]:
    fields = tapes.read(tape, 0) if mode is Mode.GREEDY else graphs.read_fields(tape, count, drawn_from)
    return fields, fields.numel()


def _guesses(scores: Tensor, fields: Tensor, mode: Mode, drawn_from: Tensor | None, beam: int) -> tuple[Tensor, Tensor]:
    """The costs and the ids of some likely tokens. A sampled token's odds are its share in the race under the noise."""
    if mode is Mode.GREEDY:
        odds, ids = graphs.likely(scores)
    else:
        fields = fields[:, None].expand(-1, beam, -1).flatten(0, 1)
        if mode is Mode.BEST and drawn_from is None:
            maxima, ids = graphs.maxima(scores)
            temperature = fields[:, :1]
            odds, order = (maxima / torch.where(temperature > 0, temperature, 1)).softmax(-1).topk(maxima.shape[1])
            ids = ids.gather(1, order)
            odds = graphs.cut_ranked(odds, fields, only_top_p=False)[0] / graphs.noise(ids.int(), fields)
        else:
            odds = graphs.odds_after_cuts(scores, fields, mode)
            if drawn_from is not None:
                own = odds[::beam]
                drawn_from.index_copy_(0, fields[::beam, graphs.FIELDS].long(), own / own.sum(-1, keepdim=True))
            odds, ids = graphs.maxima(odds / graphs.noise(graphs.all_ids(odds), fields))
            odds = odds.clamp(min=0)
        odds = odds / odds.sum(-1, keepdim=True)
    return -odds.nan_to_num(0).clamp(_LEAST_ODDS, _MOST_ODDS).log(), ids
