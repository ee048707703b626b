"""SmolLM2 was tuned to call tools that its system message lists, but its template knows nothing of them."""

from __future__ import annotations

import json

from gaudi_spec.chat.options import Json

_INSTRUCTIONS = """\
You are an assistant that can call functions. These are the tools that you have:
<tools>{tools}</tools>

To use them, reply with a list of calls in exactly this format, and with no other text:
<tool_call>[
{{"name": "function_name", "arguments": {{"parameter": "value"}}}}
]</tool_call>

Once you have the results, or if no tool is of use, answer in plain words."""
_RESULTS = "{results}\n\nUse these results to answer my question in plain words."


def as_plain_messages(messages: list[Json], tools: list[Json]) -> list[Json]:
    """The chat with tools, calls and results all written into the text of system, user and assistant messages."""
    plain: list[Json] = []
    results: list[str] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        if message["role"] == "tool":
            results.append(f"{message.get('name', 'The tool')} returned: {message['content']}")
            if following.get("role") != "tool":
                plain.append({"role": "user", "content": _RESULTS.format(results="\n".join(results))})
                results = []
        elif "tool_calls" in message:
            calls = json.dumps([call["function"] for call in message["tool_calls"]], ensure_ascii=False)
            plain.append({"role": message["role"], "content": f"{message['content']}<tool_call>{calls}</tool_call>"})
        else:
            plain.append(message)
    if not tools:
        return plain
    system = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
    if plain[0]["role"] == "system":
        system = f"{plain.pop(0)['content']}\n\n{system}"
    return [{"role": "system", "content": system}, *plain]
