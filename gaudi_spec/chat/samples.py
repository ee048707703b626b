"""Sample chats, whose words show what a template keeps and what it writes around them."""

from collections.abc import Sequence

from gaudi_spec.chat.options import Json

QUESTION, ANSWER, RESULT, INSTRUCTION = "sample question", "sample answer", "sample result", "sample instruction"
NAMES, KEYS = ("sample_tool", "other_tool"), ("sample_a", "sample_b", "sample_c")
ASKED, ANSWERED = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
SYSTEM = {"role": "system", "content": INSTRUCTION}


def tool(name: str, parameters: Json) -> Json:
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


_TYPES: tuple[Json, ...] = ({"type": "string"}, {"type": "integer"}, {"type": "array", "items": {"type": "string"}})
_PROPERTIES = {key: kind | {"description": "A value."} for key, kind in zip(KEYS, _TYPES, strict=True)}
TOOLS = [tool(name, {"type": "object", "properties": _PROPERTIES, "required": [KEYS[0]]}) for name in NAMES]


def called(arguments: Sequence[Json] = ({KEYS[0]: "y"},), ids: str = "call0000") -> list[Json]:
    """The assistant's message with a call for each of these, and then their results."""
    calls: list[Json] = [
        {"id": f"{ids}{at}", "type": "function", "function": {"name": NAMES[at], "arguments": one}}
        for at, one in enumerate(arguments)
    ]
    results = [
        {"role": "tool", "content": RESULT, "tool_call_id": call["id"], "name": call["function"]["name"]}
        for call in calls
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
