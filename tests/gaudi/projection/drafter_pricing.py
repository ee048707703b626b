"""Tiny trained drafters that are charged for as real ones, and that follow a record, as in pricing.py."""

import contextlib
from pathlib import Path
from unittest import mock

import torch
import transformers
from habana_frameworks import meter
from habana_frameworks.clock import clock, prices

from gaudi_spec.runners.torch.trained.block import BlockStep
from gaudi_spec.runners.torch.trained.layers import DrafterLayer
from gaudi_spec.runners.torch.trained.runner import TorchDrafter
from gaudi_spec.runners.torch.trained.step import DrafterStep
from tests.gaudi.pricing import CYCLE, VOCABULARY, Pricing, Size, product
from tests.support.random_drafters import random_drafter

# As those published for models of 8B: the size, whose vocabulary is that of the output layer, and the number of taps.
DRAFTERS = {
    "dflash": (Size(5, 4096, 12288, 1024, 128256), 5),
    "eagle3": (Size(1, 4096, 14336, 1024, 32000), 3),
    "pard": (Size(16, 2048, 8192, 512, 128256), 0),
}


class DrafterPricing(Pricing):
    @contextlib.contextmanager
    def drafting(self, kind, assistant):
        """The folder of a drafter of this kind, in the shape of the tiny `assistant`, that follows the record."""
        self._kind, (self._drafter, self._taps) = kind, DRAFTERS[kind]
        config = transformers.AutoConfig.from_pretrained(assistant)
        following = torch.zeros(VOCABULARY, dtype=torch.long)
        following[CYCLE] = torch.tensor(CYCLE[1:] + CYCLE[:1])
        self._logits = self._script.index_select(0, following.to("hpu"))  # by the last token
        self._following = self._logits.argmax(-1)
        with mock.patch.object(TorchDrafter, "step_bytes", self._drafter.bytes_a_card):
            taps = [0, 1, 1, 1, 1][: max(self._taps, 1)]
            yield random_drafter(Path(assistant) / kind, kind, config, taps=taps, block_size=16)

    def _before(self, module, arguments):
        super()._before(module, arguments)
        if isinstance(module, DrafterLayer):
            self.size, self._marked, meter.state.prepaid = self._drafter, False, True

    def _after(self, module, arguments, output):
        super()._after(module, arguments, output)
        if isinstance(module, DrafterLayer):
            meter.state.prepaid = False
            with clock:
                self._charge_layers(arguments[0], arguments[3])
        elif isinstance(module, torch.nn.Linear) and module.in_features > 2 * 64:  # `fc`, in the target's step
            meter.charge(product(self._taps * self._drafter.hidden**2, arguments[0].shape[:-1].numel()))
        elif isinstance(module, DrafterStep):
            return self._draft(isinstance(module, BlockStep), *arguments[:4])
        return None

    def _draft(self, blocks, tokens, slots, _, picks):
        size = self._drafter
        if self._kind == "dflash":  # the context's keys and values, at half a layer's fixed cost
            context = product(2 * size.hidden * size.keys, slots.numel()) + prices.layer / 2
            meter.charge(size.layers * context)
        elif self._kind == "eagle3":  # its queries, keys and values have twice the inputs
            meter.charge(product(size.hidden * (size.hidden + 2 * size.keys), slots.numel()))
        if blocks and len(picks) == 1:
            return None
        meter.state.prepaid = True
        drafts = [tokens.index_select(0, picks[: len(slots)] if blocks else picks)]
        for _ in range(len(picks) // len(drafts[0]) - 1):
            drafts.append(self._following.index_select(0, drafts[-1]))
        logits = self._logits.index_select(0, torch.stack(drafts, 1).reshape(-1))
        meter.state.prepaid = False
        return logits
