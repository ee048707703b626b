"""Weights that a checkpoint stores quantized, read a few rows at a time."""
