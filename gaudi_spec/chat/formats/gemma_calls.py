"""Gemma 4's calls: JSON but for bare keys, and strings between two tokens with nothing escaped."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from gaudi_spec.chat.formats.base import JSON, Call
from gaudi_spec.chat.formats.schemas import KINDS, Arguments
from gaudi_spec.chat.formats.tagged import CallFormat
from gaudi_spec.chat.lark import Lark, either, quoted
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import TOOL_NAME, ChatOptions, Json

_QUOTE = '<|"|>'
_CALL = re.compile(rf"call:({TOOL_NAME})(\{{.*\}})", re.DOTALL)


class GemmaCalls(CallFormat):
    """<|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>"""

    opening, closing = "<|tool_call>", "<tool_call|>"
    other_markers = (_QUOTE,)
    ends = ("<|tool_response>",)

    def read(self, body: str, markers: Markers, functions: Mapping[str, Json]) -> Iterable[Call]:
        def as_json(match: re.Match[str]) -> str:
            text = match["string"] if match["key"] is None else match["key"].strip()
            return match[0] if text is None else json.dumps(markers.spelled(text))

        if not (call := _CALL.fullmatch(body.strip())):
            raise ValueError("not a call")
        quote = re.escape(markers.seen(_QUOTE))
        key = rf'(?<=[{{,])(?P<key>(?:(?!{quote})[^{{}}\[\],:"])+)(?=:)'
        pieces = rf'{quote}(?P<string>.*?){quote}|"(?:\\.|[^"\\])*"|{key}'
        yield call[1], JSON.decode(re.sub(pieces, as_json, call[2], flags=re.DOTALL))

    def body(self, lark: Lark, options: ChatOptions) -> str:
        every = map(Arguments, options.functions.values())
        return either(*(f"{quoted(f'call:{one.name}')} {_Values(lark, one).of(one.schema)}" for one in every))


class _Values:
    """The rules for the values that one function's schema allows."""

    def __init__(self, lark: Lark, arguments: Arguments) -> None:
        self._lark, self._arguments = lark, arguments
        self._rules: dict[str, str] = {}  # by schema, so that one that refers to itself ends

    def of(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = name = self._lark.declare()
            self._lark.define(name, either(*map(self._of_one_type, self._arguments.alternatives(schema))))
        return self._rules[key]

    def _of_one_type(self, schema: Json) -> str:
        if schema["type"] == "string":
            text = self._arguments.raw_string(self._lark, schema)
            return f"{self._lark.literal(_QUOTE)} {self._lark.until(_QUOTE, text)}"
        if "const" in schema:
            return self._constant(schema["const"])
        if schema["type"] == "object":
            return self._object(schema)
        return self._array(schema) if schema["type"] == "array" else self._arguments.as_json(self._lark, schema)

    def _constant(self, value: Any) -> str:
        kind = KINDS[type(value)]
        if kind == "object":
            return self._object({"properties": {key: {"const": one} for key, one in value.items()}, "required": value})
        if kind == "array":
            return '"[" ' + ' "," '.join(self.of({"const": item}) for item in value) + ' "]"'
        return quoted(json.dumps(value))

    def _object(self, schema: Json) -> str:
        properties, others = self._arguments.properties(schema), schema.get("additionalProperties", True)
        if not properties and others is not False:
            pair = rf"/[\w.-]+:/ {self.of(others)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        # From the last key back: `later` is what may follow once a key is written, and `first` is where none is yet.
        first = later = '"}"'
        for name in sorted(properties, key=str.lower, reverse=True):  # the order that the template writes
            pair, optional = f"{quoted(f'{name}:')} {self.of(properties[name])}", name not in schema.get("required", ())
            first = self._lark.rule(either(f"{pair} {later}", first if optional else None))
            later = self._lark.rule(f'("," {pair}){"?" if optional else ""} {later}')
        return f'"{{" {first}'

    def _array(self, schema: Json) -> str:
        self._arguments.check(schema, "type", "items", "minItems", "maxItems")
        item, least, most = self.of(schema.get("items")), schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        others = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {others}){"" if least else "?"} "]"'
