"""Our loop behind transformers' and optimum-habana's `model.generate`."""

from gaudi_spec.mixin.attach import adapt, from_engine
from gaudi_spec.mixin.generate import AssistedGenerationMixin

__all__ = ["AssistedGenerationMixin", "adapt", "from_engine"]
