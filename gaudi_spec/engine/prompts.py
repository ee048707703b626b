"""Turns what users give as a prompt into a checked request."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from numbers import Integral
from typing import TYPE_CHECKING, Any

from gaudi_spec.chat.messages import read_messages
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.chat.template import ChatTemplate
from gaudi_spec.chat.turn import Turn
from gaudi_spec.decoding.reply import ReplyFormat
from gaudi_spec.decoding.request import Request
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.grammar import compile_constraint
from gaudi_spec.errors import InputError, PromptTooLongError, require

if TYPE_CHECKING:
    from torch import Tensor

# Text, chat messages or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_CHARACTERS_A_TOKEN = 64  # a text longer than this for each token of context is refused without tokenizing it


def is_messages(prompt: Prompt) -> bool:
    return isinstance(prompt[0], Mapping)


@dataclass(frozen=True)
class PromptEncoder:
    """It needs no weights, so prompts can be checked before any are loaded."""

    tokenizer: Any  # may be None, if prompts come as ids and no text is wanted
    max_context: int
    eos_token_ids: tuple[int, ...]
    vocab_size: int | None = None
    parse_special_tokens: bool = False  # whether one that is typed inside a message is read as that token
    sampling: Mapping[str, float] = field(default_factory=dict, hash=False)  # generation_config.json's
    now: datetime | None = None  # what a chat template takes for the present; None: the clock's
    _templates: dict[str, ChatTemplate] = field(default_factory=dict, init=False, repr=False, compare=False)

    def encode(
        self, prompt: Prompt, *, chat: bool | ChatOptions = False, system_prompt: str | None = None
    ) -> list[int]:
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
            ids = self._encode_text(prompt)
        else:
            messages: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
            if system_prompt is not None:
                messages.insert(0, {"role": "system", "content": system_prompt})
            ids = self._encode_chat(messages, chat if isinstance(chat, ChatOptions) else ChatOptions())
        require(ids, "The prompt is empty once it is tokenized. Give some text.")
        return ids

    def request(
        self,
        prompt: Prompt,
        settings: Settings,
        *,
        chat: ChatOptions | None = None,
        sample: int = 0,
        processor: Callable[[list[int], Tensor], Tensor] | None = None,
        should_stop: Callable[[list[int]], bool] | None = None,
    ) -> Request:
        """An answer that would outgrow the context is cut there, and finishes with the reason "length".

        A chat's answer is parsed into reasoning, text and calls. With `chat`, ids are taken for a rendered one. So
        are ids that hold turns, under a constraint, which would else take the place of the reasoning.
        """
        settings = settings.with_defaults(self.sampling)
        ids = self.encode(prompt, chat=chat or False)
        constrained_chat = settings.constraint and not isinstance(prompt, str) and self._holds_turns(ids)
        if chat is None and (is_messages(prompt) or constrained_chat):
            chat = ChatOptions()
        if len(ids) >= self.max_context:
            raise self._too_long(f"{len(ids):,} tokens", len(ids))
        for token in (
            min(ids),
            max(ids),
            *(settings.eos_token_ids or ()),
            *(settings.logit_bias or ()),
            *(token for word in settings.bad_words_ids for token in word),
        ):
            require(
                token >= 0 and (self.vocab_size is None or token < self.vocab_size),
                f"Token id {token} is outside the model's vocabulary. Use the tokenizer that belongs to the model.",
            )
        require(self.tokenizer is not None or not settings.stop, "Stop strings need the tokenizer. Pass it.")
        asked, reply_format, text_only = settings.constraint, ReplyFormat(), None
        if chat and self.tokenizer is not None:
            turn = Turn(self._template, self.tokenizer, ids, chat)
            settings, text_only, reply_format = turn.constrain(settings), turn.text_only(settings), turn.reply_format
            asked = " with ".join(filter(None, (asked, "tools" if chat.tools else None))) or "reasoning_budget"
        elif self.tokenizer is not None:  # without its markers, an answer's channels would run together
            reply_format = ReplyFormat(self._template.markers.as_spellings)
        ends = self.end_tokens(ids, chat=bool(chat)) if settings.eos_token_ids is None else settings.eos_token_ids
        most = min(settings.max_new_tokens, self.max_context - len(ids))
        settings = replace(
            settings,
            max_new_tokens=most,
            min_new_tokens=min(settings.min_new_tokens, most),
            eos_token_ids=ends,
            ignore_eos=settings.ignore_eos and not settings.constraint,
        )
        matcher = compile_constraint(settings, self.tokenizer, self.vocab_size, asked)
        request = Request(tuple(ids), settings, sample, processor, should_stop, matcher, reply_format)
        if text_only is None:
            return request
        text_only = replace(text_only, eos_token_ids=ends)
        return replace(request, text_matcher=compile_constraint(text_only, self.tokenizer, self.vocab_size, asked))

    def end_tokens(self, ids: Sequence[int], *, chat: bool = False) -> tuple[int, ...]:
        """The checkpoint's, and for a rendered chat those that end a turn: many list only the base model's."""
        if self.tokenizer is None or not (chat or self._holds_turns(ids)):
            return self.eos_token_ids
        ends = self._template.turn_ends(self.eos_token_ids)
        known = (token for token in ends if self.vocab_size is None or token < self.vocab_size)
        return tuple(dict.fromkeys((*self.eos_token_ids, *known)))

    def _holds_turns(self, ids: Sequence[int]) -> bool:
        return self.tokenizer is not None and not self._template.turn_tokens.isdisjoint(ids)

    @property
    def _template(self) -> ChatTemplate:
        """Made again if the caller has given the tokenizer another."""
        source = str(self.tokenizer.chat_template)
        if source not in self._templates:
            self._templates[source] = ChatTemplate(self.tokenizer, self.now)
        return self._templates[source]

    def _encode_chat(self, messages: list[Any], options: ChatOptions) -> list[int]:
        messages = read_messages(messages)
        self._check_length(sum(len(str(message["content"])) for message in messages))
        # Each takes a token at least, and the time to render them may grow with the square of their number.
        if (count := sum(1 + len(one.get("tool_calls", ())) for one in messages)) > max(self.max_context, 4096):
            raise self._too_long(f"{count:,} messages and calls", count)
        text = self._template.render(messages, options, parse_special_tokens=self.parse_special_tokens)
        self._check_text(text)
        if self.parse_special_tokens:
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return self._template.control.encode(text)

    def _encode_text(self, text: str) -> list[int]:
        self._check_text(text)
        ids: list[int] = self.tokenizer.encode(text, verbose=False)
        # A text that has been through a template has its own start-of-text token.
        doubled = ids[:2] == [self.tokenizer.bos_token_id] * 2 and self.tokenizer.encode("a")[0] == ids[0]
        return ids[1:] if doubled else ids

    def _check_text(self, text: str) -> None:
        self._check_length(len(text))
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt is not valid Unicode text. Save or type it as UTF-8.") from None

    def _check_length(self, characters: int) -> None:
        if characters > _CHARACTERS_A_TOKEN * max(self.max_context, 4096):
            raise self._too_long(f"{characters:,} characters", characters // 4)

    def _too_long(self, length: str, tokens: int) -> PromptTooLongError:
        error = PromptTooLongError(
            f"The prompt has {length}, which leaves no room for an answer in a context of {self.max_context:,} tokens. "
            "Shorten it, or cut it with --max_input_tokens."
        )
        error.tokens = tokens
        return error
