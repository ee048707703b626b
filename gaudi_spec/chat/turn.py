"""The assistant's turn that a prompt asks for: how its tokens are read, and what they must obey."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gaudi_spec.chat.formats import harmony
from gaudi_spec.chat.formats.base import MALFORMED
from gaudi_spec.chat.formats.tagged import Tagged
from gaudi_spec.chat.formats.wording import TAG
from gaudi_spec.chat.lark import Lark, quoted, regex
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.chat.template import ChatTemplate
from gaudi_spec.decoding.reply import ReplyFormat
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import InputError, first_line

_TAIL = 16  # tokens that are taken for the turn so far, if the template has no token to begin it with


class Turn:
    def __init__(self, template: ChatTemplate, tokenizer: Any, prompt_ids: Sequence[int], options: ChatOptions) -> None:
        self._layout, self._markers, self._options = template.layout, template.markers, options
        self._control, self._control_ids = template.control.ids, template.control.ids.values()
        structure = set(self._control_ids) - set(self._markers.ids.values())
        structure |= {token for spelling, token in self._markers.ids.items() if spelling == harmony.START}
        places = range(len(prompt_ids) - 1, -1, -1)
        start = next((at for at in places if prompt_ids[at] in structure), len(prompt_ids) - _TAIL)
        self._tail: str = tokenizer.decode(list(prompt_ids[max(start, 0) :]), clean_up_tokenization_spaces=False)

    @property
    def reply_format(self) -> ReplyFormat:
        parser = partial(self._layout.parser, self._markers, self._tail, self._options.functions)
        return ReplyFormat(
            self._markers.as_stand_ins, parser, (*self._control, *self._layout.markers, *self._call_tags)
        )

    @property
    def _call_tags(self) -> list[str]:
        calls = self._layout.calls if isinstance(self._layout, Tagged) and self._options.functions else None
        return re.findall(TAG, calls.wording) if calls else []

    def text_only(self, settings: Settings) -> Settings | None:
        """As `constrain`, but with no calls, if the turn may be either calls or a constrained text."""
        if not (settings.constraint and self._options.functions) or self._options.must_call:
            return None
        return self._constrained(settings, replace(self._options, tool_choice="none"))

    def constrain(self, settings: Settings) -> Settings:
        """With one grammar for the turn: reasoning, then calls or the text that the settings allow."""
        return self._constrained(settings, self._options)

    def _constrained(self, settings: Settings, options: ChatOptions) -> Settings:
        if (options.reasoning_budget or 0) >= settings.max_new_tokens:  # it cannot be reached
            options = replace(options, reasoning_budget=None)
        if not settings.constraint and not options.constrains and options.reasoning_budget is None:
            return settings
        lark = Lark(self._markers, self._control_ids)
        try:
            answer = _answer(lark, settings)
            turn = self._layout.grammar(lark, self._tail, options, answer)
        except InputError:
            raise
        except MALFORMED as error:
            raise InputError(f"A schema is not valid: {first_line(error)} Mend it.") from None
        if turn is None or turn == answer:
            return settings
        return replace(settings, json_schema=None, regex=None, choices=(), grammar=lark.finish(turn))


def _answer(lark: Lark, settings: Settings) -> str | None:
    if settings.json_schema is not None:
        return lark.json(dict(settings.json_schema), strict=True)
    if settings.regex is not None:
        return lark.terminal(regex(settings.regex))
    if settings.choices:
        return lark.terminal(" | ".join(map(quoted, settings.choices)))
    return settings.grammar and lark.rule(f"%lark {{\n{settings.grammar}\n}}")
