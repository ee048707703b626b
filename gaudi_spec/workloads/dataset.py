"""Prompts from the datasets library."""

from __future__ import annotations

import logging
from itertools import islice
from typing import Any

from gaudi_spec.errors import InputError, first_line, require
from gaudi_spec.host.extras import require_extra
from gaudi_spec.workloads import fields
from gaudi_spec.workloads.prompt_set import PromptSet
from gaudi_spec.workloads.records import RecordReader, has_known_layout
from gaudi_spec.workloads.rules import Rules
from gaudi_spec.workloads.template import Template

logger = logging.getLogger(__name__)

_SPLITS = ("test", "validation", "train")  # in order of preference
_MEDIA = ("Audio", "Image", "Pdf", "Video")


def read_dataset(
    name: str,
    column: str | None = None,
    *,
    config: str | None = None,
    split: str | None = None,
    template: Template | None = None,
    limit: int | None = None,
    rules: Rules = Rules.CURRENT,
    token: str | None = None,
) -> PromptSet:
    """The prompts of a Hub dataset or of a folder of data files, in their own order."""
    splits = _load(name, config, token)
    split = split or next(choice for choice in (*_SPLITS, *splits) if choice in splits)
    require(split in splits, f"{name} has no split {split!r}. It has {fields.listing(splits)}.")
    rows = splits[split]
    require(len(rows), f"There are no prompts in the {split} split of {name}.")
    logger.info("The prompts are from the %s split; --dataset_split picks another.", split)
    # Pictures and sounds would be decoded for nothing. Their names stay, so that the log says that they are left out.
    media = dict.fromkeys(key for key, feature in rows.features.items() if type(feature).__name__ in _MEDIA)
    rows = rows.remove_columns(list(media))
    require(rows.column_names, f"{name} has no text, only {fields.listing(media)}. Choose another dataset.")
    column = template.column if template else column or _first_text_column(rows)
    with RecordReader(column, template, rules) as reader:
        numbered = enumerate(islice(rows, limit), 1)
        return PromptSet(reader.row(row | media, f"{name}, row {number}") for number, row in numbered)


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


def _first_text_column(rows: Any) -> str | None:
    """Upstream's choice, for a dataset of no known layout."""
    if has_known_layout(rows[0]):
        return None
    kinds = {key: getattr(feature, "dtype", None) for key, feature in rows.features.items()}
    return next((key for key, kind in kinds.items() if kind in ("string", "large_string")), None)
