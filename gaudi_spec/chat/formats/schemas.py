"""Reading a tool's JSON schema, whose references and unions may stand at any level."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from gaudi_spec.chat.formats.base import MALFORMED
from gaudi_spec.chat.lark import TEXT, Lark, quoted, regex
from gaudi_spec.chat.options import Json
from gaudi_spec.errors import InputError, require

KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"),
    *("$schema", "$id", "$comment", "$defs", "definitions", "type"),
}
_KEYWORDS = {  # each limits only values of these types
    ("object",): {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"},
    ("array",): {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    ("string",): {"minLength", "maxLength", "pattern", "format"},
    ("integer", "number"): {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_REGEX_ATOM = re.compile(r"\\.|\[(?:\\.|[^]\\])*\]|.", re.DOTALL)
_MOST_STEPS = 20_000  # unions and references can multiply without end


class Arguments:
    """The schema of one function's arguments."""

    def __init__(self, function: Json) -> None:
        self.name: str = function["name"]
        self.strict = bool(function.get("strict"))
        self.schema: Json = {"type": "object"} | function.get("parameters", {"properties": {}})
        self._steps = 0

    def objects(self) -> Iterable[Json]:
        """The alternatives for all the arguments together. A model that is made to call must not make up any."""
        for one in self.alternatives(self.schema):
            yield {"additionalProperties": False} | one if "properties" in one else one

    @cached_property
    def cases(self) -> list[Json]:
        """The `objects`, to read a call by. A schema that cannot be read must not cost the call."""
        with suppress(*MALFORMED):
            return [one | {"properties": {**one.get("properties", {})}} for one in self.objects()]
        return []

    def names(self) -> set[str]:
        return {name for one in self.cases for name in one["properties"]}

    def choices(self, name: str, cases: list[Json]) -> list[Json]:
        """The `alternatives` for an argument in some of the `cases`."""
        with suppress(*MALFORMED):
            parts = [one["properties"][name] for one in cases if name in one["properties"]]
            for one in () if parts else cases:
                parts += filter(None, (*one.get("patternProperties", {}).values(), one.get("additionalProperties")))
            return [choice for part in parts or [{}] for choice in self.alternatives(part)]
        return [{"type": kind} for kind in KINDS.values()]

    def placed_at(self, pointer: str) -> Json:
        """The schema with its references right for a place inside another one."""
        return _rebased({key: value for key, value in self.schema.items() if key != "$id"}, pointer)

    def as_json(self, lark: Lark, part: Json) -> str:
        """An expression for a part of the schema, written as JSON."""
        part = {key: value for key, value in part.items() if key == "type" or key not in _ANNOTATIONS}
        if (rebased := _rebased(part, "/$defs/arguments")) != part:
            rebased["$defs"] = {"arguments": self.placed_at("/$defs/arguments")}
        return lark.json(rebased, strict=self.strict)

    def target(self, reference: str) -> Any:
        require(
            reference == "#" or reference.startswith("#/"),
            f"The schema of {self.name} refers to {reference:.100}. Give a path in the schema, as in #/$defs/name.",
        )
        found: Any = self.schema
        try:
            for step in unquote(reference).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            found = None
        require(found is not None, f"The schema of {self.name} lacks {reference:.100}.")
        return found

    def alternatives(self, part: Any, path: tuple[str, ...] = ()) -> Iterable[Json]:
        """Schemas of one type each, or of one constant, of which a value must match one."""
        for one in self._resolved(part, path):
            if "const" in one or "enum" in one:
                kinds = _types(one)
                for value in [one["const"]] if "const" in one else one["enum"]:
                    if KINDS[type(value)] in kinds or (KINDS[type(value)] == "integer" and "number" in kinds):
                        yield {"type": KINDS[type(value)], "const": value}
                continue
            for kind in ["object"] if "properties" in one and "type" not in one else _types(one):
                foreign = {key for kinds, keys in _KEYWORDS.items() if kind not in kinds for key in keys}
                yield {key: value for key, value in one.items() if key not in foreign} | {"type": kind}

    def _resolved(self, part: Any, path: tuple[str, ...]) -> Iterable[Json]:
        """Without references and unions at the top. `path` has the references on the way, which may form a cycle."""
        self._steps += 1
        require(self._steps < _MOST_STEPS, f"The schema of {self.name} has too many alternatives. Simplify it.")
        part = part if isinstance(part, dict) else {}
        key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in part), None)
        if key is None:
            yield _with_prefix_items(part)
            return
        rest, given = {name: value for name, value in part.items() if name != key}, part[key]
        if key == "$ref":
            branches, inner = [] if given in path else [self.target(given)], (*path, given)
        elif key == "allOf":
            branches, inner, rest = given[:1], path, rest | ({"allOf": given[1:]} if given[1:] else {})
        else:
            branches, inner = [branch for branch in given if branch is not False], path
        for branch in branches:
            for first in self._resolved(branch, inner):
                yield from (self._both(first, second) for second in self._resolved(rest, path))

    def _both(self, first: Json, second: Json) -> Json:
        merged = first | second
        for key in first.keys() & second.keys():
            a, b = first[key], second[key]
            if key == "type":
                whole = ["integer"] if "number" in _types(first) + _types(second) else []
                both = [[*kinds, *whole] if "number" in kinds else kinds for kinds in (_types(first), _types(second))]
                merged[key] = list(dict.fromkeys(kind for kind in both[0] if kind in both[1]))
            elif key == "properties":
                merged[key] = a | b | {name: {"allOf": [a[name], b[name]]} for name in a if name in b}
            elif key == "required":
                merged[key] = [*a, *b]
            elif key == "enum":
                merged[key] = [value for value in a if value in b]
            elif key.startswith(("min", "max")):
                merged[key] = max(a, b) if key.startswith("min") else min(a, b)
            elif a != b:
                self.check({key: a})
        return merged

    def raw_string(self, lark: Lark, part: Json) -> str:
        """A terminal for a string that is written without quotes or escapes."""
        if "const" in part:
            return lark.terminal(quoted(part["const"]))
        self.check(part, "minLength", "maxLength", "pattern")
        conditions = [TEXT]
        if "minLength" in part or "maxLength" in part:
            conditions = [f"/(?s:.{{{int(part.get('minLength', 0))},{part.get('maxLength', '')}}})/"]
        if "pattern" in part:
            conditions.append(_anywhere(part["pattern"]))
        return lark.terminal(" & ".join(conditions))

    def unenforced(self, part: Json, *enforced: str) -> list[str]:
        """The other keywords that limit a value, if the tool is strict."""
        return sorted(part.keys() - _ANNOTATIONS - set(enforced)) if self.strict else []

    def check(self, part: Json, *enforced: str) -> None:
        if others := self.unenforced(part, *enforced):
            raise InputError(
                f"The tool {self.name} is strict, but {others[0]:.40} cannot be enforced in this model's calls. "
                "Drop that keyword, or strict."
            )


