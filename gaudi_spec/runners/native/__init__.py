"""The CPU runner: Python records a model's forward pass once, and C kernels replay it."""
