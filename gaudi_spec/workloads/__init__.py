"""Prompts from files and datasets, and the record of their answers. Nothing here imports torch."""

from gaudi_spec.workloads.dataset import read_dataset
from gaudi_spec.workloads.prompt_file import read_prompt_file, read_records
from gaudi_spec.workloads.prompt_set import Prompt, PromptSet

__all__ = ["Prompt", "PromptSet", "read_dataset", "read_prompt_file", "read_records"]
