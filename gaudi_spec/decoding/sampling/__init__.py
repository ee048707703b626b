"""Chooses tokens from logits, on the host or on the runner's device."""
