"""A field's value as text."""

import base64
import datetime
import json
from typing import Any


def as_text(value: Any) -> str:
    if value is None or value != value:  # NaN is how pandas leaves a cell empty
        return ""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
