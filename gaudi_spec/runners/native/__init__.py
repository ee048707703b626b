"""The CPU runner: Python records a model's forward pass once, and C kernels replay it."""

from gaudi_spec.runners.native.bandwidth import fastest_reader
from gaudi_spec.runners.native.loading import FASTEST_ASSISTANT, check, from_model, load

__all__ = ["FASTEST_ASSISTANT", "check", "fastest_reader", "from_model", "load"]
