"""Drafts with a small network that reads the target's hidden states, a level a step."""

import math
from collections.abc import Collection, Sequence
from functools import partial

from gaudi_spec.decoding.row import Row
from gaudi_spec.drafters.assistant import AssistantModel
from gaudi_spec.drafters.bridge import SameIds
from gaudi_spec.runners.base import MAX_DRAFTS
from gaudi_spec.runners.trained import TrainedRunner


class TrainedDrafter(AssistantModel):
    """The target keeps the states that it needs, so it can lag and catch up as an assistant does."""

    runner: TrainedRunner
    reads_paths = False  # a node is read with its parent's output

    def __init__(self, runner: TrainedRunner) -> None:
        size = runner.vocab_size
        super().__init__(runner, size, partial(SameIds, vocab_size=size), runner.spec.longest_text)
        self.prefill_share = runner.prefill_bytes / runner.step_bytes

    def backlog(self, row: Row) -> int:
        """Reading the last round's tokens again is part of what every round costs, so it counts with the step."""
        backlog = super().backlog(row) if self.runner.spec.stores else 1
        return backlog if backlog > MAX_DRAFTS + 1 else 1

    def prefill(self, rows: Sequence[Row], most: int) -> Collection[Row]:
        return super().prefill(rows, most) if self.runner.spec.stores else ()

    def warning(self) -> str | None:
        spec, tries, hits = self.runner.spec, self.tries[0], self.hits[0]
        # Half of the usual, as sampling and hard texts cost some; and two deviations less, as the tries may be few.
        least = tries * spec.usual_acceptance / 2
        if hits >= least - 2 * math.sqrt(least * (1 - spec.usual_acceptance / 2)):
            return None
        return (
            f"The assistant's first draft was right {hits} times in {tries}, far below the {spec.usual_acceptance:.0%} "
            f"or so that {spec.kind} drafters reach. Check that it was trained for this very target and for such text, "
            "and that prompts go through the chat template."
        )

    def _keep(self, row: Row, path: list[int], tokens: Sequence[int]) -> None:
        """Drafts were read with guessed states, so even those that are accepted must be read again."""
