"""The protocol of the two samplers. Each steps its runner itself, so that a device need not wait for the host."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.request import Choice
from gaudi_spec.decoding.row import Row
from gaudi_spec.runners.base import Window


class Sampler(Protocol):
    @property
    def under_way(self) -> bool:
        """Whether the next round's step has been launched already, without drafts."""

    def verify(
        self, windows: Sequence[Window], rows: Sequence[Row], drafts: Sequence[Draft], run_ahead: bool
    ) -> list[Iterator[Choice]]:
        """Step the target. `rows` and `drafts` belong to the windows that want logits, in their order.

        Returns, for each row, the target's tokens down its tree. Commit each before asking for the next.
        With `run_ahead`, this round and the next are plain, so a device may go on without waiting for the host.
        """
