"""The CPU runner: Python records a model's forward pass once, and C kernels replay it."""

from gaudi_spec.runners.native.bandwidth import fastest_reader

__all__ = ["fastest_reader"]
