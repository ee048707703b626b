"""A model's chat template: what it can express, and messages rendered through it."""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Collection
from datetime import datetime
from functools import cached_property
from typing import Any

from gaudi_spec.chat.control import ControlTokens
from gaudi_spec.chat.formats import harmony, smollm
from gaudi_spec.chat.formats.base import Layout
from gaudi_spec.chat.formats.detect import FAMILIES, detect
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.messages import one_call_a_turn, one_system_message
from gaudi_spec.chat.options import PLAIN_NAME, ChatOptions, Json
from gaudi_spec.decoding.text import added_tokens
from gaudi_spec.errors import InputError, first_line, require

_log = logging.getLogger(__name__)
_MOST_WARNINGS = 32  # or a server's clients could fill its log
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_USUAL_ROLES = ("user", "assistant", "tool")

# A sample chat, whose words show what the template keeps and what it writes around them.
_TOOL, _RESULT, _QUESTION, _ANSWER = "sample_tool", "sample result", "sample question", "sample answer"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "A tool.", "parameters": _PARAMETERS}}]
_ASKED, _ANSWERED = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
_SYSTEM = {"role": "system", "content": "sample instruction"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": _TOOL, "arguments": {"x": "y"}}}
_CALLED = [
    _ASKED,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _RESULT, "tool_call_id": _CALL["id"], "name": _TOOL},
]


