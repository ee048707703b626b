"""Tokens as OpenAI's response objects, whole or in chunks."""

from __future__ import annotations

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gaudi_spec.decoding.request import Completion, Request, Token

Json = dict[str, Any]

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", None: None}
_NEVER = -9999.0  # OpenAI's stand-in for the logarithm of 0, which JSON lacks


class Answer(ABC):
    """The response to one HTTP request. Its choices are `requests`, in order."""

    _prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(self, model: str, requests: Sequence[Request], samples: int, spell: Callable[[int], bytes]) -> None:
        self.requests = requests
        self._head = {"id": f"{self._prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._indices = {request: index for index, request in enumerate(requests)}
        self._samples = samples  # choices for each prompt
        self._spell = spell
        self._finished: dict[int, Completion] = {}

    @property
    def finished(self) -> bool:
        return len(self._finished) == len(self.requests)

    def whole(self, tokens: list[Token]) -> Json:
        choices = list(self._choices(tokens, streamed=False))
        return self._head | {"object": self._whole_object, "choices": choices, "usage": self._usage()}

    def opening_chunks(self) -> list[Json]:
        return []

    def chunks(self, tokens: list[Token]) -> list[Json]:
        return [self._chunk(choice) for choice in self._choices(tokens, streamed=True)]

    def usage_chunk(self) -> Json:
        return self._chunk() | {"usage": self._usage()}

    def _chunk(self, *choices: Json) -> Json:
        return self._head | {"object": self._chunk_object, "choices": choices}

    def _choices(self, tokens: list[Token], streamed: bool) -> Iterator[Json]:
        by_choice: dict[int, list[Token]] = {}
        for token in tokens:
            by_choice.setdefault(self._indices[token.request], []).append(token)
        for index, own in sorted(by_choice.items()):
            text, last, logprobs = "".join(token.text for token in own), own[-1], None
            if last.finish_reason:
                self._finished[index] = last.completion
            if last.logprob is not None:
                logprobs = self._logprobs(index, [token for token in own if token.finish_reason != "eos"])
            if text or logprobs or last.finish_reason:
                reason = _FINISH_REASONS[last.finish_reason]
                yield {"index": index, **self._content(text, streamed), "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        completions = self._finished.values()
        firsts = [self._finished[index] for index in range(0, len(self.requests), self._samples)]
        prompt = sum(len(one.request.prompt_ids) for one in firsts)
        new = sum(len(one.token_ids) for one in completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(one.accepted for one in completions),
                "rejected_prediction_tokens": sum(one.drafted - one.accepted for one in completions),
            },
        }

    def _name(self, token: int) -> str:
        return self._spell(token).decode(errors="backslashreplace")

    @abstractmethod
    def _content(self, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: list[Token]) -> Json: ...


class ChatAnswer(Answer):
    _prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index} | choice) for index in range(len(self.requests))]

    def _content(self, text: str, streamed: bool) -> Json:
        return {"delta": {"content": text}} if streamed else {"message": {"role": "assistant", "content": text}}

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            return {"token": self._name(token), "logprob": _finite(logprob), "bytes": list(self._spell(token))}

        content = [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top_logprobs]}
            for token in tokens
        ]
        return {"content": content}


class TextAnswer(Answer):
    _prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, requests: Sequence[Request], samples: int, spell: Callable[[int], bytes]) -> None:
        super().__init__(model, requests, samples, spell)
        self._offsets = [_Offset() for _ in requests]

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [  # here the chosen token is always listed
                {self._name(one): _finite(logprob) for one, logprob in (*token.top_logprobs, (token.id, token.logprob))}
                for token in tokens
            ],
            "text_offset": [self._offsets[index].advance(self._spell(token.id)) for token in tokens],
        }


class _Offset:
    """Counts the whole characters of a text that comes as bytes."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0

    def advance(self, token: bytes) -> int:
        """Where this token starts."""
        start = self._characters
        self._characters += len(self._decoder.decode(token))
        return start


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _NEVER else _NEVER
