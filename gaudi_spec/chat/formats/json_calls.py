"""Calls written as JSON objects: Qwen's and Hermes', SmolLM2's lists, and Llama 3's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gaudi_spec.chat.formats.base import JSON, Call
from gaudi_spec.chat.formats.schemas import Arguments
from gaudi_spec.chat.formats.tagged import CallFormat
from gaudi_spec.chat.lark import Lark, either
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import ChatOptions, Json


class JsonCalls(CallFormat):
    """<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>"""

    opening, closing = "<tool_call>", "</tool_call>"
    key = "arguments"

    def read(self, body: str, markers: Markers, functions: Mapping[str, Json]) -> Iterable[Call]:
        rest = markers.spelled(body).strip()
        while rest:
            value, end = JSON.raw_decode(rest)
            rest = rest[end:].lstrip("; \n")
            for call in value if isinstance(value, list) else [value]:
                keys = call.keys() - {"type", "id", "name"} if isinstance(call, dict) else None
                if keys not in ({"arguments"}, {"parameters"}, set()):
                    raise ValueError("not a call")
                yield call.get("name"), call.get("arguments", call.get("parameters", {}))

    def body(self, lark: Lark, options: ChatOptions) -> str:
        return rf'"\n" {self._call(lark, options)} "\n"'

    def _call(self, lark: Lark, options: ChatOptions) -> str:
        rules = []
        for arguments in map(Arguments, options.functions.values()):
            fields = {"name": {"const": arguments.name}, self.key: arguments.placed_at(f"/properties/{self.key}")}
            schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
            rules.append(lark.json(schema, strict=arguments.strict))
        return lark.rule(either(*rules))


class ListedCalls(JsonCalls):
    """<tool_call>[{"name": "f", "arguments": {"x": 1}}, ...]</tool_call>"""

    def body(self, lark: Lark, options: ChatOptions) -> str:
        call = self._call(lark, options)
        others = rf"(/,\s?/ {call})*" if options.several_calls else ""
        return rf"/\[\n?/ {call} {others} /\n?\]/"

    def repeats(self, options: ChatOptions) -> bool:
        return False


class LlamaCalls(JsonCalls):
    """{"name": "f", "parameters": {"x": 1}}, as the whole answer or after <|python_tag|>."""

    opening, closing = "<|python_tag|>", ""
    ends = ("<|eom_id|>",)
    key = "parameters"
    bare = one_call_a_turn = True

    def body(self, lark: Lark, options: ChatOptions) -> str:
        return self._call(lark, options)
