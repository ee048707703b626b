"""One class for each kind of trained drafter. Its formulas are with its spec, in models/trained/spec.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from gaudi_spec.models.trained.spec import (
    BlockConvolution,
    DFlash,
    DrafterSpec,
    Eagle3,
    Gemma4Assistant,
    Mtp,
    Pard,
    Qwen4Mtp,
)
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.native.abi import MAX_TOKENS, Activation, Combine, Kind
from gaudi_spec.runners.native.architecture import Architecture, Attention
from gaudi_spec.runners.native.caches import Features, KeysAndValues
from gaudi_spec.runners.native.families import describe
from gaudi_spec.runners.native.feed_forward import feed_forward
from gaudi_spec.runners.native.mixers import mix
from gaudi_spec.runners.native.plan import record_layer
from gaudi_spec.runners.native.program import Program, Token
from gaudi_spec.runners.native.recorder import Buffer, View
from gaudi_spec.runners.native.streams import record_streams, residual_of
from gaudi_spec.runners.native.tensors import Part
from gaudi_spec.runners.native.trained.recorder import DrafterRecorder
from gaudi_spec.runners.native.trained.runner import NativeDrafter
from gaudi_spec.runners.trained import Blocks


class NativeMtp(NativeDrafter):
    def _record_body(self, plan: DrafterRecorder) -> None:
        x = plan.joined(("pre_fc_norm_embedding", plan.embed(plan.residual)), ("pre_fc_norm_hidden", plan.recall()))
        record_layer(plan, 0, plan.linear("fc", x, plan.residual))
        plan.feed_back(plan.norm("norm", plan.residual, plan.output))


class NativeQwen4Mtp(NativeDrafter):
    def _record_body(self, plan: DrafterRecorder) -> None:
        size, streams = plan.model.hidden, residual_of(plan.model)
        normed, one = plan.norm("pre_fc_norm_hidden", plan.recall()), Buffer("one stream", size)
        for at in range(0, streams.width, size):
            plan.emit(Kind.SCALE, View(normed, at), one, heads=1, inputs=size)
            plan.linear("fc_hidden", one, plan.residual)
            plan.copy(plan.residual, View(streams, at))
        embedded = plan.linear("fc_embedding", plan.norm("pre_fc_norm_embedding", plan.embed(one)), plan.residual)
        plan.copy(record_streams(plan, embedded, Combine.ADD), plan.output)
        plan.feed_back(streams)
        # The indexer's inputs are small. With those of every slot in place of a ring, a row needs no checkpoints.
        for at, operation in enumerate(plan.operations):
            if operation.kind == Kind.CONVOLVE:
                plan.operations[at] = replace(operation, cache=Features("index inputs", operation.numbers["inputs"]))


class NativeEagle3(NativeDrafter):
    spec: Eagle3

    def _record_feature(self, plan: DrafterRecorder, taps: Buffer) -> None:
        size = self.spec.target_hidden
        if self.spec.norm_before_fc:
            plan.norm("input_norm", taps, taps)
        for at in range(len(self.spec.taps)) if self.spec.fc_norm else ():
            plan.normalize(View(taps, at * size), View(taps, at * size), size, plan.gains(f"fc_norm.{at}", size))
        plan.keep(plan.fc(taps))

    def _record_body(self, plan: DrafterRecorder) -> None:
        at, first = plan.prefix(0), plan.model.layers[0]
        embedded, residual = plan.embed(Buffer("embedded", plan.model.hidden)), plan.recall()
        x = plan.joined((f"{at}input_layernorm", embedded), (f"{at}hidden_norm", residual))
        if self.spec.norm_before_residual:
            plan.norm(f"{at}hidden_norm", residual, residual)
        mix(plan, first.mixer, 0, x, residual, combine=Combine.ADD)
        x = plan.norm(f"{at}post_attention_layernorm", residual)
        feed_forward(plan, first.feed_forward, at, x, residual, residual, combine=Combine.ADD)
        for index in range(1, len(plan.model.layers)):
            record_layer(plan, index, residual)
        plan.norm("norm", residual, plan.output)
        plan.feed_back(plan.output if self.spec.norm_output else residual)


class NativeGemma4(NativeDrafter):
    spec: Gemma4Assistant

    @staticmethod
    def describe(spec: DrafterSpec) -> Architecture:
        """As it stands, its config would have the layers that it shares looked for among its own."""
        return describe(type(spec.config).from_dict(spec.config.to_dict() | {"num_kv_shared_layers": 0}))

    def _layers(self) -> Architecture:
        """Each attends on the cache of one of the target's."""
        model, target, layers = super()._layers(), self._loan.model, []
        for layer, owner in zip(model.layers, self.spec.kv_layers, strict=True):
            own, theirs = layer.mixer, target.layers[owner].mixer
            assert isinstance(own, Attention) and isinstance(theirs, Attention)
            own = replace(own, kv_layer=owner, kv_heads=theirs.kv_heads, window=theirs.window)
            layers.append(replace(layer, mixer=own))
        return replace(model, layers=tuple(layers), max_context=target.max_context)

    def _parts(self) -> dict[str, Callable[[DrafterRecorder], object]]:
        return super()._parts() | ({"centroids": self._record_centroids} if self.spec.clusters else {})

    def _record_feature(self, plan: DrafterRecorder, taps: Buffer) -> None:
        """It reads only the state that gave the latest token, so prompts still skip the target's shared layers."""
        plan.keep(taps, wanted_only=True)

    def _record_body(self, plan: DrafterRecorder) -> None:
        plan.cache_format, size = plan.target.cache_format, self.spec.target_hidden
        joined = Buffer("joined", 2 * size)
        plan.copy(plan.embed(Buffer("embedded", size), scale=plan.target.model.embedding_scale), joined)
        plan.copy(plan.recall(), View(joined, size))
        plan.linear("pre_projection", joined, plan.residual)
        for index in range(len(plan.model.layers)):
            record_layer(plan, index, plan.residual)
        plan.feed_back(plan.linear("post_projection", plan.norm("norm", plan.residual, plan.output), plan.feature))

    def _record_centroids(self, plan: DrafterRecorder) -> None:
        plan.linear("masked_embedding.centroids", plan.output, Buffer("scores", self.spec.clusters), exact=True)

    def _rows_to_score(self, outputs: np.ndarray, windows: Sequence[Window]) -> list[np.ndarray | None]:
        if not (clusters := self.spec.clusters):
            return super()._rows_to_score(outputs, windows)
        size, count = self.spec.draft_vocab_size // clusters, self.spec.chosen_clusters
        best = self._multiply("centroids", outputs, clusters).argpartition(-count)[:, -count:]
        return [(own[:, None] * size + np.arange(size)).ravel() for own in best]

    def _scored_share(self) -> float:
        return self.spec.chosen_clusters / self.spec.clusters if self.spec.clusters else super()._scored_share()

    def _position(self, slot: int, anchor: int) -> int:
        return anchor