class ChatTemplate:
    def __init__(self, tokenizer: Any, now: datetime | None = None) -> None:
        self._tokenizer = tokenizer
        self._now = now
        self._warned: set[str] = set()
        source = tokenizer.chat_template or ""
        self._source: str = "\n".join(source.values()) if isinstance(source, dict) else source
        self._added = {one.content: token for token, one in added_tokens(tokenizer).items()}
        self.control = ControlTokens(tokenizer, self._source)
        # Some multimodal models' templates read only a list of parts, and drop a text without a word.
        self._needs_parts = False
        self._needs_parts = _QUESTION not in self._sample([_ASKED]) and _QUESTION in self._sample([_in_parts(_ASKED)])

    @cached_property
    def layout(self) -> Layout:
        sample = self._sample(_CALLED, _TOOLS) or self._sample([_ASKED], _TOOLS)
        return detect(self._tokenizer, self._source, self._added, sample)

    @cached_property
    def markers(self) -> Markers:
        return Markers(self.layout.markers, self._added)

    def turn_ends(self, listed: Collection[int]) -> list[int]:
        """The tokens with which the model ends its turn, beside those that its checkpoint has `listed`."""
        usual = self._between_turns[:1] if set(listed).isdisjoint(self._between_turns) else []
        return usual + [self._added[one] for one in self.layout.ends if one in self._added]

    @cached_property
    def _between_turns(self) -> list[int]:
        """The tokens that follow an answer. The first ends it, even if it is the next turn's, as in GLM."""
        sample = self._sample([_ASKED, _ANSWERED, _ASKED]) or self._sample([_ASKED, _ANSWERED], opened=False)
        following = sample.partition(_ANSWER)[2].partition(_QUESTION)[0].strip()
        first = self.control.pattern.match(following)
        if not first or first[0] in self.layout.markers:  # which ends only a part
            return []
        return [self.control.ids[one] for one in self.control.pattern.findall(following)]

    @cached_property
    def turn_tokens(self) -> frozenset[int]:
        """The tokens that show a text to be a rendered chat."""
        written = {self.control.ids[one] for one in self.control.pattern.findall(self._sample([_ASKED]))}
        return frozenset(written - set(self._tokenizer.encode("a")))

    def render(self, messages: list[Json], options: ChatOptions, *, parse_special_tokens: bool) -> str:
        """The prompt, for `control.encode`, from what `read_messages` gives."""
        require(
            self._source,
            "This model has no chat template. Give plain text, without --use_chat_template or --system_prompt, "
            "or choose an instruction-tuned model.",
        )
        tools, variables = options.offered, self._variables(options)
        self._check_tools(messages, tools)
        continued = _is_continued(messages, options)
        if continued and not messages[-1]["content"]:
            messages, continued = messages[:-1], False
        if not self._keeps_two_systems:
            messages = one_system_message(messages)
        if self.layout.one_call_a_turn:
            messages = one_call_a_turn(messages)
        if isinstance(self.layout, harmony.Harmony):
            messages, tools = list(map(harmony.fit_message, messages)), list(map(harmony.fit_tool, tools))
        try:
            if not parse_special_tokens:
                messages = [self._protected(message) for message in messages]
                tools, variables = self.control.protect(tools), self.control.protect(variables)
            text = self._apply(
                messages, tools, add_generation_prompt=not continued, continue_final_message=continued, **variables
            )
        except Exception as error:  # templates are programs, and raise what they like
            reason = self.control.restore(first_line(error))
            raise InputError(f"The model's chat template refuses these messages: {reason}") from None
        self._check_roles(messages, tools)
        return text

    def _apply(self, messages: list[Json], tools: list[Json], **keywords: Any) -> str:
        if "named SmolLM" in self._source and "tools" not in self._source:
            messages, tools = smollm.as_plain_messages(messages, tools), []
        messages = list(map(_in_parts, messages)) if self._needs_parts else messages
        if (now := self._now) and "strftime_now" in self._source:  # transformers hands a template no function of ours
            source = self._tokenizer.get_chat_template(None, tools or None)
            keywords["chat_template"] = DATE_CALL.sub(lambda call: repr(now.strftime(call[2])), source)
        return self._tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **keywords)

    def _sample(self, messages: list[Any], tools: list[Any] | None = None, *, opened: bool = True) -> str:
        try:
            return self._apply(messages, tools or [], add_generation_prompt=opened)
        except Exception:  # as above
            return ""

    @cached_property
    def _keeps(self) -> dict[str, bool]:
        called = self._sample(_CALLED) or self._sample(_CALLED, _TOOLS)
        return {
            "tools": _TOOL in self._sample([_ASKED], _TOOLS),
            "tool calls": _TOOL in called,
            "tool messages": _RESULT in called,
        }

    @cached_property
    def _keeps_two_systems(self) -> bool:
        return self._sample([_SYSTEM, _SYSTEM, _ASKED]).count(_SYSTEM["content"]) >= 2

    def _check_roles(self, messages: list[Json], tools: list[Json]) -> None:
        """Many templates pass over a role that they do not know, and some over a system message that comes late."""
        marks = {at: f"sample {at} text" for at, one in enumerate(messages) if one["role"] not in _USUAL_ROLES}
        marked = [one | {"content": marks.get(at, one["content"])} for at, one in enumerate(messages)]
        if not marks or not (sample := self._sample(marked, tools)):
            return
        for at in sorted(marks.keys() - map(int, re.findall(r"sample (\d{1,9}) text", sample))):
            role = self.control.restore(messages[at]["role"])
            way_out = "Put it first" if role == "system" and at else 'Give it the role "user"'
            require(
                not messages[at]["content"],
                f"This model's chat template would drop a message of the role {role!r:.40}. {way_out}.",
            )

    def _check_tools(self, messages: list[Json], tools: list[Json]) -> None:
        given = {
            "tools": tools,
            "tool calls": any("tool_calls" in message for message in messages),
            "tool messages": any(message["role"] == "tool" for message in messages),
        }
        remedy = f"Leave them out, or choose a model that takes tools, such as one of {FAMILIES}."
        for what, present in given.items():
            require(not present or self._keeps[what], f"This model's chat template would drop the {what}. {remedy}")
        require(not tools or self.layout.has_calls, f"This model's calls of tools are in an unknown format. {remedy}")

    def _protected(self, message: Json) -> Json:
        """A system message may describe tags such as <tool_call>, and the assistant's may hold its own <think>."""
        text = self.control.protect(message["content"], tags=message["role"] not in ("system", "assistant"))
        return self.control.protect(message | {"content": ""}) | {"content": text}

    def _variables(self, options: ChatOptions) -> Json:
        variables = dict(options.chat_template_kwargs)
        reserved = {"messages", "conversations", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        for name in variables:
            require(name == "documents" or name not in reserved, f"chat_template_kwargs cannot set {name}. Drop it.")
            if name not in self._source:
                shown = repr(name) if PLAIN_NAME.fullmatch(name) else "of one of the given names"
                self._warn_once(f"This model's chat template has no variable {shown}, so that changes nothing.")
        if effort := options.reasoning_effort:
            asked: Json = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            if isinstance(self.layout, harmony.Harmony):
                asked["reasoning_effort"] = harmony.NEAREST_EFFORT.get(effort, effort)
            elif effort == "none" and "enable_thinking" in self._source:
                del asked["reasoning_effort"]
            if not (known := {name: value for name, value in asked.items() if name in self._source}):
                self._warn_once(
                    "This model's chat template has no setting for reasoning, so reasoning_effort changes nothing."
                )
            variables = known | variables
        return variables

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            _log.warning("%s", message)


def _in_parts(message: Json) -> Json:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _is_continued(messages: list[Json], options: ChatOptions) -> bool:
    final = messages[-1]
    continued = (
        final["role"] == "assistant" if options.continue_final_message is None else options.continue_final_message
    )
    require(
        not continued or "tool_calls" not in final,
        'The last message calls tools. Add their results, each as a message with the role "tool".',
    )
    return continued
