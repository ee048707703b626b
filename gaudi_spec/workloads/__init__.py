"""Prompts from files and datasets. Nothing here imports torch."""

from gaudi_spec.workloads.dataset import read_dataset
from gaudi_spec.workloads.prompt_file import open_rows, read_prompt_file
from gaudi_spec.workloads.prompt_set import Prompt, PromptSet, Row
from gaudi_spec.workloads.rules import Rules

__all__ = ["Prompt", "PromptSet", "Row", "Rules", "open_rows", "read_dataset", "read_prompt_file"]
