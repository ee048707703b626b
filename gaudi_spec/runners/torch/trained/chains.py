"""The drafters that draft a token a step."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from gaudi_spec.models.tensors import separate_experts, stack_experts
from gaudi_spec.models.trained.spec import DrafterSpec, Eagle3, Gemma4Assistant, Sight
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.runners.base import Pass, Window
from gaudi_spec.runners.torch.cache import SlotBuffer
from gaudi_spec.runners.torch.masks import Trees
from gaudi_spec.runners.torch.shapes import Shape
from gaudi_spec.runners.torch.step import cache_keyword
from gaudi_spec.runners.torch.taped_step import pack
from gaudi_spec.runners.torch.trained.layers import Angles, DrafterLayer, DrafterRope, Norm, additive, beyond_window
from gaudi_spec.runners.torch.trained.step import Borrowed, DrafterStep, nbytes, pick


class _Places(NamedTuple):
    positions: Tensor  # [batch, width]
    keys: Tensor  # the position of each slot: [span], or in a tree [batch, width, span]
    anchors: Tensor  # [batch]
    last: Tensor  # the tokens that are drafted on from, among all: each lane's last, or a tree's that want logits


class ChainStep(DrafterStep):
    reads_trees = True

    def forward(
        self,
        tokens: Tensor,
        slots: Tensor,
        rows: Tensor,
        picks: Tensor,
        anchors: Tensor,
        span: int,
        trees: Trees | None = None,
    ) -> Tensor:
        """As `Step.forward`. anchors: [batch], the slot of the text's last token, or -1 where no logits are wanted."""
        batch, width = slots.shape
        lengths = (slots < self.capacity).long().sum(-1)  # padding is past the capacity
        last = width * torch.arange(batch, device=slots.device) + (lengths - 1).clamp(min=0)
        slots, parents = self._enter(rows, slots, span)
        at = _Places(slots, torch.arange(span, device=slots.device), anchors, last)
        unwanted = anchors < 0
        if trees:
            at, lanes = _Places(*trees.places(slots, at.keys), anchors, picks), picks // width
            parents = (at.keys == at.positions[..., None] - 1).int().argmax(-1)
            padding = picks == torch.cat([picks[:1] - 1, picks[:-1]])
            unwanted = (anchors.index_select(0, lanes) < 0) | padding
        outputs, fed_back = self._advance(tokens.reshape(batch, width), self.taps.read(rows, parents), at)
        own = slots.reshape(-1).index_select(0, at.last).masked_fill(unwanted, -1)
        self.taps.overwrite(rows.index_select(0, lanes) if trees else rows, own, fed_back)
        return self._logits(outputs if trees else outputs.index_select(0, picks // width))

    def plan(self, windows: Sequence[Window], shape: Shape) -> Pass:
        anchors = [window.kept - 1 if window.wanted else -1 for window in windows]
        return Pass(windows, shape.picks, pack(windows, shape, anchors, idle=-1), shape)

    def _advance(self, tokens: Tensor, features: Tensor, at: _Places) -> tuple[Tensor, Tensor]:
        """For each of the `last` tokens: the input of the output layer, and what stands in for its feature."""
        raise NotImplementedError

    def _logits(self, outputs: Tensor) -> Tensor:
        return self.spread(self.score(outputs))

    def _mask(self, sight: Sight, at: _Places) -> Tensor:
        positions, keys, anchors, _ = at
        hidden = (keys > positions[:, :, None]) | (keys == 0) | beyond_window(sight, positions, anchors, keys)
        return additive(hidden, self.dtype)


class MtpStep(ChainStep):
    def __init__(self, spec: DrafterSpec, tensors: DrafterTensors, target: Borrowed) -> None:
        super().__init__(spec, tensors, target)
        self.layers, self.norm, self.rotary = _transformers_parts(spec.config, target)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = copy.deepcopy(self.norm), copy.deepcopy(self.norm)
        self.fc = nn.Linear(2 * spec.target_hidden, spec.target_hidden, bias=False)
        self._cache_name = cache_keyword(self.layers[0])

    def _advance(self, tokens: Tensor, features: Tensor, at: _Places) -> tuple[Tensor, Tensor]:
        hidden = self.fc(
            torch.cat([self.pre_fc_norm_embedding(self.embed(tokens)), self.pre_fc_norm_hidden(features)], -1)
        )
        hidden = self.layers[0](
            hidden,
            position_embeddings=self.rotary(hidden, at.positions),
            attention_mask=self._mask(self.spec.sights[0], at),
            **{self._cache_name: self.cache},
        )
        outputs = self.norm(pick(hidden, at.last))
        return outputs, outputs

    def _stored(self, name: str) -> Tensor | None:
        if not (experts := separate_experts(name, self.tensors)):
            return super()._stored(name)
        self._used += [one for own in experts for one in own]
        return stack_experts(experts, self.tensors.expanded, self.dtype)


class EagleLayer(DrafterLayer):
    def forward(
        self, residual: Tensor, normed: Tensor, angles: Angles, mask: Tensor, cache: tuple[SlotBuffer, SlotBuffer]
    ) -> Tensor:
        keys, values = self.self_attn.keys_and_values(normed, angles)
        hidden = residual + self.self_attn(normed, angles, cache[0].write(keys), cache[1].write(values), mask)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Eagle3Step(ChainStep):
    spec: Eagle3

    def __init__(self, spec: Eagle3, tensors: DrafterTensors, target: Borrowed) -> None:
        super().__init__(spec, tensors, target)
        config, hidden, tapped = spec.config, spec.config.hidden_size, len(spec.taps) * spec.target_hidden
        self.layers: Any = nn.ModuleList(
            EagleLayer(config, hidden if at else 2 * hidden) for at in range(len(spec.sights))
        )
        self.layers[0].hidden_norm = Norm(hidden, config)
        self.fc = nn.Linear(tapped, hidden, bias="fc.bias" in tensors)
        self.input_norm = Norm(tapped, config) if spec.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(
            Norm(spec.target_hidden, config) if spec.fc_norm else nn.Identity() for _ in spec.taps
        )
        self.norm, self.rope = Norm(hidden, config), DrafterRope(config)

    def feature(self, states: list[Tensor]) -> Tensor:
        parts = self.input_norm(torch.cat(states, -1)).chunk(len(states), -1)
        return self.fc(torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1))

    def _advance(self, tokens: Tensor, features: Tensor, at: _Places) -> tuple[Tensor, Tensor]:
        angles, normed_features = self.rope(at.positions, self.dtype), self.layers[0].hidden_norm(features)
        hidden = normed_features if self.spec.norm_before_residual else features
        for index, (layer, sight) in enumerate(zip(self.layers, self.spec.sights, strict=True)):
            if index:
                normed = layer.input_layernorm(hidden)
            else:
                normed = torch.cat([layer.input_layernorm(self.embed(tokens)), normed_features], -1)
            hidden = layer(hidden, normed, angles, self._mask(sight, at), self.cache.layer(index))
        hidden = pick(hidden, at.last)
        outputs = self.norm(hidden)
        return outputs, outputs if self.spec.norm_output else hidden


class Gemma4Step(ChainStep):
    spec: Gemma4Assistant
    clusters: Tensor | None

    def __init__(self, spec: Gemma4Assistant, tensors: DrafterTensors, target: Borrowed) -> None:
        super().__init__(spec, tensors, target)
        self.layers, self.norm, self.rotary = _transformers_parts(spec.config, target)
        hidden = spec.config.hidden_size
        self.reads_trees = self.device.type == "cpu"  # each node copies its row of the target's cache
        self.pre_projection = nn.Linear(2 * spec.target_hidden, hidden, bias=False)
        self.post_projection = nn.Linear(hidden, spec.target_hidden, bias=False)
        self.masked_embedding = nn.ModuleDict(
            {"centroids": nn.Linear(hidden, spec.clusters, False)} if spec.clusters else {}
        )
        with torch.device("cpu"):
            self.register_buffer("clusters", tensors.clusters(), persistent=False)

    @property
    def prefill_bytes(self) -> int:
        return 0

    @property
    def step_bytes(self) -> int:
        if not self.spec.clusters:
            return super().step_bytes
        return self._layer_bytes + nbytes(*self._head) * self.spec.chosen_clusters // self.spec.clusters

    def can_shorten(self) -> bool:
        return not self.spec.clusters and super().can_shorten()

    def _advance(self, tokens: Tensor, features: Tensor, at: _Places) -> tuple[Tensor, Tensor]:
        hidden = self.pre_projection(pick(torch.cat([self.target.embedding(tokens), features], -1), at.last))[:, None]
        cursor, lanes = self.cache.cursor, at.last // tokens.shape[1]
        rows, anchors = cursor.rows.index_select(0, lanes), at.anchors.index_select(0, lanes)
        keys, latest = torch.arange(cursor.span, device=tokens.device), pick(at.positions[..., None], at.last) - 1
        positions = anchors.clamp(min=0)[:, None]
        for layer, kind, sight, source in zip(
            self.layers, self.spec.config.layer_types, self.spec.sights, self.spec.kv_layers, strict=True
        ):
            unseen = (keys >= positions[:, :, None]) | beyond_window(sight, latest, anchors - 1, keys)
            shared = tuple(buffer.read(rows, cursor.span) for buffer in self.target.step.cache.buffers[source])
            hidden = layer(
                hidden,
                shared_kv_states={kind: shared},
                position_embeddings=self.rotary(hidden, positions, kind),
                attention_mask=additive(unseen, self.dtype),
            )
        outputs = self.norm(hidden[:, 0])
        return outputs, self.post_projection(outputs)

    def _logits(self, outputs: Tensor) -> Tensor:
        if self.clusters is None or self.lm_head is None:
            return super()._logits(outputs)
        best = self.masked_embedding["centroids"](outputs).topk(self.spec.chosen_clusters).indices
        tokens = self.clusters.index_select(0, best.reshape(-1)).reshape(len(outputs), -1)
        scores = (nn.functional.embedding(tokens, self.lm_head.weight) @ outputs[:, :, None])[..., 0]
        return self.unscored.repeat(len(outputs), 1).scatter(1, tokens, scores.float())


def _transformers_parts(config: Any, target: Borrowed) -> tuple[Any, Any, Any]:
    """The layers, the final norm and the rotary embedding of a family's own class."""
    config = copy.deepcopy(config)
    attention = target.step.model.config.get_text_config()._attn_implementation
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    with torch.device("cpu"):  # its frequencies are in no checkpoint
        return model.layers, model.norm, type(model.rotary_emb)(config)
