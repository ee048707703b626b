"""Drafts with a small model that has its own runner and cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from weakref import WeakKeyDictionary

from gaudi_spec.decoding.draft import Draft, Hint
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling import device_sampler, host_sampler
from gaudi_spec.decoding.seating import common_prefix
from gaudi_spec.drafters.bridge import SameIds
from gaudi_spec.runners.base import MAX_DRAFTS, Runner, Window

_Chain = device_sampler.Chain | host_sampler.Chain


@dataclass
class _Cached:
    """What one row of the assistant's cache holds. It lags behind the text for as long as nothing is drafted."""

    ids: list[int] = field(default_factory=list)
    text: SameIds | None = None  # the text that it was last compared with,
    agreed: int = 0  # and how far they are known to agree


class AssistantModel:
    def __init__(self, runner: Runner, target_vocab_size: int, bridge: Callable[[list[int]], SameIds]) -> None:
        self.runner = runner
        self._target_vocab_size = target_vocab_size
        self._bridge = bridge
        self._texts: WeakKeyDictionary[Row, SameIds] = WeakKeyDictionary()
        self._cache: dict[int, _Cached] = {}

    def capacity(self, target_capacity: int) -> int:
        """The slots that a row of its cache needs. Another tokenizer may spend more tokens on the same text."""
        return min(target_capacity * (3 if self._bridge([]).translates else 1), self.runner.max_context)

    def forget(self) -> None:
        """The runner's cache no longer holds anything."""
        self._cache.clear()

    def room(self, row: Row) -> int:
        if row not in self._texts:
            self._texts[row] = self._bridge(row.ids)
        text = self._texts[row]
        # The last slot takes the writes of a row that has run out of room while others draft on.
        last = min(self.runner.capacity, self.runner.traits.rope_switch or self.runner.capacity)
        return last - len(text.ids) if text.update() else 0

    def backlog(self, row: Row) -> int:
        return len(self._texts[row].ids) - len(self._rewind(row))

    def propose(
        self, rows: Sequence[Row], length: int, go_on: Callable[[list[Draft]], bool], hint: Hint | None
    ) -> tuple[list[Draft], int]:
        runner, texts = self.runner, [self._texts[row] for row in rows]
        translated = texts[0].translates
        chain = (device_sampler if runner.traits.device_logits else host_sampler).Chain(rows, translated)
        windows = [
            self._catch_up(row, widest=runner.traits.chunk if len(rows) == 1 else MAX_DRAFTS + 1) for row in rows
        ]
        steps = depth = 0
        while True:
            hinted = hint(chain.drafts()[0].tokens)[: length - depth - 1] if hint and not translated else []
            depth += self._step(chain, windows, hinted, None if translated else self._target_vocab_size)
            steps += 1
            if depth == length or not (runner.traits.device_logits or go_on(chain.drafts())):
                break
            latest = (
                [[0]] * len(rows) if runner.traits.device_logits else [draft.tokens[-1:] for draft in chain.drafts()]
            )
            windows = [
                Window(row.index, min(len(text.ids) + depth - 1, runner.capacity - 1), tokens, 1)
                for row, text, tokens in zip(rows, texts, latest, strict=True)
            ]
        drafts = chain.drafts()
        for row, text, draft in zip(rows, texts, drafts, strict=True):
            cached = self._cache[row.index].ids
            cached += text.ids[len(cached) :] + draft.tokens[:-1]
            del cached[runner.capacity - 1 :]
        return [text.to_target(draft) for text, draft in zip(texts, drafts, strict=True)], steps

    def _step(self, chain: _Chain, windows: list[Window], hinted: list[int], vocab_size: int | None) -> int:
        """Draft one token, and one more for each hinted token that it drafts itself. Returns how many."""
        runner, first = self.runner, windows[0]
        hinted = list(
            takewhile(lambda token: token < runner.vocab_size, hinted[: runner.traits.chunk - len(first.tokens)])
        )
        if not hinted:
            chain.extend(runner.step(windows, chain.feed)[:, :vocab_size])
            return 1
        logits = runner.step([Window(first.row, first.start, first.tokens + hinted, 1 + len(hinted))])
        for depth, guess in enumerate([*hinted, None]):
            chain.extend(logits[depth : depth + 1, :vocab_size])
            if chain.drafts()[0].tokens[-1] != guess:
                break
        return depth + 1

    def _catch_up(self, row: Row, widest: int) -> Window:
        """Read the backlog, but for the last window, which is read together with the other rows'."""
        ids, cached = self._texts[row].ids, self._rewind(row)
        while len(ids) - len(cached) > min(widest, self.runner.traits.chunk):
            chunk = ids[len(cached) : min(len(cached) + self.runner.traits.chunk, len(ids) - 1)]
            self.runner.step([Window(row.index, len(cached), chunk, 0)])
            cached += chunk
        return Window(row.index, len(cached), ids[len(cached) :], 1)

    def _rewind(self, row: Row) -> list[int]:
        """Drop the cached tokens that the text does not have, and its last token, whose logits are needed."""
        text, cached = self._texts[row], self._cache.setdefault(row.index, _Cached())
        shared = common_prefix(cached.ids, text.ids, cached.agreed if cached.text is text else 0)
        del cached.ids[min(shared, len(text.ids) - 1) :]
        cached.text, cached.agreed = text, min(len(cached.ids), text.settled)
        return cached.ids
