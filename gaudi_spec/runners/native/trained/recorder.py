"""The steps that trained drafters' plans have, beside those that targets are made of."""

from __future__ import annotations

from typing import Any

from gaudi_spec.models.trained.spec import DrafterSpec
from gaudi_spec.runners.native.abi import Kind
from gaudi_spec.runners.native.architecture import Architecture
from gaudi_spec.runners.native.recorder import Buffer, Recorder, View
from gaudi_spec.runners.native.tensors import Part, Tensors, Weight
from gaudi_spec.runners.native.trained.target import Loan, features_cache


class DrafterRecorder(Recorder):
    def __init__(self, model: Architecture, tensors: Tensors, quantize: str, spec: DrafterSpec, target: Loan) -> None:
        super().__init__(model, tensors, quantize)
        self.spec, self.target = spec, target
        self.residual, self.output = Buffer("residual", model.hidden), Buffer("output", model.hidden)
        self.feature = Buffer("feature", spec.feature_size)
        self.features = features_cache(spec.feature_size)

    def embed(self, out: Buffer, **numbers: Any) -> Buffer:
        table = self._table("embed_tokens.weight", (self.target.model.vocab_size, out.width), self.target.embedding)
        self.look_up(Kind.EMBED, table, out, **numbers)
        return out

    def score(self, **numbers: Any) -> None:
        name = "embed_tokens.weight" if self.spec.tied else "lm_head.weight"
        head = self._table(name, (self.spec.draft_vocab_size, self.model.hidden), self.target.head)
        self.matmul(head, None, self.output, Buffer("scores", head.outputs), **numbers)

    def fc(self, taps: Buffer, **numbers: Any) -> Buffer:
        return self.linear("fc", taps, self.feature, bias=self.tensors.has("fc.bias"), **numbers)

    def joined(self, *normed: tuple[str, Buffer]) -> Buffer:
        """Buffers of one width side by side, each through its norm."""
        size = normed[0][1].width
        joined = Buffer("joined", len(normed) * size)
        for place, (module, x) in enumerate(normed):
            self.normalize(x, View(joined, place * size), size, self.gains(module, size))
        return joined

    def keep(self, x: Buffer, **numbers: Any) -> None:
        self.emit(Kind.KEEP, x, cache=self.features, inputs=x.width, **numbers)

    def recall(self) -> Buffer:
        self.emit(Kind.RECALL, out=self.feature, cache=self.features, inputs=self.feature.width)
        return self.feature

    def feed_back(self, x: Buffer) -> None:
        """It stands in for the feature of the next slot, which the target has yet to read."""
        self.keep(x, span=1, wanted_only=True)

    def _table(self, name: str, shape: tuple[int, int], lent: Weight) -> Weight:
        if not self.tensors.has(name) and (lent.outputs, lent.inputs) == shape:
            return lent
        return self.tensors.matrix([Part(name, shape)], self.table_format)
