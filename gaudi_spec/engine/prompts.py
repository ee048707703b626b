"""Turns what users give as a prompt into a checked request."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from gaudi_spec.decoding.request import Request
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import InputError, PromptTooLongError, first_line, require

if TYPE_CHECKING:
    from torch import Tensor

# Text, chat messages or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_CHARACTERS_A_TOKEN = 64  # a text longer than this for each token of context is refused without tokenizing it


def join_parts(content: Any) -> Any:
    """A message's content as text, if it came as a list of text parts in OpenAI's format."""
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "\n".join(part["text"] for part in content)
    return content


@dataclass(frozen=True)
class PromptEncoder:
    """It needs no weights, so prompts can be checked before any are loaded."""

    tokenizer: Any  # may be None, if prompts come as ids and no text is wanted
    max_context: int
    eos_token_ids: tuple[int, ...]
    vocab_size: int | None = None

    def encode(self, prompt: Prompt, *, chat: bool = False, system_prompt: str | None = None) -> list[int]:
        """Messages always go through the chat template; text does with `chat` or a system prompt."""
        usable = isinstance(prompt, Sequence) and not isinstance(prompt, bytes | bytearray)
        require(
            usable, f"A prompt is text, a list of chat messages or a list of token ids, not {type(prompt).__name__}."
        )
        require(len(prompt), "The prompt is empty. Give some text.")
        if not isinstance(prompt, str) and all(isinstance(token, Integral) for token in prompt):
            require(system_prompt is None, "A system prompt cannot be added to token ids. Give text or messages.")
            return [int(token) for token in prompt]  # type: ignore[arg-type]
        require(self.tokenizer is not None, "This model came without a tokenizer. Give token ids.")
        if isinstance(prompt, str) and not chat and system_prompt is None:
            return self._tokenize(prompt, add_special_tokens=True)
        messages: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if system_prompt is not None:
            messages.insert(0, {"role": "system", "content": system_prompt})
        return self._tokenize(self._render(messages), add_special_tokens=False)  # the template has them

    def request(
        self,
        prompt: Prompt,
        settings: Settings,
        *,
        sample: int = 0,
        processor: Callable[[list[int], Tensor], Tensor] | None = None,
        should_stop: Callable[[list[int]], bool] | None = None,
    ) -> Request:
        """An answer that would outgrow the context is cut there, and finishes with the reason "length"."""
        ids = self.encode(prompt)
        if len(ids) >= self.max_context:
            raise self._too_long(f"{len(ids):,} tokens")
        ends = self.eos_token_ids if settings.eos_token_ids is None else settings.eos_token_ids
        for token in (
            min(ids),
            max(ids),
            *(settings.eos_token_ids or ()),
            *(token for word in settings.bad_words_ids for token in word),
        ):
            require(
                token >= 0 and (self.vocab_size is None or token < self.vocab_size),
                f"Token id {token} is outside the model's vocabulary. Use the tokenizer that belongs to the model.",
            )
        require(self.tokenizer is not None or not settings.stop, "Stop strings need the tokenizer. Pass it.")
        most = min(settings.max_new_tokens, self.max_context - len(ids))
        settings = replace(
            settings, max_new_tokens=most, min_new_tokens=min(settings.min_new_tokens, most), eos_token_ids=ends
        )
        return Request(tuple(ids), settings, sample, processor, should_stop)

    def _render(self, messages: list[Any]) -> str:
        require(
            all(isinstance(message, Mapping) and "role" in message for message in messages),
            'Each chat message needs a "role" and a "content".',
        )
        messages = [{**one, "content": join_parts(one["content"])} if "content" in one else one for one in messages]
        require(
            not any(isinstance(message.get("content"), list) for message in messages),
            'Of a message\'s parts, only those with a "text" can be read. Leave out the others.',
        )
        require(
            self.tokenizer.chat_template,
            "This model has no chat template. Give plain text, without --use_chat_template or --system_prompt, "
            "or choose an instruction-tuned model.",
        )
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # templates are programs, and raise what they like
            raise InputError(f"The model's chat template refuses these messages: {first_line(error)}") from None

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > _CHARACTERS_A_TOKEN * max(self.max_context, 4096):
            raise self._too_long(f"{len(text):,} characters")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt is not valid Unicode text. Save or type it as UTF-8.") from None
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        require(ids, "The prompt is empty once it is tokenized. Give some text.")
        return ids

    def _too_long(self, length: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"The prompt has {length}, which leaves no room for an answer in a context of {self.max_context:,} tokens. "
            "Shorten it, or cut it with --max_input_tokens."
        )
