"""The small heads with which DSpark and DFlash2 fit each draft of a block to the token before it."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear

from gaudi_spec.models.trained.spec import DFlash

_CANDIDATES = 256  # that the Markov head scores. For the whole vocabulary it would read as much as a layer does
_TABLES = ("markov_w1.weight", "markov_w2.weight", "_codebook")  # only a few rows of each are read, as they are stored


class BlockHeads:
    def __init__(self, spec: DFlash, tensors: Mapping[str, Tensor], token_ids: Tensor | None) -> None:
        """`token_ids` has the token of each row of the drafter's output layer, unless those are the vocabulary."""
        self._spec = spec
        self._tensors = {name: one if name.endswith(_TABLES) else one.float() for name, one in tensors.items()}
        self._rows = torch.arange(spec.config.vocab_size)  # by token
        if token_ids is not None:
            self._rows = torch.zeros_like(self._rows).index_put((token_ids,), torch.arange(len(token_ids)))

    def begin(self) -> Tensor:
        """What a recurrent head remembers of one block. `score` updates it."""
        return torch.zeros(self._spec.markov_rank)

    def score(self, logits: Tensor, hidden: Tensor, previous: int, memory: Tensor) -> tuple[Tensor, float | None]:
        """A position's logits after the token `previous`, and the chance of acceptance if a head estimates that."""
        spec, seen = self._spec, hidden
        if spec.markov_head:
            embedded = self._tensors["markov_head.markov_w1.weight"][previous].float()
            ids = logits.topk(min(_CANDIDATES, len(logits)), sorted=False).indices
            rows = self._tensors["markov_head.markov_w2.weight"][self._rows[ids]].float()
            logits = _only(logits, ids, rows @ self._markov_state(embedded, hidden, memory))
            seen = torch.cat([hidden, embedded]) if spec.confidence_with_markov else hidden
        if spec.selector_rank:
            ids = logits.topk(min(spec.selector_top_k, len(logits)), sorted=False).indices
            before = self._tensors["candidate_selector.predecessor_codebook"][previous].float()
            after = self._tensors["candidate_selector.successor_codebook"][ids].float()
            logits = _only(logits, ids, after @ (before * self._linear("candidate_selector.hidden_projection", hidden)))
        return logits, float(self._linear("confidence_head.proj", seen).sigmoid()) if spec.confidence_head else None

    def _markov_state(self, embedded: Tensor, hidden: Tensor, memory: Tensor) -> Tensor:
        if self._spec.markov_head == "gated":
            return embedded * self._linear("markov_head.gate_proj", torch.cat([hidden, embedded])).sigmoid()
        if self._spec.markov_head == "rnn":
            keep, new, out = self._linear("markov_head.joint_proj", torch.cat([memory, embedded, hidden])).chunk(3)
            memory.lerp_(new.tanh(), 1 - keep.sigmoid())
            return out.tanh()
        return embedded

    def _linear(self, module: str, x: Tensor) -> Tensor:
        return linear(x, self._tensors[f"{module}.weight"], self._tensors.get(f"{module}.bias"))


def _only(logits: Tensor, ids: Tensor, gains: Tensor) -> Tensor:
    return torch.full_like(logits, -torch.inf).index_put_((ids,), logits[ids] + gains)
