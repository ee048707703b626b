"""A chat's messages, kept within the model's context."""

from __future__ import annotations

import logging
from contextlib import suppress

from gaudi_spec.chat.options import ChatOptions, Json
from gaudi_spec.decoding.request import Completion, Request
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError, PromptTooLongError

logger = logging.getLogger(__name__)


class Conversation:
    def __init__(
        self, prompts: PromptEncoder, settings: Settings, chat: ChatOptions, system_prompt: str | None
    ) -> None:
        self.context = prompts.max_context
        self._prompts, self._settings, self._chat = prompts, settings, chat
        self._system = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
        self._exchanges: list[tuple[Json, Json]] = []
        try:
            self._request("?", 0)  # a template or a setting that cannot work shows before the weights are loaded
        except PromptTooLongError:
            raise InputError(
                f"The system message fills the context of {self.context:,} tokens. Shorten it, or raise --max_context."
            ) from None

    def ask(self, text: str) -> Request:
        """If the answer would lack room, the oldest exchanges are forgotten.

        Half of the context is then freed, since forgetting any means that the model must read the rest again.
        """
        try:
            alone = self._request(text, len(self._exchanges))
        except PromptTooLongError:
            raise InputError(
                f"That message does not fit a context of {self.context:,} tokens. "
                "Shorten it, or start again with a larger --max_context."
            ) from None
        room = min(self._settings.max_new_tokens, self.context // 4)
        for first in range(len(self._exchanges)):
            with suppress(PromptTooLongError):
                request = self._request(text, first)
                if len(request.prompt_ids) <= (self.context // 2 if first else self.context - room):
                    self._forget(first)
                    return request
        self._forget(len(self._exchanges))
        return alone

    def record(self, text: str, answer: Completion) -> None:
        """An exchange that was stopped before its answer began is left out."""
        if answer.text:
            self._exchanges.append(({"role": "user", "content": text}, answer.message))

    def clear(self) -> None:
        self._exchanges = []

    def _request(self, text: str, first: int) -> Request:
        earlier = [message for exchange in self._exchanges[first:] for message in exchange]
        messages = [*self._system, *earlier, {"role": "user", "content": text}]
        return self._prompts.request(messages, self._settings, chat=self._chat)

    def _forget(self, count: int) -> None:
        if count:
            logger.warning(
                "The conversation has outgrown the context of %s tokens, so the model no longer sees its oldest %s. "
                "A larger --max_context keeps more.",
                f"{self.context:,}",
                f"{count} exchanges" if count > 1 else "exchange",
            )
            del self._exchanges[:count]
