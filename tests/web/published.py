"""Checks what was sent against the types that OpenAI and Anthropic generate from their published schemas."""

import json

from pydantic import BaseModel, TypeAdapter

# Beyond the schemas, and named as other servers name them.
ADDED = {"reasoning_content"}


def validated(kind, sent):
    """The clients themselves parse leniently, and take any field."""
    parsed = TypeAdapter(kind).validate_json(json.dumps(sent), strict=True)
    assert set(_extra_fields(parsed)) <= ADDED
    return parsed


def events(body):
    """The chunks of a stream. An event's name, where it has one, is its chunk's type."""
    chunks = []
    for event in body.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in event.split("\n"))
        chunks.append(json.loads(fields["data"]))
        assert fields.get("event") == chunks[-1].get("type")
    return chunks


def _extra_fields(value):
    if isinstance(value, BaseModel):
        yield from value.model_extra or ()
        value = list(vars(value).values())
    for item in value if isinstance(value, list) else ():
        yield from _extra_fields(item)
