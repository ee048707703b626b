"""What a chat asks for beside its messages. This module imports nothing heavy."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gaudi_spec.errors import InputError, first_line, require

Json = dict[str, Any]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_TOOLS = 512
PLAIN_NAME = re.compile(r"[a-z][A-Za-z_]{0,31}")  # fit for a log: anything else could be a key, or part of a prompt
TOOL_NAME = r"[A-Za-z0-9_.-]{1,128}"  # every format can write these without quoting


@dataclass(frozen=True)
class ChatOptions:
    """Names and shapes are those of OpenAI's chat completions, and of vLLM's additions to them."""

    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None  # None: if it is the assistant's
    reasoning_budget: int | None = None  # the most tokens of reasoning

    def __post_init__(self) -> None:
        require(isinstance(self.tools, list | tuple), "tools must be a list of function definitions.")
        require(len(self.tools) <= MAX_TOOLS, f"There are {len(self.tools):,} tools. Give at most {MAX_TOOLS}.")
        object.__setattr__(self, "tools", tuple(map(_tool, self.tools)))
        names = [tool["function"]["name"] for tool in self.tools]
        for name in names:
            require(names.count(name) == 1, f"Two tools are named {name}. Give each a name of its own.")
        if self.tool_choice not in ("auto", "none", "required"):
            require(
                self.named in names,
                'tool_choice must be "auto", "none", "required", or {"type": "function", "function": {"name": ...}} '
                "with the name of one of the tools.",
            )
        require(self.tools or self.tool_choice != "required", 'tool_choice "required" needs tools. Give some.')
        require(self.parallel_tool_calls in (True, False), "parallel_tool_calls must be true or false.")
        require(self.continue_final_message in (True, False, None), "continue_final_message must be true or false.")
        require(
            self.reasoning_effort in (None, *EFFORTS),
            f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {self.reasoning_effort!r:.40}.",
        )
        require(
            self.reasoning_budget is None or (type(self.reasoning_budget) is int and self.reasoning_budget >= 0),
            f"reasoning_budget must be a whole number of at least 0, not {self.reasoning_budget!r:.40}.",
        )
        require(
            isinstance(self.chat_template_kwargs, Mapping)
            and all(isinstance(name, str) for name in self.chat_template_kwargs),
            "chat_template_kwargs must map the names of the template's variables to values.",
        )

    @property
    def named(self) -> str | None:
        """The tool that `tool_choice` names."""
        function = self.tool_choice.get("function", self.tool_choice) if isinstance(self.tool_choice, Mapping) else None
        return function.get("name") if isinstance(function, Mapping) else None

    @property
    def offered(self) -> list[Json]:
        """The tools that the model is told of."""
        return [] if self.tool_choice == "none" else [dict(tool) for tool in self.tools]

    @property
    def functions(self) -> dict[str, Json]:
        """The definitions of those that it may call, by name."""
        functions = (tool["function"] for tool in self.offered)
        return {function["name"]: function for function in functions if self.named in (None, function["name"])}

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def several_calls(self) -> bool:
        return self.parallel_tool_calls and self.named is None

    @property
    def constrains(self) -> bool:
        """Whether the model must be held, in its calls, to something that it might not do unasked."""
        strict = any(function.get("strict") for function in self.functions.values())
        return bool(self.tools) and (self.tool_choice != "auto" or not self.parallel_tool_calls or strict)


def _tool(given: Any) -> Json:
    """A copy in the nested shape, which chat templates expect."""
    require(
        isinstance(given, Mapping),
        f"A tool is a function's definition as a dict, not {type(given).__name__}. "
        "transformers.utils.get_json_schema makes one of a Python function.",
    )
    kind = given.get("type", "function")
    require(kind == "function", f'Tools of the type {kind!r:.40} are not supported. Give tools of the type "function".')
    function = given.get("function", {key: value for key, value in given.items() if key != "type"})
    name = function.get("name") if isinstance(function, Mapping) else None
    require(
        isinstance(name, str) and re.fullmatch(TOOL_NAME, name),
        f"A tool needs a name of 1 to 128 letters, digits, dots, dashes and underscores, not {name!r:.140}.",
    )
    try:
        function = json.loads(json.dumps({key: value for key, value in function.items() if value is not None}))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The definition of the tool {name} is not JSON: {first_line(error)}") from None
    parameters = function.get("parameters", {})
    require(
        isinstance(parameters, dict)
        and parameters.get("type", "object") == "object"
        and isinstance(parameters.get("properties", {}), dict),
        f"The parameters of the tool {name} must be the JSON schema of an object.",
    )
    return {"type": "function", "function": function}