class NativeDFlash(NativeDrafter):
    spec: DFlash

    def draft_blocks(self, windows: Sequence[Window], drafts: Sequence[int]) -> Blocks:
        self._check_blocks(windows, drafts)
        spec, hidden = self.spec, np.zeros((len(windows), max(drafts), self._output.width), np.float32)
        with self._reading(windows):
            self._read([window._replace(wanted=0) for window in windows])
            for count in set(drafts):  # the blocks of a pass have one width
                width, lanes = count + (not spec.from_anchor), [at for at, own in enumerate(drafts) if own == count]
                for first in range(0, len(lanes), MAX_TOKENS // width):
                    some = lanes[first : first + MAX_TOKENS // width]
                    hidden[some, :count] = self._run_blocks([windows[at] for at in some], width)[:, -count:]
            return Blocks(self._score(windows, hidden), torch.from_numpy(hidden))

    def _run_blocks(self, windows: Sequence[Window], width: int) -> np.ndarray:
        body, masks = self._programs["body"], [self.spec.mask_token] * (width - 1)
        tokens = [
            (token, window.row, slot, slot, 0, window.end - 1)
            for window in windows
            for slot, token in enumerate([window.tokens[-1], *masks], window.end - 1)
        ]
        body.replay(self._loan.library, tokens, len(tokens), width)
        return body.vectors(self._output)[: len(tokens)].reshape(len(windows), width, -1)

    def _parts(self) -> dict[str, Callable[[DrafterRecorder], object]]:
        return {"context": self._record_context, "body": self._record_body, "head": self._record_head}

    def _record_feature(self, plan: DrafterRecorder, taps: Buffer) -> None:
        plan.keep(plan.fc(taps))

    def _record_context(self, plan: DrafterRecorder) -> None:
        x = plan.norm("hidden_norm", plan.recall())
        for index, layer in enumerate(plan.model.layers):
            at, mixer = plan.prefix(index), layer.mixer
            assert isinstance(mixer, Attention) and mixer.rope
            size, heads, rope = mixer.head_size, mixer.kv_heads, mixer.rope
            both = Buffer("keys and values", 2 * heads * size)
            parts = [Part(at + name, (heads * size, x.width)) for name in mixer.qkv[1:]]
            plan.project(parts, x, both, bias=mixer.qkv_bias)
            plan.normalize(both, both, size, plan.gains(at + mixer.qk_norms[1], size), heads=heads)
            plan.emit(Kind.ROPE, out=both, weights=rope, heads=heads, inputs=size, outputs=rope.size, span=rope.span)
            cache = KeysAndValues(at, heads, size, 0, plan.cache_format)
            plan.emit(Kind.STORE, other=both, cache=cache, kv_heads=heads, inputs=size, format=cache.format)

    def _record_body(self, plan: DrafterRecorder) -> None:
        residual = plan.embed(plan.residual, scale=self.spec.embedding_scale)
        for index, layer in enumerate(plan.model.layers):
            if self.spec.convolution is None:
                record_layer(plan, index, residual)
                continue
            at, around = plan.prefix(index), partial(_convolved, plan, self.spec.convolution)
            around(f"{at}input_layernorm", f"{at}attention_conv", partial(mix, plan, layer.mixer, index))
            mlp = partial(feed_forward, plan, layer.feed_forward, at, residual=residual)
            around(f"{at}post_attention_layernorm", f"{at}mlp_conv", mlp)
        plan.norm("norm", residual, plan.output)

    def _record_head(self, plan: DrafterRecorder) -> None:
        """The scale comes before the cap, and the kernel applies it last."""
        scale, cap = self.spec.logit_scale, self.spec.logit_cap
        capping: dict[str, Any] = {"activation": Activation.SOFTCAP, "cap": cap / scale} if cap else {}
        plan.score(scale=scale, **capping)


def _convolved(
    plan: DrafterRecorder, sizes: BlockConvolution, norm: str, module: str, part: Callable[..., object]
) -> None:
    """Adds a part's result to the residual, with a convolution before the part and another after it."""
    width, shifts_each = plan.model.hidden, sizes.taps * plan.model.hidden // sizes.group
    x, before, after = plan.norm(norm, plan.residual), Buffer("convolved", width), Buffer("branch", width)
    shifts = plan.linear(f"{module}.kernel_projection", x, Buffer("shifts", 2 * shifts_each))

    def convolve(side: int, source: Buffer, out: Buffer, combine: Combine) -> None:
        taps = [Part(f"{module}.base_kernel", (2, sizes.taps, width), pick=(side, tap)) for tap in range(sizes.taps)]
        numbers = {"weights": plan.tensors.vector(taps), "inputs": width, "window": sizes.taps, "span": sizes.group}
        plan.emit(Kind.CONVOLVE_BLOCK, source, out, View(shifts, side * shifts_each), combine=combine, **numbers)

    convolve(0, x, before, Combine.SET)
    part(before, out=after)
    convolve(1, after, plan.residual, Combine.ADD)


class NativePard(NativeDrafter):
    """Its tokens stay at their own slots, where no plan could recall their features. So those are handed in."""

    spec: Pard

    def draft_blocks(self, windows: Sequence[Window], drafts: Sequence[int]) -> Blocks:
        self._check_blocks(windows, drafts)
        masked = [
            window._replace(tokens=window.tokens + [self.spec.mask_token] * (count - 1), wanted=count, drafts=count - 1)
            for window, count in zip(windows, drafts, strict=True)
        ]
        hidden = np.zeros((len(windows), max(drafts), self._output.width), np.float32)
        with self._reading(windows):
            hidden[np.arange(max(drafts)) < np.array(drafts)[:, None]] = self._read(masked)
            return Blocks(self._score(windows, hidden), torch.from_numpy(hidden))

    def _record_feature(self, plan: DrafterRecorder, taps: Buffer) -> None:
        plan.keep(plan.fc(taps, scale=self.spec.feature_scale))
        bias = plan.tensors.read(plan.vector("fc.bias", plan.feature.width)) if plan.tensors.has("fc.bias") else None
        self._first_feature = 0 if bias is None else self.spec.feature_scale * bias.numpy()

    def _record_body(self, plan: DrafterRecorder) -> None:
        plan.embed(plan.residual, combine=Combine.ADD if self.spec.taps else Combine.SET)
        for index in range(len(plan.model.layers)):
            record_layer(plan, index, plan.residual)
        plan.norm("norm", plan.residual, plan.output)

    def _tokens(self, window: Window) -> Iterator[tuple[bool, Token]]:
        for slot, token in enumerate(window.tokens, window.start):
            yield slot >= window.end - window.wanted, (token, window.row, slot, slot, 0, min(slot, window.kept - 1))

    def _replay(self, program: Program, tokens: Sequence[Token], wanted: int) -> None:
        if self.spec.taps:
            features = self.target.features(self.spec.feature_size)
            inputs = program.vectors(Buffer("residual", self.spec.feature_size))
            for at, (_, row, *_, anchor) in enumerate(tokens):
                inputs[at] = features[row, anchor - 1] if anchor else self._first_feature
        super()._replay(program, tokens, wanted)


KINDS: dict[type[DrafterSpec], type[NativeDrafter]] = {
    Mtp: NativeMtp,
    Qwen4Mtp: NativeQwen4Mtp,
    Eagle3: NativeEagle3,
    Gemma4Assistant: NativeGemma4,
    DFlash: NativeDFlash,
    Pard: NativePard,
}
