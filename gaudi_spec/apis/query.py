"""What a client asks for, whichever API it speaks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gaudi_spec.apis.errors import ApiError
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

    @property
    def compiles(self) -> bool:
        """Whether it may need a grammar."""
        chat = self.chat
        return bool(self.settings.constraint or (chat and (chat.constrains or chat.reasoning_budget is not None)))

    def requests(self, encoder: PromptEncoder, api_key: str | None = None) -> list[Request]:
        """One for each choice. This tokenizes and compiles grammars, so it is not for the event loop."""
        more = self.settings.constraint or self.settings.logit_bias or (self.chat and self.chat.tools)
        with encoding(encoder, None if more else self.field, self.chat):
            checked = [encoder.request(prompt, self.settings, chat=self.chat) for prompt in self.prompts]
        owner = owner_of(api_key, self.cache_salt)
        return number_samples(replace(one, owner=owner) for one in checked for _ in range(self.samples))


@contextmanager
def encoding(encoder: PromptEncoder, field: str | None, chat: ChatOptions | None) -> Iterator[None]:
    """The encoder's refusals as a client should read them. Its own advice names flags of the command line.

    `field` is the one to blame, if only one can be at fault.
    """
    if chat and not encoder.tokenizer.chat_template:
        raise ApiError(400, "This model has no chat template. Use /v1/completions.", param=field)
    try:
        yield
    except PromptTooLongError:
        message = f"The prompt leaves no room for an answer in a context of {encoder.max_context:,} tokens."
        raise ApiError(400, message, code="context_length_exceeded", param=field) from None
    except InputError as error:
        raise ApiError(400, str(error), code="invalid_value", param=field) from None
