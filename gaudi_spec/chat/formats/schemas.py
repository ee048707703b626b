"""Reading a tool's JSON schema, for formats that write its arguments one by one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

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
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$schema",
    "$comment",
    "$defs",
    "definitions",
}


class Arguments:
    """The schema of one function's arguments."""

    def __init__(self, function: Json) -> None:
        self.name: str = function["name"]
        self.strict = bool(function.get("strict"))
        self.schema: Json = {"type": "object"} | function.get("parameters", {"properties": {}})
        if "properties" in self.schema:  # a model that is made to call must not make up arguments
            self.schema.setdefault("additionalProperties", False)

    def placed_at(self, pointer: str) -> Json:
        """The schema with its references right for a place inside another one."""
        return _rebased(self.schema, pointer)

    def as_json(self, lark: Lark, part: Json) -> str:
        """An expression for a part of the schema, written as JSON."""
        if (rebased := _rebased(part, "/$defs/arguments")) != part:
            rebased["$defs"] = {"arguments": self.placed_at("/$defs/arguments")}
        return lark.json(rebased, strict=self.strict)

    def target(self, reference: str) -> Any:
        found: Any = self.schema
        try:
            for step in reference.split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            found = None
        require(reference.startswith("#") and found is not None, f"The schema of {self.name} lacks {reference:.100}.")
        return found

    def alternatives(self, part: Any, seen: set[str] | None = None) -> Iterable[Json]:
        """Schemas of one type each, or of one constant, of which a value must match one."""
        seen = set() if seen is None else seen  # references, which may form a cycle
        part = part if isinstance(part, dict) else {}
        branches = next((key for key in ("anyOf", "oneOf") if key in part), None)
        if "$ref" in part or branches or len(part.get("allOf", ())) == 1:
            key = "$ref" if "$ref" in part else branches or "allOf"
            self.check(part, key, "type", "discriminator")
            if key != "$ref":
                for branch in part[key]:
                    yield from self.alternatives(branch, seen)
            elif part[key] not in seen:
                seen.add(part[key])
                yield from self.alternatives(self.target(part[key]), seen)
        elif "const" in part or "enum" in part:
            for value in [part["const"]] if "const" in part else part["enum"]:
                yield {"type": KINDS[type(value)], "const": value}
        else:
            kinds = part.get("type", "object" if "properties" in part else list(KINDS.values()))
            yield from (part | {"type": kind} for kind in ([kinds] if isinstance(kinds, str) else kinds))

    def properties(self, part: Json) -> Json:
        """An object's keys, with their schemas. It gets no others."""
        self.check(part, "type", "properties", "required", "additionalProperties")
        listed = part.get("properties", {})
        return listed | {name: {} for name in part.get("required", ()) if name not in listed}

    def raw_string(self, lark: Lark, part: Json) -> str:
        """A terminal for a string that is written without quotes or escapes."""
        if "const" in part:
            return lark.terminal(quoted(part["const"]))
        self.check(part, "type", "minLength", "maxLength", "pattern")
        conditions = [TEXT]
        if "minLength" in part or "maxLength" in part:
            conditions = [f"/(?s:.{{{int(part.get('minLength', 0))},{part.get('maxLength', '')}}})/"]
        if "pattern" in part:
            conditions.append(_anywhere(part["pattern"]))
        return lark.terminal(" & ".join(conditions))

    def check(self, part: Json, *enforced: str) -> None:
        """A strict tool's schema may hold no other keyword that limits a value."""
        if self.strict and (others := sorted(part.keys() - _ANNOTATIONS - set(enforced))):
            raise InputError(
                f"The tool {self.name} is strict, but {others[0]:.40} cannot be enforced in this model's calls. "
                "Drop that keyword, or strict."
            )


def _anywhere(pattern: str) -> str:
    """JSON Schema looks for a pattern anywhere in a string, and llguidance matches all of it."""
    before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern.startswith("^"), pattern.endswith("$")))
    return regex(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}")


def _rebased(schema: Any, pointer: str) -> Any:
    if isinstance(schema, list):
        return [_rebased(item, pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: f"#{pointer}{value[1:]}" if key == "$ref" and str(value).startswith("#") else _rebased(value, pointer)
        for key, value in schema.items()
    }
