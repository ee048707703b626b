"""OpenAI's /v1/completions."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import field_validator

from gaudi_spec.apis.answer import Answer, AnswerChoice, Event, finite
from gaudi_spec.apis.choices import ChoicesBody, ChoicesWriter
from gaudi_spec.apis.generation import Alternatives, constraint_of
from gaudi_spec.apis.query import Query
from gaudi_spec.apis.schema import Json


class CompletionsBody(ChoicesBody):
    unsupported: ClassVar = ChoicesBody.unsupported | {"tool_choice": ("auto", "none"), "add_special_tokens": (True,)}

    prompt: list[Any]
    logprobs: Alternatives | None = None
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        for prompts in ([prompt], prompt):
            if isinstance(prompts, list) and prompts and all(isinstance(one, str) or _is_ids(one) for one in prompts):
                return prompts
        raise ValueError("Give a text, a list of token ids, or a list of those")

    def query(self, flags: Mapping[str, Any]) -> Query:
        settings = self._settings(flags, constraint_of(self.response_format), usual_length=16)
        settings = replace(settings, logprobs=self.logprobs, prompt_logprobs=self.echo and self.logprobs is not None)
        return replace(self._query(self.prompt, "prompt", settings), samples=self.n, echo=self.echo)


class CompletionsWriter(ChoicesWriter):
    _prefix, _whole_object, _chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, answer: Answer, body: CompletionsBody) -> None:
        super().__init__(answer, body)
        self._offsets = [_Offset() for _ in answer.choices]

    def _content(self, event: Event) -> Json:
        prompt = self._prompt(event.choice) if event.first and self.answer.query.echo else ""
        return {"text": prompt + "".join(delta.text for delta in event.deltas)}

    _delta = _content

    def _logprobs(self, event: Event) -> Json:
        echo, offset = self.answer.query.echo, self._offsets[event.choice.index]
        # Evaluation harnesses take the last entry after an echo for the new token, so end-of-text is listed there.
        new = [token for token in event.tokens if echo or token.finish_reason != "eos"]
        ids = [token.id for token in new]
        scores: list[Any] = list(new)
        offsets: list[int] = []
        if echo and event.first:
            prompt_ids, prompt = event.choice.request.prompt_ids, self._prompt(event.choice)
            starts = [offset.advance(self.answer.spell(token)) for token in prompt_ids]
            added = offset.characters - len(prompt)  # by the tokenizer: a first token, or a leading space
            offsets = [max(start - added, 0) for start in starts]
            offset.characters = len(prompt)
            ids, scores = [*prompt_ids, *ids], [None, *event.choice.completion.prompt_logprobs, *scores]
        return {
            "tokens": [self._name(token) for token in ids],
            "token_logprobs": [score and finite(score.logprob) for score in scores],
            "top_logprobs": [  # here the chosen token is always listed
                score and self._by_name([*score.top_logprobs, (token, score.logprob)])
                for token, score in zip(ids, scores, strict=True)
            ],
            "text_offset": offsets + [offset.advance(self.answer.spell(token.id)) for token in new],
        }

    def _by_name(self, logprobs: Sequence[tuple[int, float]]) -> dict[str, float]:
        """Of two tokens that are spelled alike, the likelier is kept."""
        named: dict[str, float] = {}
        for token, logprob in logprobs:
            named.setdefault(self._name(token), finite(logprob))
        return named

    def _prompt(self, choice: AnswerChoice) -> str:
        given = self.answer.query.prompts[choice.index // self.answer.query.samples]
        if isinstance(given, str):
            return given
        return b"".join(map(self.answer.spell, choice.request.prompt_ids)).decode(errors="replace")


class _Offset:
    """Counts the whole characters of a text that comes as bytes."""

    def __init__(self) -> None:
        self.characters = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, token: bytes) -> int:
        """Where this token starts."""
        start = self.characters
        self.characters += len(self._decoder.decode(token))
        return start


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(type(token) is int for token in prompt)
