"""Prompts from files and datasets. Nothing here imports torch."""
