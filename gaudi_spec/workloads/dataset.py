"""Prompts from the datasets library."""

from __future__ import annotations

import logging
from itertools import islice
from typing import Any

from gaudi_spec.errors import InputError, first_line, require
from gaudi_spec.host.extras import require_extra
from gaudi_spec.workloads import fields
from gaudi_spec.workloads.prompt_set import PromptSet

logger = logging.getLogger(__name__)

_SPLITS = ("test", "validation", "train")  # in order of preference


def read_dataset(
    name: str,
    column: str | None = None,
    *,
    config: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    token: str | None = None,
) -> PromptSet:
    """The prompts of a Hub dataset or of a folder of data files, in their own order."""
    splits = _load(name, config, token)
    split = split or next(choice for choice in (*_SPLITS, *splits) if choice in splits)
    require(split in splits, f"{name} has no split {split!r}. It has {fields.listing(splits)}.")
    rows = splits[split]
    require(len(rows), f"There are no prompts in the {split} split of {name}.")
    field = _choose_column(rows, column, name)
    logger.info("The prompts are in the column %r of the %s split; --column_name picks another.", field, split)
    numbered = enumerate(islice(rows.select_columns([field]), limit), 1)
    return PromptSet(fields.to_prompt(row[field], f"{name}, row {number}", field) for number, row in numbered)


def _load(name: str, config: str | None, token: str | None) -> Any:
    require_extra("datasets", "--dataset_name", "datasets")
    import datasets

    try:
        return datasets.load_dataset(name, config, token=token)
    except Exception as error:  # each builder and file system raises its own kinds
        remedy = (
            "Choose one with --dataset_config."
            if "config" in str(error).lower()
            else "Check the name and the network, pass --token if it is private, or give one file as --prompt_file."
        )
        choices = [line for line in str(error).splitlines()[1:2] if "available configs" in line]
        raise InputError(" ".join([f"Cannot load the dataset {name}:", first_line(error), *choices, remedy])) from None


def _choose_column(rows: Any, column: str | None, name: str) -> str:
    if column is None and not fields.candidates(rows.column_names):
        kinds = {key: getattr(feature, "dtype", None) for key, feature in rows.features.items()}
        column = next((key for key, kind in kinds.items() if kind in ("string", "large_string")), None)  # as upstream
    return fields.choose_field(rows.column_names, column, name)
