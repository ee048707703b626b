"""What the steps of all kinds of drafter share: their weights, their cache, and what they borrow from the target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from gaudi_spec.errors import require
from gaudi_spec.models.trained.shortlist import COMMON
from gaudi_spec.models.trained.spec import DrafterSpec
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.runners.base import Pass, Window
from gaudi_spec.runners.torch.cache import SlotCache
from gaudi_spec.runners.torch.shapes import Shape, Shapes
from gaudi_spec.runners.torch.step import SlotStep, Step
from gaudi_spec.runners.torch.taps import Taps


class Borrowed(NamedTuple):
    """The target's. A tuple keeps them out of the drafter's own tree of modules."""

    step: Step
    embedding: nn.Embedding
    head: Callable[[], nn.Module]  # asked for only by a drafter that has none, since a sharded one must be read again


class DrafterStep(SlotStep):
    """Its modules are named as the tensors are. A subclass makes them on the meta device, and `fill` loads them."""

    taps: Taps  # once it has been attached to the target, if its spec has any
    rows_of_tokens: Tensor | None
    unscored: Tensor
    shortens = False  # its runner gives it shortlists
    shortlist: Tensor | None = None  # the only tokens to score, in rising order. It has all those below COMMON

    def __init__(self, spec: DrafterSpec, tensors: DrafterTensors, target: Borrowed) -> None:
        super().__init__(SlotCache(None), target.step.max_context)
        self.spec, self.tensors, self.target, self.stores = spec, tensors, target, spec.stores
        self.device, self.dtype = target.embedding.weight.device, target.step.dtype
        self.vocab_size, hidden = spec.config.vocab_size, spec.config.hidden_size
        own_embedding, own_head = (f"{name}.weight" in tensors for name in ("embed_tokens", "lm_head"))
        self.embed_tokens = nn.Embedding(self.vocab_size, hidden) if own_embedding else None
        self.lm_head = nn.Linear(hidden, spec.draft_vocab_size, bias=False) if own_head else None
        require(
            hidden == spec.target_hidden
            or ((own_head or spec.tied) and (own_embedding or spec.feature_size != hidden)),
            f"{tensors.name} is not as wide as the target, and lacks an embedding or an output layer of its own.",
        )

    @property
    def prefill_bytes(self) -> int:
        """What a token goes through if it wants no logits."""
        return self._layer_bytes

    @property
    def step_bytes(self) -> int:
        return self._layer_bytes + int(nbytes(*self._head) * (min(COMMON / self.vocab_size, 1) if self.shortens else 1))

    @property
    def _layer_bytes(self) -> int:
        return nbytes(self) - nbytes(self.embed_tokens, self.lm_head)

    def fill(self) -> None:
        weights = {}
        self._used: list[str] = []
        for name, empty in self.state_dict().items():
            value = self._stored(name)
            require(
                value is not None and value.shape == empty.shape,
                f"{self.tensors.name} has no tensor {name} of {tuple(empty.shape)}, which its config implies. "
                "Copy the drafter again.",
            )
            weights[name] = value.detach().to(self.dtype)  # type: ignore[union-attr]
        self.load_state_dict(weights, assign=True)
        self.tensors.warn_of_unused(self._used)
        self._map_tokens(self.tensors.token_ids())
        self.requires_grad_(False).eval().to(self.device)
        self._head: tuple[Any] = (self._output_layer(),)

    def shapes(self, usual: Shapes) -> Shapes:
        """Those of its steps, from an assistant's."""
        return usual

    def plan(self, windows: Sequence[Window], shape: Shape) -> Pass:
        """The inputs of its `forward`."""
        raise NotImplementedError

    def can_shorten(self) -> bool:
        """Whether its output layer is a plain table of the whole vocabulary."""
        head = self._head[0]
        return self.rows_of_tokens is None and type(head) is nn.Linear and head.bias is None

    def feature(self, states: list[Tensor]) -> Tensor:
        """Of the tapped states. It runs in the target's step."""
        return states[0]

    def embed(self, tokens: Tensor) -> Tensor:
        """Without the scale that the target's embedding may have."""
        table = self.target.embedding if self.embed_tokens is None else self.embed_tokens
        return nn.functional.embedding(tokens, table.weight)

    def score(self, hidden: Tensor) -> Tensor:
        """Float32, for each row of its output layer or of the shortlist."""
        head = self._head[0]
        if self.shortlist is None:
            return head(hidden).float()
        tables = head.weight[:COMMON], head.weight[self.shortlist[COMMON:]]
        return torch.cat([nn.functional.linear(hidden, table) for table in tables], -1).float()

    def spread(self, scores: Tensor) -> Tensor:
        """Logits over the target's vocabulary."""
        if self.shortlist is not None:
            return self.unscored.repeat(*scores.shape[:-1], 1).index_copy_(-1, self.shortlist, scores)
        if self.rows_of_tokens is None:
            return scores
        return (scores if self.lm_head is None else scores.index_select(-1, self.rows_of_tokens)) + self.unscored

    def _output_layer(self) -> nn.Module:
        if not (self.spec.tied and self.embed_tokens):
            return self.lm_head or self.target.head()
        head = nn.Linear(self.embed_tokens.embedding_dim, self.vocab_size, bias=False, device="meta")
        head.weight = cast(nn.Parameter, self.embed_tokens.weight)
        return head

    def _stored(self, name: str) -> Tensor | None:
        self._used.append(name)
        return self.tensors.expanded(name) if name in self.tensors else None

    def _map_tokens(self, ids: Tensor | None) -> None:
        rows, unscored = torch.zeros(self.vocab_size, dtype=torch.long), torch.full((self.vocab_size,), -torch.inf)
        if ids is not None:
            rows[ids], unscored[ids] = torch.arange(len(ids)), 0
        self.register_buffer("rows_of_tokens", None if ids is None else rows, persistent=False)
        self.register_buffer("unscored", unscored, persistent=False)

    def _enter(self, rows: Tensor, slots: Tensor, span: int) -> tuple[Tensor, Tensor]:
        """The slots, with 0 for padding, and the positions of their features."""
        self.cache.cursor.move(rows, slots, span)
        slots = torch.where(slots < self.capacity, slots, torch.zeros_like(slots))
        return slots, (slots - 1).clamp(min=0)


def nbytes(*modules: nn.Module | None) -> int:
    return sum(weight.nbytes for module in modules if module is not None for weight in module.parameters())


def pick(states: Tensor, picks: Tensor) -> Tensor:
    """From [batch, width, size]."""
    return states.flatten(0, 1).index_select(0, picks)
