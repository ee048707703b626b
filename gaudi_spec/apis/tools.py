"""Every kind of tool that the APIs have, as the plain functions that a model is shown."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple

from gaudi_spec.apis.errors import invalid
from gaudi_spec.apis.schema import Items, Json, Object

logger = logging.getLogger(__name__)

TEXT_ARGUMENT = "input"  # the one argument of a custom tool, which takes free text
_BUILT_IN = (  # how the names of their types begin
    *("web_search", "web_fetch", "file_search", "tool_search", "code_interpreter", "code_execution", "mcp"),
    *("image_generation", "computer", "local_shell", "shell", "bash", "apply_patch", "text_editor", "memory"),
    *("advisor", "programmatic_tool_calling"),
)


class Origin(NamedTuple):
    """What the client calls a function."""

    name: str
    namespace: str | None = None
    custom: bool = False

    @property
    def flat(self) -> str:
        return f"{self.namespace.rstrip('_')}__{self.name.lstrip('_')}" if self.namespace else self.name


class _Syntax(Object):
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class _TextFormat(_Syntax):
    type: Literal["text", "grammar"] = "text"
    grammar: _Syntax | None = None  # chat completions nest it


class Tool(Object):
    """In the shape of the Responses API."""

    harmless: ClassVar = {"defer_loading", "allowed_callers", "output_schema"}  # every tool is shown from the start

    type: Literal["function", "custom", "namespace"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _TextFormat | None = None
    tools: Items[Tool] | None = None

    def functions(self, namespace: Tool | None = None) -> Iterator[tuple[Origin, Json]]:
        if self.type == "namespace":
            inner = (one for tool in self.tools or () for one in tool.functions(self))
            for at, (origin, function) in enumerate(inner):  # the first tells what they are all for
                told = "\n".join(filter(None, (None if at else self.description, function.get("description"))))
                yield origin, function | ({"description": told} if told else {})
            return
        origin = Origin(self.name, namespace.name if namespace else None, self.type == "custom")
        function = self.model_dump(include={"name", "description", "parameters", "strict"}, exclude_none=True)
        yield origin, function | {"name": origin.flat} | (self._as_text() if origin.custom else {})

    def _as_text(self) -> Json:
        """A regular expression is enforced. A grammar cannot be inside a call's quoting, so it is shown instead."""
        given = (self.format and self.format.grammar) or self.format or _Syntax()
        text = {"type": "string", "description": "The whole input, as plain text."}
        if given.syntax == "regex":
            text["pattern"] = f"^(?:{given.definition})$"
        elif given.syntax:
            text["description"] += f" It must match this Lark grammar:\n{given.definition}"
        parameters = {"type": "object", "properties": {TEXT_ARGUMENT: text}, "required": [TEXT_ARGUMENT]}
        return {"parameters": parameters} | ({"strict": True} if given.syntax == "regex" else {})


def without_built_in(tools: Any) -> Any:
    """The provider runs these, or has taught its own models their schemas. Agents offer them unasked."""
    if not isinstance(tools, list):
        return tools
    kinds = [built_in(tool.get("type")) if isinstance(tool, dict) else None for tool in tools]
    for kind in filter(None, kinds):
        _note(kind)
    return [tool for tool, kind in zip(tools, kinds, strict=True) if not kind]


def built_in(kind: Any) -> str | None:
    """Of a tool, or of an item or a block that one has left in a conversation."""
    return next((one for one in _BUILT_IN if isinstance(kind, str) and kind.startswith(one)), None)


@lru_cache(maxsize=len(_BUILT_IN))
def _note(kind: str) -> None:
    logger.warning("A request offers the provider's built-in tool %s. The model is not shown it.", kind)


def chosen(functions: list[Json], choice: str | Json) -> tuple[list[Json], str | Json]:
    """OpenAI's `tool_choice`, in either API's shape, as `ChatOptions` takes it."""
    if isinstance(choice, str):
        return functions, choice
    if built_in(choice.get("type")):
        raise invalid("tool_choice", "tool_choice asks for a built-in tool, and there are none here. Drop it.")
    if choice.get("type") != "allowed_tools":
        return functions, {"type": "function", "function": {"name": _flat_name(choice)}}
    allowed = choice.get("allowed_tools", choice)
    if not (isinstance(allowed, dict) and isinstance(allowed.get("tools"), list)):
        raise invalid("tool_choice", 'tool_choice of the type allowed_tools needs a list of "tools".')
    names = list(map(_flat_name, allowed["tools"]))
    return [one for one in functions if one.get("name") in names], allowed.get("mode", "auto")


def _flat_name(named: Any) -> str | None:
    inner = named.get("function", named.get("custom", named)) if isinstance(named, dict) else None
    if not (isinstance(inner, dict) and isinstance(inner.get("name"), str)):
        return None
    namespace = inner.get("namespace")
    return Origin(inner["name"], namespace if isinstance(namespace, str) else None).flat


def text_of(arguments: Json) -> str:
    """A custom tool's input. If the model has made up other arguments, the tool gets them and can say so."""
    text = arguments.get(TEXT_ARGUMENT)
    return text if isinstance(text, str) else json.dumps(arguments, ensure_ascii=False)


def origins(pairs: Iterable[tuple[Origin, Json]]) -> dict[str, Origin]:
    return {origin.flat: origin for origin, _ in pairs}
