"""Checkpoints, the Hub, and the facts that a config gives."""
