"""What optimum-habana has done to this process. It is looked up, never imported: that takes a Gaudi's software."""

import sys
from typing import Any

import transformers


def generation_module() -> Any:
    """The module that defines `GaudiGenerationMixin`, or None if nothing has imported it."""
    return sys.modules.get("optimum.habana.transformers.generation.utils")


def is_patched() -> bool:
    """Whether `adapt_transformers_to_gaudi()` has run. optimum-habana's `generate` does not work without it."""
    module = generation_module()
    return module is not None and transformers.GenerationMixin.generate is module.GaudiGenerationMixin.generate
