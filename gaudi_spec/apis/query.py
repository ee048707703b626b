"""What a client asks for, whichever API it speaks."""

from __future__ import annotations

import dataclasses
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from gaudi_spec.apis.errors import ApiError, ContextError
from gaudi_spec.apis.tools import Origin
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.decoding.request import Request, number_samples, owner_of
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import InputError, PromptTooLongError

if TYPE_CHECKING:
    from gaudi_spec.engine.prompts import Prompt, PromptEncoder


@dataclass(frozen=True)
class Query:
    prompts: Sequence[Prompt]
    field: str  # of the body, which holds the prompts; errors name it
    settings: Settings
    streamed: bool
    chat: ChatOptions | None = None  # None for text and token ids
    samples: int = 1  # choices for each prompt
    echo: bool = False  # the answer begins with the prompt
    cache_salt: str | None = None
    origins: Mapping[str, Origin] = dataclasses.field(default_factory=dict)  # of tools, by the name that the model sees
    truncates: bool = False  # a chat that fills the context loses its oldest turns

    @property
    def compiles(self) -> bool:
        """Whether it may need a grammar."""
        chat = self.chat
        return bool(self.settings.constraint or (chat and (chat.constrains or chat.reasoning_budget is not None)))

    def requests(self, encoder: PromptEncoder, api_key: str | None = None) -> list[Request]:
        """One for each choice. This tokenizes and compiles grammars, so it is not for the event loop."""
        more = self.settings.constraint or self.settings.logit_bias or (self.chat and self.chat.tools)
        with encoding(encoder, None if more else self.field, self.chat):
            prompts = [self._latest(encoder, one) for one in self.prompts] if self.truncates else self.prompts
            checked = [encoder.request(prompt, self.settings, chat=self.chat) for prompt in prompts]
        owner = owner_of(api_key, self.cache_salt)
        return number_samples(replace(one, owner=owner) for one in checked for _ in range(self.samples))

    def _latest(self, encoder: PromptEncoder, messages: Any) -> Prompt:
        """With a quarter of the context free for the answer. The instructions and the question in hand stay."""

        def fits(chat: Prompt, room: int) -> bool:
            try:
                return len(encoder.encode(chat, chat=self.chat or True)) + room <= encoder.max_context
            except PromptTooLongError:
                return False

        def from_(start: int) -> Prompt:
            asked = [one for one in messages[: start + 1] if one["role"] == "user"][-1:]
            return [*opening, *asked, *messages[start + (messages[start]["role"] == "user") :]]

        opening = list(takewhile(lambda one: one["role"] in ("system", "developer"), messages))
        starts = [at for at in range(len(opening), len(messages)) if messages[at]["role"] != "tool"]
        if not starts or fits(messages, 1):
            return messages
        room = max(min(self.settings.max_new_tokens, encoder.max_context // 4), 1)
        return from_(starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: fits(from_(at), room))])


@contextmanager
def encoding(encoder: PromptEncoder, field: str | None, chat: ChatOptions | None) -> Iterator[None]:
    """The encoder's refusals as a client should read them. Its own advice names flags of the command line.

    `field` is the one to blame, if only one can be at fault.
    """
    if chat and not encoder.tokenizer.chat_template:
        raise ApiError(400, "This model has no chat template. Use /v1/completions.", param=field)
    try:
        yield
    except PromptTooLongError as error:
        raise ContextError(error.tokens, encoder.max_context, field) from None
    except InputError as error:
        raise ApiError(400, str(error), code="invalid_value", param=field) from None
