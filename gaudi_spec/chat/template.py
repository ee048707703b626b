"""A model's chat template: what it can express, and messages rendered through it."""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Callable, Collection
from datetime import datetime
from functools import cached_property, partial
from itertools import product
from typing import Any

from gaudi_spec.chat import fitting
from gaudi_spec.chat.control import ControlTokens
from gaudi_spec.chat.formats import harmony
from gaudi_spec.chat.formats.base import TurnLayout
from gaudi_spec.chat.formats.detect import detect
from gaudi_spec.chat.formats.tagged import Tagged
from gaudi_spec.chat.markers import Markers
from gaudi_spec.chat.options import EFFORTS, PLAIN_NAME, ChatOptions, Json
from gaudi_spec.chat.samples import (
    ANSWER,
    ANSWERED,
    ASKED,
    INSTRUCTION,
    KEYS,
    NAMES,
    QUESTION,
    RESULT,
    SYSTEM,
    TOOLS,
    called,
    tool,
)
from gaudi_spec.decoding.text import added_tokens, any_of
from gaudi_spec.errors import InputError, first_line, require

_log = logging.getLogger(__name__)
_MOST_WARNINGS = 32  # or a server's clients could fill its log
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_USUAL_ROLES = ("user", "assistant", "tool")

_EXAMPLE = {NAMES[0]: "function_name", KEYS[0]: "parameter"}
_Change = Callable[[list[Json]], list[Json]]


