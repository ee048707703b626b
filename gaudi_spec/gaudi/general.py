"""The general runner on a card. Its shapes change at every step, so it is neither captured nor compiled."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.gaudi import software
from gaudi_spec.gaudi.placing import adopt_device, open_device, place
from gaudi_spec.gaudi.quant_config import measuring
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.general.backend import GeneralBackend
from gaudi_spec.runners.general.runner import GeneralRunner
from gaudi_spec.runners.torch.experts import fix_expert_shapes
from gaudi_spec.runners.torch.twin import twin

_log = logging.getLogger(__name__)


class GaudiGeneralBackend(GeneralBackend):
    def check(self, config: Any, options: LoadOptions, quantize: str) -> None:
        if software.uses_optimum():
            raise UnsupportedError("optimum-habana replaces the classes and the generate that it rests on.")
        if measuring(options.gaudi):
            raise UnsupportedError("its self-check's random tokens would spoil FP8 measurements.")
        super().check(config, replace(options, torch_compile=False), quantize)

    def load(
        self, checkpoint: Checkpoint, options: LoadOptions, quantize: str, *, assistant: bool = False
    ) -> GeneralRunner:
        open_device(options)
        model = place(checkpoint, options, optimized=False, assistant=assistant)
        return self.from_model(model, options, quantize, assistant=assistant)

    def from_model(self, model: Any, options: LoadOptions, quantize: str, *, assistant: bool = False) -> GeneralRunner:
        adopt_device()
        if options.torch_compile:
            _log.warning("--torch_compile is not used: the general runner changes its shapes at every step.")
        fix_expert_shapes(model := twin(model))  # an HPU has no grouped product, transformers' default for experts
        model.config.get_text_config()._experts_implementation = "eager"  # for the kinds that that leaves as they are
        return super().from_model(model, options, quantize, assistant=assistant)
