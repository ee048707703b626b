"""Prompts from files and datasets. Nothing here imports torch."""

from gaudi_spec.workloads.prompt_file import open_rows
from gaudi_spec.workloads.prompt_set import Prompt

__all__ = ["Prompt", "open_rows"]
