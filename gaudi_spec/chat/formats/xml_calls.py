"""The calls of Qwen3.5 and Qwen3-Coder: a tag for each argument, whose type only the tool's schema tells."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from gaudi_spec.chat.formats.base import JSON, Call
from gaudi_spec.chat.formats.schemas import KINDS, Arguments
from gaudi_spec.chat.formats.tagged import CallFormat
from gaudi_spec.chat.lark import Lark, either, quoted
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import ChatOptions, Json

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*)", re.DOTALL)
_END = "</parameter>"
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the template writes earlier calls


class XmlCalls(CallFormat):
    """<tool_call><function=f><parameter=x>1</parameter></function></tool_call>, with each tag on a line."""

    opening, closing = "<tool_call>", "</tool_call>"

    def read(self, body: str, markers: Markers, functions: Mapping[str, Json]) -> Iterable[Call]:
        call = _FUNCTION.fullmatch(markers.spelled(body).strip())
        if not call or call[1] not in functions:
            raise ValueError("not a call")
        arguments, values = Arguments(functions[call[1]]), {}
        *written, rest = call[2].split(_END)
        for parameter in map(_PARAMETER.fullmatch, written):
            if not parameter:
                raise ValueError("not an argument")
            schema = arguments.schema.get("properties", {}).get(parameter[1])
            kinds = {one["type"] for one in arguments.alternatives(schema)}
            values[parameter[1]] = _typed(parameter[2].removesuffix("\n"), kinds)
        if rest.strip():
            raise ValueError("an argument is not closed")
        yield call[1], values

    def body(self, lark: Lark, options: ChatOptions) -> str:
        return either(*(lark.rule(_call(lark, Arguments(function))) for function in options.functions.values()))


def _typed(text: str, kinds: set[str]) -> Any:
    with suppress(ValueError):
        value = JSON.decode(_PYTHON.get(text.strip(), text))
        kind = KINDS[type(value)]
        if "string" not in kinds or (kind != "string" and (kind in kinds or (kind == "integer" and "number" in kinds))):
            return value
    return text


def _call(lark: Lark, arguments: Arguments) -> str:
    schema = arguments.schema
    required = schema.get("required", ())
    parts = [quoted(f"\n<function={arguments.name}>\n")]
    for name, part in arguments.properties(schema).items():
        value = either(*(_value(lark, arguments, one) for one in arguments.alternatives(part)))
        opening = quoted(f"<parameter={name}>\n")
        parts.append(rf'({opening} {value} "\n"){"" if name in required else "?"}')
    return " ".join([*parts, quoted("</function>\n")])


def _value(lark: Lark, arguments: Arguments, part: Json) -> str:
    """With its closing tag."""
    if part["type"] == "string":
        return lark.until(_END, rf'{arguments.raw_string(lark, part)} "\n"')
    return rf'{arguments.as_json(lark, part)} "\n{_END}"'
