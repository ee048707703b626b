"""The assistant's turn that a prompt asks for: how its tokens are read, and what they must obey."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gaudi_spec.chat.formats.base import MALFORMED
from gaudi_spec.chat.lark import Lark, quoted, regex
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.chat.template import ChatTemplate
from gaudi_spec.decoding.reply import ReplyFormat
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import InputError, first_line

_TAIL = 16  # tokens: enough for the markers with which a template opens a turn


class Turn:
    def __init__(self, template: ChatTemplate, tokenizer: Any, prompt_ids: Sequence[int], options: ChatOptions) -> None:
        self._layout, self._markers, self._options = template.layout, template.markers, options
        self._control_ids = template.control.ids.values()
        self._tail: str = tokenizer.decode(list(prompt_ids[-_TAIL:]), clean_up_tokenization_spaces=False)

    @property
    def reply_format(self) -> ReplyFormat:
        parser = partial(self._layout.parser, self._markers, self._tail, self._options.functions)
        return ReplyFormat(self._markers.as_stand_ins, parser)

    def constrain(self, settings: Settings) -> Settings:
        """With one grammar for the turn: reasoning, then calls or the text that the settings allow."""
        options = self._options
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
