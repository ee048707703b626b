"""Reads the body of a request. A field is honoured, or cannot change the answer, or is refused, or is unknown."""

from __future__ import annotations

import logging
import re
import threading
from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic.alias_generators import to_snake
from pydantic_core import PydanticCustomError, from_json

from gaudi_spec.apis.errors import ApiError, invalid
from gaudi_spec.chat.messages import join_parts
from gaudi_spec.chat.options import PLAIN_NAME

logger = logging.getLogger(__name__)

Json = dict[str, Any]
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or a long list of bad items makes as many errors

_MOST_UNKNOWN = 32
# Each engine has names of its own for a constraint and for a picture. An answer without either would be a wrong one.
_NEVER_IGNORED = re.compile(
    r"(?:^|_)(?:schema|grammar|regex|regexp|[eg]?bnf|lark|guided|structured|structural|constraint|json|choice|format"
    r"|image|audio|video|media|modal|multimodal|attachment|file|nvext|sampling_params|extra_body)s?(?:_|$)"
)


class Object(BaseModel):
    """A null counts as a field left out."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    # Fields that cannot change the answer, whatever their value.
    harmless: ClassVar[set[str]] = set()
    # Fields that would change it and are not implemented, each with the values that ask for nothing.
    # A class takes one that it inherits here by declaring it.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def _respelled(cls, fields: Json) -> Json:
        """With the names that the class declares, for an API that has others too."""
        return fields

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = {field.alias or name for name, field in cls.model_fields.items()}
        given = {name: value for name, value in cls._respelled(fields).items() if value is not None}
        for name, value in given.items():
            if name in known:
                continue
            if name in cls.unsupported:
                if value not in cls.unsupported[name]:
                    raise PydanticCustomError("unsupported", "{name}", {"name": name})
            elif name not in cls.harmless:
                if value and _NEVER_IGNORED.search(to_snake(name[:100])):
                    raise PydanticCustomError("unsupported", "{name}", {"name": name})
                if info.context is not None:
                    info.context.append(name)
        return given


class Body(Object):
    model: str | None = None

    @classmethod
    def _respelled(cls, fields: Json) -> Json:
        """Python's clients merge `extra_body` into the body, and people copy it from there into plain JSON."""
        extra = fields.get("extra_body")
        return (
            {name: fields[name] for name in fields if name != "extra_body"} | extra
            if isinstance(extra, dict)
            else fields
        )


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    kinds = ("text", "input_text", "output_text", "reasoning_text")
    if not all(isinstance(part, dict) and part.get("type") in kinds for part in content):
        raise ValueError("Only parts that are text are supported")
    return join_parts([{"type": "text", "text": part.get("text")} for part in content])


Text = Annotated[str, BeforeValidator(_as_text)]  # it may come as a list of parts


def _checked_parts(content: Any) -> Any:
    if not (isinstance(content, str) or (isinstance(content, list) and all(isinstance(one, dict) for one in content))):
        raise ValueError("Give a text, or a list of parts")
    return content


Content = Annotated[Any, BeforeValidator(_checked_parts)]  # `read_messages` deals with the parts that are not text
_Kind = TypeVar("_Kind", bound=Body)


class BodyParser:
    """Logs the name of each unknown field once, and never its value."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def parse(self, kind: type[_Kind], content: bytes) -> _Kind:
        try:
            fields = from_json(content.removeprefix(BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON in UTF-8: {error}.", code="invalid_json") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
        unknown: list[str] = []
        try:
            body = kind.model_validate(fields, context=unknown)
        except ValidationError as error:
            raise _refusal(error.errors(include_url=False, include_input=False)[0]) from None
        self._log({name if PLAIN_NAME.fullmatch(name) else "(name not shown)" for name in unknown})
        return body

    def _log(self, names: set[str]) -> None:
        with self._lock:
            new = sorted(names - self._logged)[: _MOST_UNKNOWN - len(self._logged)]
            self._logged.update(new)
            full = len(self._logged) == _MOST_UNKNOWN
        if new:
            last = " No more of them will be logged." if full else ""
            logger.warning("Ignoring unknown fields in requests: %s.%s", ", ".join(new), last)


def _refusal(fault: Mapping[str, Any]) -> ApiError:
    unsupported = fault["type"] == "unsupported"
    steps = (*fault["loc"], fault["msg"]) if unsupported else fault["loc"]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    if unsupported:
        message = f"This server does not support {param}. Drop it."
        return ApiError(400, message, code="unsupported_parameter", param=param)
    if fault["type"] == "missing":
        return ApiError(400, f"{param} is missing.", code="missing_required_parameter", param=param)
    reason = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
    return invalid(param, f"{param}: {reason.removeprefix('Value error, ')}.")
