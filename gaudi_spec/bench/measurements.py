"""What a projection reads: one line of JSON, which is a pair's record or a line of a doctor's report."""

from __future__ import annotations

import json
from typing import Any

from gaudi_spec.errors import InputError, require
from gaudi_spec.host.files import user_path

FORMAT_VERSION = 1
TOPIC = "Measurements"
_MOST_BYTES = 64 << 20


def read_measurements(name: str) -> dict[str, Any]:
    """It has a `record`, a card's `timings`, or both."""
    try:
        with user_path(name).open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    remedy = "Give the whole report of a gaudi-spec doctor that ran to its end on a Gaudi, or a pair's record."
    require(len(data) <= _MOST_BYTES, f"{name} is too large. {remedy}")
    text = data.decode(json.detect_encoding(data), "replace")
    try:
        found, _ = json.JSONDecoder().raw_decode(text, text.index("{", max(text.rfind(TOPIC), 0)))
        version = found["format_version"]
    except (ValueError, KeyError, RecursionError):
        raise InputError(f"{name} holds no measurements. {remedy}") from None
    require(version == FORMAT_VERSION, f"{name} has format {version}. Update gaudi-spec to read it.")
    return found
