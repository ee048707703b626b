"""The small heads with which DSpark and DFlash2 fit each draft of a block to the token before it."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from gaudi_spec.models.trained.spec import BlockSpec

_CANDIDATES = 256  # that the Markov head scores. For the whole vocabulary it would read as much as a layer does
_TABLES = ("markov_w1.weight", "markov_w2.weight", "_codebook")  # only a few rows of each are read, as they are stored


class BlockHeads:
    """Each method takes one position or, along a first dimension, that of several blocks."""

    def __init__(
        self,
        spec: BlockSpec,
        tensors: Mapping[str, Tensor],
        token_ids: Tensor | None,
        device: torch.device | str = "cpu",
    ) -> None:
        """`token_ids` has the token of each row of the drafter's output layer, unless those are the vocabulary."""
        self._spec = spec
        self._tensors = {
            name: (one if name.endswith(_TABLES) else one.float()).to(device) for name, one in tensors.items()
        }
        rows = torch.arange(spec.config.vocab_size)  # by token
        if token_ids is not None:
            rows = torch.zeros_like(rows).index_put((token_ids,), torch.arange(len(token_ids)))
        self._rows = rows[:, None].to(device)

    def begin(self, *blocks: int) -> Tensor:
        """What a recurrent head remembers of a block. `score` updates it."""
        return self._rows.new_zeros((*blocks, max(self._spec.markov_rank, 1)), dtype=torch.float32)

    def score(self, logits: Tensor, hidden: Tensor, previous: Tensor, memory: Tensor) -> Tensor:
        """A position's logits after the token `previous`."""
        spec = self._spec
        if spec.markov_head:
            ids = logits.topk(min(_CANDIDATES, logits.shape[-1]), sorted=False).indices
            rows = self._lines("markov_head.markov_w2.weight", embedding(ids, self._rows)[..., 0])
            logits = _only(logits, ids, rows, self._markov_state(self._embed(previous), hidden, memory))
        if spec.selector_rank:
            ids = logits.topk(min(spec.selector_top_k, logits.shape[-1]), sorted=False).indices
            before = self._lines("candidate_selector.predecessor_codebook", previous)
            after = self._lines("candidate_selector.successor_codebook", ids)
            logits = _only(logits, ids, after, before * self._linear("candidate_selector.hidden_projection", hidden))
        return logits

    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """The chance that a position's draft is accepted, for a drafter with a `confidence_head`."""
        seen = torch.cat([hidden, self._embed(previous)], -1) if self._spec.confidence_with_markov else hidden
        return self._linear("confidence_head.proj", seen).sigmoid()

    def along_best_path(self, logits: Tensor, hidden: Tensor, anchors: Tensor) -> Tensor:
        """For [blocks, drafts, ...] at once: each position's logits after the best token of the one before."""
        if not (self._spec.markov_head or self._spec.selector_rank):
            return logits
        previous, memory, scores = anchors, self.begin(len(anchors)), []
        for depth in range(logits.shape[1]):
            scores.append(self.score(logits[:, depth], hidden[:, depth], previous, memory))
            previous = scores[-1].argmax(-1).clamp(0, logits.shape[-1] - 1)  # even NaN must give a token
        return torch.stack(scores, dim=1)

    def _markov_state(self, embedded: Tensor, hidden: Tensor, memory: Tensor) -> Tensor:
        if self._spec.markov_head == "gated":
            return embedded * self._linear("markov_head.gate_proj", torch.cat([hidden, embedded], -1)).sigmoid()
        if self._spec.markov_head == "rnn":
            keep, new, out = self._linear("markov_head.joint_proj", torch.cat([memory, embedded, hidden], -1)).chunk(
                3, -1
            )
            memory.add_((new.tanh() - memory) * (1 - keep.sigmoid()))
            return out.tanh()
        return embedded

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._lines("markov_head.markov_w1.weight", tokens)

    def _lines(self, table: str, ids: Tensor) -> Tensor:
        return embedding(ids, self._tensors[table]).float()

    def _linear(self, module: str, x: Tensor) -> Tensor:
        return linear(x, self._tensors[f"{module}.weight"], self._tensors.get(f"{module}.bias"))


def _only(logits: Tensor, ids: Tensor, rows: Tensor, state: Tensor) -> Tensor:
    """The logits of these tokens alone, each raised by its row's product with the state."""
    return torch.full_like(logits, -torch.inf).scatter(
        -1, ids, logits.gather(-1, ids) + (rows @ state[..., None])[..., 0]
    )
