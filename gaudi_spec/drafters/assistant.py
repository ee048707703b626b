"""Drafts with a small model that has its own runner and cache."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from gaudi_spec.card.drafting import CardTrees, Forecaster, Lane, form_for
from gaudi_spec.card.sampler import sound_queue
from gaudi_spec.decoding.draft import ROOT, Draft
from gaudi_spec.decoding.drafter import ModelDrafter
from gaudi_spec.decoding.request import scope_of
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling import host_sampler
from gaudi_spec.decoding.tree import Node, Tree
from gaudi_spec.drafters.bridge import SameIds
from gaudi_spec.drafters.excerpt import Excerpt, Gap
from gaudi_spec.prefixes.cache import WORTH_A_STEP, PrefixCache, chunk_end
from gaudi_spec.prefixes.matching import Scope, common_prefix
from gaudi_spec.prefixes.store import PrefixStore
from gaudi_spec.runners.base import MAX_DRAFTS, Path, Runner, Window, unless_chain

_LEAST_EXCERPT = 48  # tokens
_SLACK = 1.5  # a backlog that is not this many times the allowance is read whole, as a gap in it would save little
_IN_DOUBT = 0.3  # a chain in another vocabulary ends where the product of its confidences falls below this


@dataclass
class _State:
    """One request's. Its row of the assistant's cache lags behind the text for as long as nothing is drafted."""

    text: Excerpt
    shared: int | None = None  # the prefix that another row holds or will read, once that has been looked for
    kept: int | None = None  # the slots of its row that no window may go back into; None until it has read any
    agreed: int = 0  # how far that row is known to agree with the text
    # What it has read in this round, in the slots after the text: some nodes, or a chain but for its last token.
    nodes: dict[Node, int] = field(default_factory=dict)
    chain: Draft | None = None


class AssistantModel(ModelDrafter):
    reads_paths = True
    store: PrefixStore | None = None  # from the next `forget` on
    clock: Callable[[], float] = time.perf_counter  # the planner's

    def __init__(
        self, runner: Runner, target_vocab_size: int, bridge: Callable[[list[int]], SameIds], limit: int | None = None
    ) -> None:
        """With a `limit`, it reads an excerpt of a text that is longer than that, or than the planner has time for."""
        self.runner = runner
        self._limit = limit
        self._bridge = bridge
        self._translates = bridge([]).translates
        self._target_vocab_size = None if self._translates else target_vocab_size
        self.choices = min(self._target_vocab_size or runner.vocab_size, runner.vocab_size)  # the ids that it may draft
        # The target's nodes are not its tokens, or it would have to wait for its device after each step.
        self.whole_branch = self._translates or bool(runner.queue)
        self.tree_size = runner.traits.tree_size
        self.on_card = bool(runner.queue) and not self._translates
        self._states: WeakKeyDictionary[Row, _State] = WeakKeyDictionary()
        # By depth: how often its first choices were right up to there, and how often the next one was too.
        self.tries, self.hits = Counter[int](), Counter[int]()
        self.forget()

    def capacity(self, target_capacity: int) -> int:
        """The slots that a row of its cache needs. Another tokenizer may spend more tokens on the same text."""
        slots = min(target_capacity * (3 if self._translates else 1), self.runner.max_context)
        return min(slots, self._limit + max(self.tree_size, MAX_DRAFTS) + 1) if self._limit else slots

    def begin(self, row: Row) -> None:
        self._states[row] = _State(Excerpt(self._bridge(row.ids), self._limit))
        self._prefixes.claim(row.index, self._scope(row))

    def end(self, row: Row) -> None:
        text = self._states.pop(row).text
        self._prefixes.save(row.index, text.places(row.checkpoints))
        if text.gap.size:
            self._last_excerpts[row.index] = row, text

    def forget(self) -> None:
        self._prefixes, self._forecaster = PrefixCache(self.runner, self.store), Forecaster()
        self._last: CardTrees | None = None  # until another step overwrites the logits that it has read ahead
        self._last_excerpts: dict[int, tuple[Row, Excerpt]] = {}  # by row, of the request that had it last

    def room(self, row: Row) -> int:
        text = self._states[row].text
        if not text.update():
            return 0
        # Under the rejection rule, the text for a seed would come to depend on the earlier requests.
        if (before := self._last_excerpts.pop(row.index, None)) and not row.uses_rejection:
            self._continue(row, *before)
        if text.too_long:
            self._cut(row, text.full_gap(), brief=False)
        # The last slot takes the writes of a row that has run out of room while others draft on.
        last = min(self.runner.capacity, self.runner.traits.rope_switch or self.runner.capacity)
        return last - len(text.ids)

    def forecast(self, acceptance: float, depth: int, trees: Sequence[Tree]) -> Sequence[float]:
        form, size = form_for(self.runner, len(trees)), trees[0].size
        chances = self._forecaster.chances(acceptance, depth, form.beam, form.kept if size else 1)
        return chances[: min(size or depth, form.ranked)]

    def allow(self, row: Row, tokens: int) -> None:
        text, tokens = self._states[row].text, max(tokens, _LEAST_EXCERPT)
        if text.brief and len(text.whole.ids) - text.full_gap().size - text.gap.start <= _SLACK * tokens:
            self._cut(row, text.full_gap(), brief=False)
        elif self._limit and self.backlog(row) > _SLACK * tokens:
            cached = self._prefixes.find(row.index, text.whole.ids)[1]
            gap = text.brief_gap(cached, tokens)
            self._cut(row, gap, brief=gap != text.full_gap())

    def backlog(self, row: Row) -> int:
        state = self._states[row]
        if state.kept is not None:
            return len(state.text.ids) - self._rewind(row)
        if state.shared is None:
            ids, others = state.text.ids, self._states if self.runner.traits.copies_prefix else {}
            coming = [self._shared(row, one) for one, its in others.items() if its.shared is not None]
            state.shared = max([self._prefixes.find(row.index, ids)[1], *coming])
        return max(len(state.text.ids) - state.shared, 1)

    def prefill(self, rows: Sequence[Row], most: int) -> Collection[Row]:
        behind = [row for row in rows if self._lacks_more_than(row, most)]
        if behind:
            row, state = behind[0], self._states[behind[0]]
            state.kept = self._prefixes.restore(row.index, state.text.ids)
            self._prefill([row], 1, steps=most // self.runner.traits.chunk)
        return behind

    def grow(self, nodes: Sequence[Node], depth: int) -> None:
        if self.whole_branch:
            trees = [node.tree for node in nodes]
            for tree, chain in zip(trees, self._chains(trees, depth), strict=True):
                state = self._states[tree.row]
                state.chain = chain
                if isinstance(chain.unread, Lane):
                    chain.unread.plant(self, self._forecaster)
                else:
                    tree.graft(state.text.whole.to_target(chain), self, self.room(tree.row))
            return
        by_row: dict[Row, list[Node]] = {}
        for node in nodes:
            by_row.setdefault(node.row, []).append(node)
        starting = [row for row, own in by_row.items() if own[0].parent is None]
        widest = self.runner.traits.chunk if len(by_row) == 1 else MAX_DRAFTS + 1
        spare = max(widest - max(map(len, by_row.values())) + 1, 1)
        backlogs = dict(zip(starting, self._catch_up(starting, spare), strict=True))
        logits = self.runner.step([self._opening(row, own, backlogs.get(row)) for row, own in by_row.items()]).numpy()
        self._note_read(starting)
        for node, scores in zip([node for own in by_row.values() for node in own], logits, strict=True):
            guesses, drawn_from = host_sampler.guess(scores[: self.choices], node.row, node.path)
            rivals = node.tree.size or len(node.children)  # otherwise a chain is the model's own first choices
            node.add(guesses[0][0], self, guesses[0][1], drawn_from)
            node.add_likely(guesses[1:] if rivals else (), self)

    def observe(self, tree: Tree, committed: Sequence[int], logits: np.ndarray | None) -> None:
        self._count(tree, committed)
        state = self._states[tree.row]
        nodes, chain, state.nodes, state.chain = state.nodes, state.chain, {}, None
        if chain:
            lane = chain.unread
            self._keep(tree.row, [], lane.in_cache(committed) if isinstance(lane, Lane) else chain.tokens[:-1])
            return
        path, node = [], tree.root
        for token in committed[:-1]:
            if (node := node.children[token]) not in nodes:
                break
            path.append(nodes[node])
        self._keep(tree.row, path, committed[: len(path)])

    def warning(self) -> str | None:
        """What looks wrong with it, whether or not it pays."""
        return None

    def _continue(self, row: Row, other: Row, before: Excerpt) -> None:
        """A conversation's next turn keeps its gap, so that the row's cache still serves."""
        text = self._states[row].text
        shared = self._scope(row).shared(text.whole.ids, self._scope(other), before.whole.ids)
        if min(shared, text.whole.settled) > before.gap.end:
            self._cut(row, before.gap, before.brief)

    def _cut(self, row: Row, gap: Gap, brief: bool) -> None:
        """Its cache stays as it is until it next reads."""
        text = self._states[row].text
        if gap != text.gap:
            text.cut(gap, brief)
            self._states[row] = _State(text)

    def _opening(self, row: Row, nodes: list[Node], backlog: tuple[int, list[int]] | None) -> Window:
        """The window that reads these nodes. If the root is among them, the `backlog` ends in it."""
        state, drafts = self._states[row], nodes[1:] if backlog else nodes
        if backlog:
            state.nodes = {}
        elif not self.tree_size:  # it holds one branch, so the nodes take the place of any others at their depth
            state.nodes = {node: at for node, at in state.nodes.items() if at < len(nodes[0].path) - 1}
        start, tokens = backlog or (len(state.text.ids) + len(state.nodes), [])
        state.nodes |= {node: at for at, node in enumerate(drafts, len(state.nodes))}
        tokens = tokens + [node.path[-1] if node.path[-1] < self.runner.vocab_size else 0 for node in drafts]
        parents = [state.nodes.get(node.parent, ROOT) for node in state.nodes]  # type: ignore[arg-type]
        state.kept = len(state.text.ids)
        return Window(
            row.index,
            start,
            tokens,
            len(nodes),
            parents=unless_chain(parents) if self.tree_size else (),
            drafts=len(state.nodes),
        )

    def _chain(self, trees: Sequence[Tree]) -> CardTrees | host_sampler.HostChain:
        rows, last, self._last = [tree.row for tree in trees], self._last, None
        if not (queue := sound_queue(self.runner, rows)):
            return host_sampler.HostChain(self.runner, rows, self._target_vocab_size)
        depths = {tree: MAX_DRAFTS if self._translates else min(self.room(tree.row), tree.depth) for tree in trees}
        self._last = CardTrees(self.runner, queue, depths, self._target_vocab_size, self.reads_paths, last)
        self._last.clock = self.clock
        return self._last

    def _chains(self, trees: Sequence[Tree], depth: int) -> list[Draft]:
        rows, on_card = [tree.row for tree in trees], self.runner.traits.accelerator
        reads = self._catch_up(rows, self.runner.traits.chunk if len(rows) == 1 and not on_card else MAX_DRAFTS + 1)
        windows = [self._window(row, start, ids, 1) for row, (start, ids) in zip(rows, reads, strict=True)]
        chain = self._chain(trees)
        if not (drafts := chain.grow(windows, depth) if isinstance(chain, CardTrees) else None):
            ends, last = [window.end for window in windows], self.runner.capacity - 1
            may_stop = not (on_card or any(row.fixed_length for row in rows))
            chain.extend(windows)
            for done in range(depth - 1):
                if may_stop and all(math.prod(draft.confidences) < _IN_DOUBT for draft in chain.drafts()):
                    break
                further = zip(rows, ends, chain.latest(), strict=True)
                chain.extend([self._window(row, min(end + done, last), [token], 1) for row, end, token in further])
            drafts = chain.drafts()
        self._note_read(rows)
        return drafts

    def _note_read(self, rows: Sequence[Row]) -> None:
        for row in rows:
            cached = self._prefixes.tokens(row.index)
            cached += self._states[row].text.ids[len(cached) :]

    def _keep(self, row: Row, path: list[int], tokens: Sequence[int]) -> None:
        """Its row holds these tokens after the text, once the path has been moved there."""
        cached = self._prefixes.tokens(row.index)
        if path:
            self.runner.keep([Path(row.index, len(cached), path)])
        cached += tokens
        del cached[self.runner.capacity - 1 :]

    def _count(self, tree: Tree, committed: Sequence[int]) -> None:
        for depth, hit in enumerate(
            tree.unread.first_choices(committed) if tree.unread else self._hits(tree, committed)
        ):
            self.tries[depth] += 1
            if not hit:
                return
            self.hits[depth] += 1

    def _hits(self, tree: Tree, committed: Sequence[int]) -> Iterator[bool]:
        node = tree.root
        for token in committed:
            if not (own := node.proposed_by(self)):
                return
            yield (node := max(own, key=own.__getitem__)).path[-1] == token

    def _catch_up(self, rows: Sequence[Row], widest: int) -> list[tuple[int, list[int]]]:
        """Prefill each backlog until the rest fits a window, and return where each rest starts, and its tokens.

        A card reads rows together, unless one can be copied.
        """
        together: list[Row] = []
        for row in rows:
            state = self._states[row]
            ids = state.text.ids
            if state.kept is None or len(ids) - self._rewind(row) > MAX_DRAFTS + 1:  # another row may have more of it
                if together and (not self.runner.traits.accelerator or self._can_copy(row, together)):
                    self._prefill(together, widest)
                    together = []
                state.kept = self._prefixes.restore(row.index, ids)
            together.append(row)
        self._prefill(together, widest)
        starts = [len(self._prefixes.tokens(row.index)) for row in rows]
        return [(start, self._states[row].text.ids[start:]) for start, row in zip(starts, rows, strict=True)]

    def _can_copy(self, row: Row, others: Sequence[Row]) -> bool:
        ids = self._states[row].text.ids
        least = self._prefixes.find(row.index, ids)[1] + WORTH_A_STEP
        return any(self._shared(row, other) >= least for other in others)

    def _scope(self, row: Row) -> Scope:
        return Scope(row.request.owner) if self._translates else scope_of(row.request)

    def _shared(self, row: Row, other: Row) -> int:
        """As far as `row` may know: this decides what is read, and so shows in the time."""
        return self._scope(row).shared(self._states[row].text.ids, self._scope(other), self._states[other].text.ids)

    def _lacks_more_than(self, row: Row, tokens: int) -> bool:
        """Unlike `backlog`, it does not count on what other rows have yet to read."""
        state = self._states[row]
        enough = len(state.text.ids) - tokens
        held = 0 if state.kept is None else self._rewind(row)
        return held < enough and self._prefixes.find(row.index, state.text.ids)[1] < enough

    def _prefill(self, rows: Sequence[Row], widest: int, steps: float = math.inf) -> None:
        while steps > 0 and (chunks := [chunk for row in rows if (chunk := self._next_chunk(row, widest))]):
            steps, self._last = steps - 1, None
            self.runner.step(chunks)
            for chunk in chunks:
                self._prefixes.tokens(chunk.row).extend(chunk.tokens)

    def _next_chunk(self, row: Row, widest: int) -> Window | None:
        traits, text, start = self.runner.traits, self._states[row].text, len(self._prefixes.tokens(row.index))
        ids = text.ids
        checkpoints = text.places(() if self._translates else row.checkpoints) if traits.checkpoints else ()
        end = chunk_end(start, len(ids), checkpoints) if checkpoints else len(ids)
        if end == len(ids) and end - start <= min(widest, traits.chunk):
            return None
        chunk = self._window(row, start, ids[start : min(end, start + traits.chunk, len(ids) - 1)], 0)
        return chunk._replace(checkpoint=chunk.end in checkpoints)

    def _window(self, row: Row, start: int, tokens: list[int], wanted: int) -> Window:
        """With another tokenizer the end of the text may be tokenized anew, so it counts as drafts too."""
        state, end = self._states[row], start + len(tokens)
        kept = state.text.settled
        if state.kept != kept or not end - MAX_DRAFTS <= kept <= start:  # otherwise it is one more draft
            state.kept = kept = max(min(kept, end), end - MAX_DRAFTS, min(state.kept or 0, start))
        return Window(row.index, start, tokens, wanted, False, (), end - kept)

    def _rewind(self, row: Row) -> int:
        """Drop the cached tokens that the text does not have, and its last one. Returns how many stay."""
        state, cached = self._states[row], self._prefixes.tokens(row.index)
        if (state.kept or 0) <= len(cached) == state.agreed < len(state.text.ids):
            return state.agreed  # it is asked several times in a round
        ids, kept = state.text.ids, state.kept or 0
        shared = min(common_prefix(cached, ids, state.agreed), len(ids) - 1)
        if shared < kept:
            shared = state.kept = self._prefixes.restore(row.index, ids)
        del self._prefixes.tokens(row.index)[shared:]
        state.agreed = min(shared, state.text.settled)
        return shared
