"""The drafters that draft a whole block in one step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_spec.models.trained.block_heads import BlockHeads
from gaudi_spec.models.trained.spec import BlockConvolution, DFlash, Pard, Sight
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.runners.base import MAX_DRAFTS, Pass, Window
from gaudi_spec.runners.torch.cache import SlotBuffer
from gaudi_spec.runners.torch.shapes import NARROW, Shape, Shapes
from gaudi_spec.runners.torch.taped_step import pack
from gaudi_spec.runners.torch.trained.layers import Angles, DrafterLayer, DrafterRope, Norm, additive, beyond_window
from gaudi_spec.runners.torch.trained.shapes import BlockShapes
from gaudi_spec.runners.torch.trained.step import Borrowed, DrafterStep, nbytes, pick


class BlockStep(DrafterStep):
    def shapes(self, usual: Shapes) -> BlockShapes:
        return BlockShapes(usual, min(self.spec.most_drafts, MAX_DRAFTS))

    def plan(self, windows: Sequence[Window], shape: Shape, drafts: Sequence[int] = ()) -> Pass:
        windows = [window._replace(wanted=int(shape.picks > 1)) for window in windows]
        drafts = drafts or [shape.picks // shape.batch] * len(windows)
        return Pass(windows, shape.picks, pack(windows, shape, drafts, idle=1), shape)

    def plan_blocks(
        self, windows: Sequence[Window], drafts: Sequence[int], shapes: BlockShapes, shape: Shape
    ) -> tuple[Pass, int]:
        if shape.width > NARROW or max(drafts) > MAX_DRAFTS:
            raise ValueError(f"cannot draft a block of {drafts} after a window of {shape.width}")
        shape = shapes.with_block(shape, max(drafts))
        stride = shape.picks // shape.batch
        return self.plan(windows, shape, [min(own, stride) for own in drafts]), stride


class DFlashConvolution(nn.Module):
    """DFlash2's, around one part of a layer."""

    def __init__(self, hidden: int, form: BlockConvolution) -> None:
        super().__init__()
        self.form = form
        self.base_kernel = nn.Parameter(torch.empty(2, form.taps, hidden))
        self.kernel_projection = nn.Linear(hidden, 2 * form.taps * hidden // form.group, bias=False)

    def kernels(self, normed: Tensor) -> Tensor:
        """[batch, width, before and after, taps, hidden]."""
        shifts = self.kernel_projection(normed).unflatten(-1, (2, self.form.taps, -1, 1))
        return (self.base_kernel.unflatten(-1, (-1, self.form.group)) + shifts).flatten(-2)


def _convolve(states: Tensor, kernels: Tensor | None, side: int) -> Tensor:
    if kernels is None:
        return states
    width, taps = states.shape[1], kernels.shape[3]
    earlier = [nn.functional.pad(states, (0, 0, tap, 0))[:, :width] for tap in range(taps)]
    return (torch.stack(earlier, dim=2) * kernels[:, :, side]).sum(2)


class DFlashLayer(DrafterLayer):
    def __init__(self, spec: DFlash) -> None:
        hidden, form = spec.config.hidden_size, spec.convolution
        super().__init__(spec.config, hidden)
        self.attention_conv, self.mlp_conv = (DFlashConvolution(hidden, form) if form else None for _ in range(2))

    def forward(self, hidden: Tensor, angles: Angles, context: tuple[Tensor, Tensor], mask: Tensor) -> Tensor:
        normed = self.input_layernorm(hidden)
        kernels = self.attention_conv.kernels(normed) if self.attention_conv else None
        normed = _convolve(normed, kernels, 0)
        pairs = zip(context, self.self_attn.keys_and_values(normed, angles), strict=True)
        keys, values = (torch.cat(pair, dim=2) for pair in pairs)
        hidden = hidden + _convolve(self.self_attn(normed, angles, keys, values, mask), kernels, 1)
        normed = self.post_attention_layernorm(hidden)
        kernels = self.mlp_conv.kernels(normed) if self.mlp_conv else None
        return hidden + _convolve(self.mlp(_convolve(normed, kernels, 0)), kernels, 1)


class DFlashStep(BlockStep):
    """Slot s holds the keys and values of position s - 1. The block's own are never stored."""

    spec: DFlash

    def __init__(self, spec: DFlash, tensors: DrafterTensors, target: Borrowed) -> None:
        super().__init__(spec, tensors, target)
        config, hidden = spec.config, spec.config.hidden_size
        self.layers: Any = nn.ModuleList(DFlashLayer(spec) for _ in spec.sights)
        self.fc = nn.Linear(len(spec.taps) * spec.target_hidden, hidden, bias="fc.bias" in tensors)
        self.hidden_norm, self.norm, self.rope = Norm(hidden, config), Norm(hidden, config), DrafterRope(config)

    @property
    def prefill_bytes(self) -> int:
        return sum(nbytes(layer.self_attn.k_proj, layer.self_attn.v_proj) for layer in self.layers)

    def fill(self) -> None:
        super().fill()
        self._heads = BlockHeads(self.spec, self.tensors.host_heads(), self.tensors.token_ids(), self.device)

    def feature(self, states: list[Tensor]) -> Tensor:
        return self.fc(torch.cat(states, -1))

    def forward(self, tokens: Tensor, slots: Tensor, rows: Tensor, picks: Tensor, drafts: Tensor, span: int) -> Tensor:
        """Store the context. With more than one pick, draft as many for each lane as the picks have room for.

        Then the first picks are the windows' anchors, and `drafts` says how many of a lane's drafts are wanted.
        Returns [picks, vocabulary], window by window. On a CPU each line goes on with the hidden state, for the
        host's heads. A card applies those itself.
        """
        (batch, width), count = slots.shape, len(picks)
        slots, positions = self._enter(rows, slots, span)
        context, angles = self.hidden_norm(self.taps.read(rows, positions)), self.rope(positions, self.dtype)
        for index, layer in enumerate(self.layers):
            for buffer, states in zip(
                self.cache.layer(index), layer.self_attn.keys_and_values(context, angles), strict=True
            ):
                buffer.store(states)
        if count == 1:
            return self.unscored.new_zeros(1, self.vocab_size)

        picks, depth, skipped = picks[:batch], count // batch, int(not self.spec.from_anchor)
        anchors, starts = tokens.index_select(0, picks), slots.reshape(-1).index_select(0, picks)
        rows, lengths = rows.index_select(0, picks // width), drafts.index_select(0, picks // width) + skipped
        hidden = self._run_block(anchors, starts, rows, lengths, depth + skipped)[:, skipped:]
        scores = self.score(hidden) * self.spec.logit_scale
        if cap := self.spec.logit_cap:
            scores = (scores / cap).tanh() * cap
        logits = self.spread(scores)
        if self.device.type == "cpu":
            return torch.cat([logits, hidden.float()], -1).flatten(0, 1)
        return self._heads.along_best_path(logits, hidden.float(), anchors).flatten(0, 1)

    def _run_block(self, anchors: Tensor, starts: Tensor, rows: Tensor, lengths: Tensor, width: int) -> Tensor:
        """[batch, width, hidden]. Columns past a lane's length are padding."""
        columns, span = torch.arange(width, device=starts.device), self.cache.cursor.span
        hidden = (
            self.embed(anchors[:, None].repeat(1, width).masked_fill(columns > 0, self.spec.mask_token))
            * self.spec.embedding_scale
        )
        positions = starts[:, None] + columns
        angles = self.rope(positions, self.dtype)
        masks = {sight: self._mask(sight, positions, lengths) for sight in dict.fromkeys(self.spec.sights)}
        for index, (layer, sight) in enumerate(zip(self.layers, self.spec.sights, strict=True)):
            context = tuple(buffer.read(rows, span) for buffer in self.cache.layer(index))
            hidden = layer(hidden, angles, context, masks[sight])
        return self.norm(hidden)

    def _mask(self, sight: Sight, positions: Tensor, lengths: Tensor) -> Tensor:
        """Over the cache, and then the block."""
        starts = positions[:, 0]
        stored = torch.arange(self.cache.cursor.span, device=starts.device) - 1
        context = (stored < 0) | (stored >= starts[:, None, None]) | beyond_window(sight, positions, starts, stored)
        block = (positions >= (starts + lengths)[:, None])[:, None] | beyond_window(
            sight, positions, starts, positions[:, None]
        )
        if not sight.both_ways:
            block = block | (positions[:, None] > positions[:, :, None])
        return additive(torch.cat([context, block], -1), self.dtype)


class PardLayer(DrafterLayer):
    def forward(self, hidden: Tensor, angles: Angles, cache: tuple[SlotBuffer, SlotBuffer], mask: Tensor) -> Tensor:
        """The window's keys and values are stored. Those of the masks after it are not."""
        normed, width = self.input_layernorm(hidden), cache[0].cursor.slots.shape[1]
        keys, values = (
            torch.cat([buffer.write(own[:, :, :width]), own[:, :, width:]], 2)
            if own.shape[2] > width
            else buffer.write(own)
            for buffer, own in zip(cache, self.self_attn.keys_and_values(normed, angles), strict=True)
        )
        hidden = hidden + self.self_attn(normed, angles, keys, values, mask)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class PardStep(BlockStep):
    """The window and the masks go through the layers side by side, so that a round reads the weights once."""

    spec: Pard

    def __init__(self, spec: Pard, tensors: DrafterTensors, target: Borrowed) -> None:
        super().__init__(spec, tensors, target)
        config, hidden = spec.config, spec.config.hidden_size
        self.layers = nn.ModuleList(PardLayer(config, hidden) for _ in spec.sights)
        self.norm, self.rope = Norm(hidden, config), DrafterRope(config)
        if spec.taps:
            self.fc = nn.Linear(len(spec.taps) * spec.target_hidden, hidden, bias="fc.bias" in tensors)

    def feature(self, states: list[Tensor]) -> Tensor:
        return self.fc(torch.cat(states, -1)) * self.spec.feature_scale

    def forward(self, tokens: Tensor, slots: Tensor, rows: Tensor, picks: Tensor, _: Tensor, span: int) -> Tensor:
        """As `DFlashStep.forward`, with no hidden states. A mask cannot change the drafts before it."""
        (batch, width), masks = slots.shape, max(len(picks) // len(slots) - 1, 0)
        positions, tokens = self._enter(rows, slots, span)[0], tokens.reshape(batch, width)
        anchors = positions.amax(-1, keepdim=True)  # padding is at 0
        if masks:
            positions = torch.cat([positions, anchors + 1 + torch.arange(masks, device=slots.device)], 1)
            tokens = torch.cat([tokens, torch.full_like(positions[:, width:], self.spec.mask_token)], 1)
        latest = torch.minimum(positions, anchors)  # the last token of the text that each sees
        unseen = torch.arange(span, device=slots.device) > latest[..., None]
        if masks:
            unseen = torch.cat([unseen, positions[:, None, width:] > positions[..., None]], -1)
        hidden = self.embed(tokens)
        if self.spec.taps:
            first = 0 if self.fc.bias is None else self.fc.bias * self.spec.feature_scale
            hidden = hidden + torch.where(latest[..., None] > 0, self.taps.read(rows, (latest - 1).clamp(min=0)), first)
        angles, mask = self.rope(positions, self.dtype), additive(unseen, self.dtype)
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, angles, self.cache.layer(index), mask)
        if not masks:
            return self.unscored.new_zeros(1, self.vocab_size)
        picks = picks[:batch]
        block = torch.cat(
            [pick(hidden[:, :width], picks)[:, None], hidden[:, width:].index_select(0, picks // width)], 1
        )
        return self.spread(self.score(self.norm(block))).flatten(0, 1)