class ChatTemplate:
    def __init__(self, tokenizer: Any, now: datetime | None = None) -> None:
        """`now` is the time that the template sees, in place of the clock's."""
        self._tokenizer = tokenizer
        self._now = now
        self._warned: set[str] = set()
        source = tokenizer.chat_template or ""
        self._source: str = "\n".join(source.values()) if isinstance(source, dict) else source
        self._added = {one.content: token for token, one in added_tokens(tokenizer).items()}
        self._no_tools: list[Json] | None = None
        self._habit: fitting.Habit | None = None
        self._changes: list[_Change] = []  # what every chat needs before this template can write it
        self._last_changes: list[_Change] = []
        self._kept: dict[tuple[int, bool], bool] = {}
        self._find_changes()
        # A template may put a tag together, as from a role's name, so that only its output shows it.
        written = [self._sample(chat) for chat in ([SYSTEM, ASKED], [ASKED, ANSWERED, ASKED])]
        written += [self._sample([ASKED, *called()], TOOLS), self._habit.write([]) if self._habit else ""]
        self.control = ControlTokens(tokenizer, "\n".join((self._source, *written)))

    def _find_changes(self) -> None:
        if not self._sample([ASKED]) and self._sample([ASKED], TOOLS):  # it goes through the tools without asking
            self._no_tools = []
        # Some multimodal models' templates read only a list of parts, and drop a text without a word.
        if QUESTION not in self._sample([ASKED]):
            self._try(self._last_changes, _in_parts, [ASKED], QUESTION)
        if not self._sample([ASKED, ANSWERED, ASKED]):
            self._try(self._changes, _with_reasoning, [ASKED, ANSWERED, ASKED], ANSWER)
        round_ = [ASKED, *called()]
        if not self._sample(round_, TOOLS):
            self._try(self._changes, fitting.arguments_as_text, round_, RESULT, TOOLS)
        elif f"'{KEYS[0]}'" in self._sample(round_, TOOLS).partition(QUESTION)[2]:  # it prints them as Python does
            self._try(self._changes, fitting.arguments_as_text, round_, f'{{"{KEYS[0]}": "y"}}', TOOLS)
        if self._sample(round_, TOOLS) and not self._sample([ASKED, *called(ids="call_with_a_long_id_")], TOOLS):
            self._changes.append(fitting.short_ids)
        if KEYS[0] not in self._sample(round_, TOOLS).partition(QUESTION)[2]:
            self._habit = fitting.habit_of(self._source, self._added)
        if self._habit:
            self._changes.append(partial(fitting.calls_in_text, habit=self._habit))
            if self._habit is fitting.SMOLLM2 or RESULT not in self._sample(round_, TOOLS):
                self._changes.append(fitting.results_from_user)

    def _try(
        self, changes: list[_Change], change: _Change, chat: list[Any], sign: str, tools: list[Json] | None = None
    ) -> None:
        """Keep a change if the template writes this chat only with it."""
        changes.append(change)
        if sign not in self._sample(chat, tools):
            changes.pop()

    @cached_property
    def layout(self) -> TurnLayout:
        return detect(self._tokenizer, self._source, self._added, self._sample)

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
        sample = self._sample([ASKED, ANSWERED, ASKED]) or self._sample([ASKED, ANSWERED], opened=False)
        following = sample.partition(ANSWER)[2].partition(QUESTION)[0].strip()
        first = self.control.pattern.match(following)
        if not first or first[0] in self.layout.markers:  # which ends only a part
            return []
        return [self.control.ids[one] for one in self.control.pattern.findall(following)]

    @cached_property
    def turn_tokens(self) -> frozenset[int]:
        """The tokens that show a text to be a rendered chat."""
        written = {self.control.ids[one] for one in self.control.pattern.findall(self._sample([ASKED]))}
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
        if not parse_special_tokens:
            messages = [self._protected(message) for message in messages]
            tools, variables = self.control.protect(tools), self.control.protect(variables)
        final = messages[-1]
        reasoning, text = self._begun(final) if continued else ("", None)
        if continued and (reasoning is not None or not text):  # templates close it, drop it, or write it twice
            earlier = self._fitted(messages[:-1] or [{"role": "user", "content": ""}], tools)
            prompt = self._render(*earlier, variables | {"add_generation_prompt": True})
            begun = None if reasoning is None else self.layout.begun(prompt, reasoning, text or "")
            if begun or not text:
                return begun or prompt
        keywords = {"add_generation_prompt": not continued, "continue_final_message": continued}
        return self._render(*self._fitted(messages, tools), variables | keywords)

    def _begun(self, message: Json) -> tuple[str | None, str]:
        """Its reasoning, if it has begun any, and its text."""
        thinking = self.layout.thinking if isinstance(self.layout, Tagged) else None
        text = str(message["content"])
        if thinking and text.lstrip().startswith(thinking.start) and thinking.closing not in text:
            return text.lstrip().removeprefix(thinking.start).lstrip(), ""
        return message.get("reasoning_content"), text

    def _render(self, messages: list[Json], tools: list[Json], keywords: Json) -> str:
        """What the template refuses is tried again with the turns in strict order, and with simpler schemas."""
        failures = []
        for plain, ordered in product((False, True) if tools else (False,), (False, True)):
            try:
                turns = fitting.alternating(messages) if ordered else messages
                shown = list(map(fitting.plain_tool, tools)) if plain else tools
                text = self._apply(turns, shown, **keywords)
            except Exception as error:  # templates are programs, and raise what they like
                failures.append(error)
            else:
                dropped = self._dropped_role(turns, shown)
                if dropped == "system":  # Mistral Nemo's writes one only while the user's message is the last
                    return self._render(fitting.systems_from_user(turns, but_opening=False), shown, keywords)
                require(
                    not dropped,
                    f"This model's chat template would drop a message of the role {dropped!r:.40}. "
                    'Give it the role "user".',
                )
                return text
        reason = self.control.restore(first_line(failures[0]))
        raise InputError(f"The model's chat template refuses these messages: {reason}")

    def _fitted(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        if tools and not self._shows_tools:
            messages, tools = fitting.tools_in_system(messages, tools, self._example), []
        elif tools and not self._shows_references:
            tools = [fitting.plain_tool(tool) if _is_indirect(tool) else tool for tool in tools]
        if not self._keeps_systems([SYSTEM, SYSTEM, ASKED], tools):
            messages = fitting.one_system_message(messages)
        if not self._keeps_systems([SYSTEM, ASKED], tools):
            messages = fitting.systems_from_user(messages, but_opening=False)
        elif not self._keeps_systems([SYSTEM, ASKED, ANSWERED, SYSTEM, ASKED, SYSTEM], tools):
            messages = fitting.systems_from_user(messages, but_opening=True)
        if self.layout.one_call_a_turn:
            messages = fitting.one_call_a_turn(messages)
        if isinstance(self.layout, harmony.Harmony):
            messages = list(map(harmony.fit_message, messages))
        return messages, tools

    def _apply(self, messages: list[Json], tools: list[Json], **keywords: Any) -> str:
        for change in (*self._changes, *self._last_changes):
            messages = change(messages)
        if (now := self._now) and "strftime_now" in self._source:  # transformers hands a template no function of ours
            source = self._tokenizer.get_chat_template(None, tools or None)
            keywords["chat_template"] = DATE_CALL.sub(lambda call: repr(now.strftime(call[2])), source)
        return self._tokenizer.apply_chat_template(messages, tools=tools or self._no_tools, tokenize=False, **keywords)

    def _sample(
        self, messages: list[Any], tools: list[Any] | None = None, *, opened: bool = True, **variables: Any
    ) -> str:
        try:
            return self._apply(messages, tools or [], add_generation_prompt=opened, **variables)
        except Exception:  # as above
            return ""

    def _keeps_systems(self, chat: list[Any], tools: list[Json]) -> bool:
        """Whether each of its system messages comes out, and in its place."""
        key = (len(chat), bool(tools))
        if key not in self._kept:
            found = re.findall(f"{INSTRUCTION}|{ANSWER}", self._sample(chat, TOOLS if tools else None))
            self._kept[key] = found == [one["content"] for one in chat if one is not ASKED]
        return self._kept[key]

    @cached_property
    def _shows_tools(self) -> bool:
        return NAMES[0] in self._sample([ASKED], TOOLS)

    @cached_property
    def _shows_references(self) -> bool:
        """Templates that write a schema in their own words mostly read only its `properties`."""
        parameters = {"type": "object", "properties": {}, "$defs": {"x": {"description": RESULT}}}
        return RESULT in self._sample([ASKED], [tool(NAMES[0], parameters)])

    @cached_property
    def _example(self) -> str:
        """A call as the template writes it."""
        calls = self.layout.calls if isinstance(self.layout, Tagged) else None
        text = self._sample([ASKED, called([{KEYS[0]: "value"}])[0]], opened=False).partition(QUESTION)[2]
        if calls is None or calls.bare:
            return text
        end = (calls.tail + calls.closing).strip()
        text = text[text.find(calls.marker) :]
        text = text[: text.find(end) + len(end)] if end else text
        return any_of(_EXAMPLE).sub(lambda match: _EXAMPLE[match[0]], text)

    @cached_property
    def _keeps(self) -> dict[str, bool]:
        chat = [ASKED, *called()]
        text = (self._sample(chat) or self._sample(chat, TOOLS)).partition(QUESTION)[2]
        return {
            "tools": self._shows_tools or (isinstance(self.layout, Tagged) and self.layout.has_calls),
            "tool calls": NAMES[0] in text,
            "tool messages": RESULT in text,
        }

    @cached_property
    def _efforts(self) -> list[str]:
        """Those that the template takes."""
        if isinstance(self.layout, harmony.Harmony):
            return list(harmony.EFFORTS)
        return [one for one in EFFORTS if self._sample([ASKED], reasoning_effort=one, **self._switches(True))]

    def _switches(self, on: bool) -> Json:
        """The variables that turn reasoning on and off."""
        if "enable_thinking" in self._source:
            return {"enable_thinking": on}
        return {"thinking": on} if self._sample([ASKED], thinking=True) != self._sample([ASKED], thinking=False) else {}

    def _dropped_role(self, messages: list[Json], tools: list[Json]) -> str | None:
        """Many templates pass over a role that they do not know."""
        marks = {at: f"sample {at} text" for at, one in enumerate(messages) if one["role"] not in _USUAL_ROLES}
        marked = [one | {"content": marks.get(at, one["content"])} for at, one in enumerate(messages)]
        if not marks or not (sample := self._sample(marked, tools)):
            return None
        lost = sorted(marks.keys() - map(int, re.findall(r"sample (\d{1,9}) text", sample)))
        return next((self.control.restore(messages[at]["role"]) for at in lost if messages[at]["content"]), None)

    def _check_tools(self, messages: list[Json], tools: list[Json]) -> None:
        given = {
            "tools": tools,
            "tool calls": any("tool_calls" in message for message in messages),
            "tool messages": any(message["role"] == "tool" for message in messages),
        }
        remedy = "Leave them out, choose a model that takes tools, or give a template that does with --chat_template."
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
            known = self._switches(effort != "none")
            if "reasoning_effort" in self._source and self._efforts and not (known and effort == "none"):
                known["reasoning_effort"] = _nearest(effort, self._efforts)
            if not known:
                self._warn_once(
                    "This model's chat template has no setting for reasoning, so reasoning_effort changes nothing."
                )
            variables = known | variables
        return variables

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            _log.warning("%s", message)


def _in_parts(messages: list[Json]) -> list[Json]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _with_reasoning(messages: list[Json]) -> list[Json]:
    return [{"reasoning_content": ""} | one if one["role"] == "assistant" else one for one in messages]


def _is_indirect(tool: Json) -> bool:
    parameters = tool["function"].get("parameters", {})
    return not parameters.keys().isdisjoint(("$ref", "$defs", "definitions", "anyOf", "oneOf", "allOf"))


def _nearest(effort: str, known: list[str]) -> str:
    """Of two that are as near, the higher."""
    return min(reversed(known), key=lambda one: abs(EFFORTS.index(one) - EFFORTS.index(effort)))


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
