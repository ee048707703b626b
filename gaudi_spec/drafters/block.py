"""Drafts a whole round in one pass of a trained network: DFlash, DSpark, DFlash2 and PARD."""

from collections.abc import Sequence
from typing import cast

import torch

from gaudi_spec.card.drafting import CardTrees
from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.tree import Tree
from gaudi_spec.drafters.trained import TrainedDrafter
from gaudi_spec.models.trained.block_heads import BlockHeads
from gaudi_spec.models.trained.spec import BlockSpec
from gaudi_spec.runners.base import MAX_DRAFTS
from gaudi_spec.runners.trained import TrainedRunner

_CPU_BLOCK = 8  # each further position costs a CPU arithmetic, here and in the target, and is seldom accepted


class BlockDrafter(TrainedDrafter):
    drafts_blocks = True

    def __init__(self, runner: TrainedRunner) -> None:
        super().__init__(runner)
        spec, self.whole_branch = cast(BlockSpec, runner.spec), True
        self._heads = BlockHeads(spec, runner.host_heads, runner.token_ids)
        self._estimates = spec.confidence_head and not runner.queue
        self._most = min(spec.most_drafts, MAX_DRAFTS)
        # Where a block's positions see each other, it does not shrink with the drafts that are wanted.
        self._causal = not any(sight.both_ways for sight in spec.sights)
        self._usual = self._most if runner.traits.accelerator else min(self._most, _CPU_BLOCK - (not spec.from_anchor))

    def room(self, row: Row) -> int:
        return min(super().room(row), self._size(row))

    def _chains(self, trees: Sequence[Tree], depth: int) -> list[Draft]:
        """The host drafts the whole block, whatever the `depth`, since its confidences say how much to verify."""
        rows = [tree.row for tree in trees]
        runner, sizes = self.runner, list(map(self._size, rows))
        reads = self._catch_up(rows, runner.traits.chunk if len(rows) == 1 and not runner.queue else MAX_DRAFTS + 1)
        windows = [self._window(row, start, ids, 0) for row, (start, ids) in zip(rows, reads, strict=True)]
        chain = self._chain(trees)
        if isinstance(chain, CardTrees):
            drafts = chain.blocks(*runner.plan_blocks(windows, sizes), depth)
        else:
            drafts = chain.drafts()
            for row, draft, logits, hidden in zip(rows, drafts, *runner.draft_blocks(windows, sizes), strict=True):
                memory = self._heads.begin()
                # Under the rejection rule all drafts are verified.
                for at, scores in enumerate(
                    logits[: depth if row.uses_rejection or row.fixed_length else None][: self._size(row)]
                ):
                    previous = torch.tensor((draft.tokens or row.ids)[-1])
                    if not runner.queue:  # a card has applied the heads itself
                        scores = self._heads.score(scores, hidden[at], previous, memory)
                    chain.append(row, draft, scores.numpy())
                    if self._estimates:
                        draft.confidences[-1] = float(self._heads.confidence(hidden[at], previous))
        self._note_read(rows)
        return drafts

    def _size(self, row: Row) -> int:
        asked = row.settings.num_assistant_tokens or 0
        return min(asked if asked and self._causal else max(self._usual, asked), self._most)