def _types(part: Json) -> list[str]:
    kinds = part.get("type", list(KINDS.values()))
    return [kinds] if isinstance(kinds, str) else list(kinds)


def _with_prefix_items(part: Json) -> Json:
    """Older drafts, which Zod writes, have a tuple's schemas as a list of `items`."""
    if not isinstance(part.get("items"), list):
        return part
    rest = {key: value for key, value in part.items() if key != "additionalItems"}
    return rest | {"prefixItems": part["items"], "items": part.get("additionalItems", {})}


def _anywhere(pattern: str) -> str:
    """JSON Schema looks for a pattern anywhere in a string, and llguidance matches all of it."""
    flags = found[0] if (found := re.match(r"\(\?[a-z]+\)", pattern)) else ""
    branches: list[list[str]] = [[]]
    depth = 0
    for atom in _REGEX_ATOM.findall(pattern.removeprefix(flags)):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)

    def whole(atoms: list[str]) -> str:
        starts, ends = atoms[:1] == ["^"], atoms[-1:] == ["$"]
        before, after = ("" if anchored else "(?s:.*)" for anchored in (starts, ends))
        return f"{before}(?:{''.join(atoms[starts : len(atoms) - ends])}){after}"

    return regex(flags + "|".join(map(whole, branches)))


def _rebased(schema: Any, pointer: str) -> Any:
    if isinstance(schema, list):
        return [_rebased(item, pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: f"#{pointer}{value[1:]}" if key == "$ref" and str(value).startswith("#") else _rebased(value, pointer)
        for key, value in schema.items()
    }
