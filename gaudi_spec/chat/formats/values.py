"""The grammar of the values that a tool's schema allows. llguidance's own would hold an object's keys to one order."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from gaudi_spec.chat.formats.literals import RAW_QUOTE
from gaudi_spec.chat.formats.schemas import KINDS, Arguments
from gaudi_spec.chat.lark import Lark, either, quoted
from gaudi_spec.chat.options import Json

COMMA, COLON = "/, ?/", "/: ?/"
_OBJECT = ("properties", "required", "additionalProperties")
_ARRAY = ("items", "minItems", "maxItems")


class Values:
    """In JSON."""

    _comma, _colon = COMMA, COLON
    _any_key = r'/"([^"\\\x00-\x1f]|\\["\\nt])*"/'
    _reads_json = True

    def __init__(self, lark: Lark, arguments: Arguments) -> None:
        self._lark, self._arguments = lark, arguments
        self._rules: dict[str, str] = {}  # by schema, so that one that refers to itself ends

    def arguments(self) -> str:
        return either(*map(self.of_one_type, self._arguments.objects()))

    def of(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = name = self._lark.declare()
            self._lark.define(name, either(*map(self.of_one_type, self._arguments.alternatives(schema))))
        return self._rules[key]

    def of_one_type(self, schema: Json) -> str:
        kind = schema["type"]
        if kind not in ("object", "array"):
            return self._scalar(schema)
        if "const" in schema:
            return self._constant(schema["const"])
        if self._reads_json and self._arguments.unenforced(schema, *_OBJECT, *_ARRAY):
            return self._arguments.as_json(self._lark, schema)
        if kind == "array":
            return self._array(schema)
        pairs = self.members(schema, self._key, self._any_key, self._pair, self._comma)
        return self._lark.rule(f'"{{" {pairs} "}}"')

    def members(
        self, schema: Json, key: Callable[[str], str], any_key: str, pair: Callable[[str, Any], str], separator: str
    ) -> str:
        """An object's pairs, in any order. `key` gives a name's terminal, and `pair` a key with its value."""
        self._arguments.check(schema, *_OBJECT)
        others = {} if "patternProperties" in schema else schema.get("additionalProperties", {})
        required = dict.fromkeys(schema.get("required", ()))
        listed = {name: others or {} for name in required} | schema.get("properties", {})
        pairs = {name: pair(key(name), part) for name, part in listed.items() if part is not False}
        unlisted = f"{any_key} & ~({' | '.join(map(key, listed))})" if listed else any_key
        return self._lark.any_order(
            [pairs[name] for name in required],
            [pairs[name] for name in pairs if name not in required],
            None if others is False else pair(self._lark.terminal(unlisted), others),
            separator,
        )

    def _key(self, name: str) -> str:
        return quoted(quoted(name))

    def _pair(self, key: str, schema: Any) -> str:
        return f"{key} {self._colon} {self.of(schema)}"

    def _scalar(self, schema: Json) -> str:
        if "const" in schema:
            return quoted(quoted(schema["const"]))
        return self._arguments.as_json(self._lark, schema)

    def _constant(self, value: Any) -> str:
        if KINDS[type(value)] == "array":
            return '"[" ' + f" {self._comma} ".join(self.of({"const": item}) for item in value) + ' "]"'
        properties = {key: {"const": one} for key, one in value.items()}
        return self.of({"properties": properties, "required": list(value), "additionalProperties": False})

    def _array(self, schema: Json) -> str:
        self._arguments.check(schema, *_ARRAY)
        item = self.of(None if "prefixItems" in schema else schema.get("items"))
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        count = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        others = "" if most == 1 else f"({self._comma} {item}){count}"
        return self._lark.rule(f'"[" ({item} {others}){"" if least else "?"} "]"')


class PythonValues(Values):
    """Keyword arguments. Models write their values in Python or in JSON."""

    def arguments(self) -> str:
        def pair(key: str, schema: Any) -> str:
            return f'{key} "=" {self.of(schema)}'

        every = (self.members(one, quoted, r"/[A-Za-z_]\w*/", pair, COMMA) for one in self._arguments.objects())
        return either(*(f'"(" {pairs} ")"' for pairs in every))

    def _key(self, name: str) -> str:
        return either(quoted(quoted(name)), quoted(repr(name)))

    def _scalar(self, schema: Json) -> str:
        python = {"boolean": '"True" | "False"', "null": '"None"'}.get(schema["type"])
        if "const" in schema:
            python = quoted(repr(schema["const"]))
        elif schema["type"] == "string" and schema.keys().isdisjoint(("minLength", "maxLength", "pattern", "format")):
            python = r"/'([^'\\\n]|\\['\\nrt])*'/"
        return either(super()._scalar(schema), python)


class GemmaValues(Values):
    """JSON but for bare keys, and strings between two tokens with nothing escaped."""

    _comma, _colon = '","', '":"'
    _any_key = r"""/([^\s\[\](){},:="'<]|\[\w*\])+( [^\s\[\](){},:="'<]+)*/"""
    _reads_json = False

    def _key(self, name: str) -> str:
        return quoted(name)

    def _scalar(self, schema: Json) -> str:
        if schema["type"] != "string":
            return super()._scalar(schema)
        text = self._arguments.raw_string(self._lark, schema)
        return f"{self._lark.literal(RAW_QUOTE)} {self._lark.until(RAW_QUOTE, text)}"
