"""From a row of the input to requests that fit the job."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from gaudi_spec.apis.batch import BatchLine, ask
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.decoding.request import Request
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError, require
from gaudi_spec.jobs.job import Job
from gaudi_spec.workloads.prompt_set import InputRow, Prompt, PromptSet
from gaudi_spec.workloads.rules import Rules

if TYPE_CHECKING:
    from gaudi_spec.apis.reading import Asked

_LONGEST_TOKEN = 64  # in characters
_SAMPLES = {"temperature", "top_p", "top_k", "min_p"}


class RowSequence(NamedTuple):
    prompt: Prompt
    request: Request
    verbatim: bool = False  # the ids are the prompt's own text and no more


@dataclass(frozen=True, eq=False)
class RowRequests:
    """A row, with the sequences that answer it or the reason why none can."""

    index: int
    row: InputRow
    settings: Settings  # as asked, before the context and the chat's grammar have changed them
    sequences: list[RowSequence] = field(default_factory=list)
    chat: bool = False
    asked: Asked | None = None
    error: InputError | None = None
    seconds: float = 0.0  # spent on tokenizing


class JobInputs:
    def __init__(self, job: Job, rows: PromptSet, encoder: PromptEncoder) -> None:
        self.rows, self.encoder = rows, encoder
        self._job = job
        # A word is other tokens in the middle of a line than at its start.
        forms = dict.fromkeys(form for word in job.bad_words for form in (word, f" {word.lstrip()}"))
        self.settings = replace(job.settings, bad_words_ids=tuple(map(self.word_ids, forms)))
        self._options = ChatOptions()
        if job.rules == Rules.ONE_FIELD:
            self.settings = replace(self.settings, eos_token_ids=encoder.eos_token_ids)
            self._options = ChatOptions(continue_final_message=False)
        # Where some rows are chats, so are the texts among them, or one file would be answered in two ways.
        among_chats = rows.has_chats and job.rules == Rules.CURRENT and bool(encoder.tokenizer.chat_template)
        self.texts_are_chats = job.use_chat_template or among_chats
        if job.use_chat_template:
            self._encode("?", self._options)  # a missing template is the job's fault, not one prompt's

    def word_ids(self, word: str) -> tuple[int, ...]:
        return tuple(self.encoder.tokenizer.encode(word.encode(errors="replace").decode(), add_special_tokens=False))

    def all(self, length: int | None = None) -> Iterator[RowRequests]:
        return (self.read(index, row, length) for index, row in enumerate(self.rows))

    def read(self, index: int, row: InputRow, length: int | None = None) -> RowRequests:
        """`length` simulates a prompt of that many tokens."""
        start = time.perf_counter()
        try:
            require(row.error is None, str(row.error))
            item = self._line(index, row, row.line) if row.line else self._prompt(index, row, length)
        except InputError as error:
            return RowRequests(index, row, self.settings, error=error)
        return replace(item, seconds=time.perf_counter() - start)

    def count(self, item: RowRequests) -> int:
        """The row's sequences. One that cannot be decoded has a record for each that the flags ask for."""
        return len(item.sequences) or self._job.num_return_sequences

    def as_read(self, sequence: RowSequence) -> str:
        """The text that the answer continues."""
        if sequence.verbatim and isinstance(sequence.prompt, str):
            return sequence.prompt
        text: str = self.encoder.tokenizer.decode(sequence.request.prompt_ids, skip_special_tokens=True)
        return text

    def _prompt(self, index: int, row: InputRow, length: int | None) -> RowRequests:
        job, prompt = self._job, row.prompt
        options = self._options if self.texts_are_chats or not isinstance(prompt, str) else None
        kept = prompt
        if job.max_input_tokens and isinstance(prompt, str):
            kept = prompt[: job.max_input_tokens * _LONGEST_TOKEN]  # the rest is cut anyway, and may be a whole book
        whole = self._encode(kept, options)
        ids = self._cut(whole, chat=bool(options))
        if length:
            ids = (ids + ids[-1:] * length)[:length]  # as upstream does
        request = self.encoder.request(ids, self.settings, chat=options if job.rules == Rules.CURRENT else None)
        verbatim = not options and kept == prompt and ids == whole
        sequences = [RowSequence(prompt, replace(request, sample=n), verbatim) for n in range(job.num_return_sequences)]
        return RowRequests(index, row, self.settings, sequences, chat=bool(options))

    def _line(self, index: int, row: InputRow, line: BatchLine) -> RowRequests:
        job, flags = self._job, self.settings.given
        flags.pop("max_new_tokens", None)
        if not job.default_length or line.provider is None:
            flags["max_new_tokens"] = self.settings.max_new_tokens
        if line.provider is None:  # a plain record with settings beside its prompt; the flags say the rest
            prompt, body = row.prompt, line.body
            if isinstance(prompt, str) and (self.texts_are_chats or "tools" in body):
                prompt = prompt and [{"role": "user", "content": prompt}]
            require(prompt, "The prompt is empty. Give some text.")
            if self.settings.greedy and _SAMPLES.isdisjoint(body):
                flags["temperature"] = 0
            if job.num_return_sequences > 1:
                body = {"n": job.num_return_sequences} | body
            line = line._replace(body=body | {"prompt" if isinstance(prompt, str) else "messages": prompt})
        asked = ask(line, flags, self.settings.max_new_tokens, job.system_prompt)
        query = asked.query
        prompts: list[Any] = list(query.prompts)
        if job.max_input_tokens:
            whole = (self.encoder.encode(one, chat=query.chat or False) for one in prompts)
            query = replace(query, prompts=[self._cut(ids, chat=bool(query.chat)) for ids in whole])
        requests = query.requests(self.encoder)
        if line.provider is None:
            prompts = [row.prompt]
        elif not query.chat:
            prompts = [one if isinstance(one, str) else self.encoder.tokenizer.decode(one) for one in prompts]
        sequences = [RowSequence(prompts[at // query.samples], request) for at, request in enumerate(requests)]
        return RowRequests(index, row, query.settings, sequences, bool(query.chat), asked)

    def _encode(self, prompt: Prompt, chat: ChatOptions | None) -> list[int]:
        return self.encoder.encode(prompt, chat=chat or False, system_prompt=self._job.system_prompt)

    def _cut(self, ids: list[int], *, chat: bool) -> list[int]:
        """The first --max_input_tokens; of a chat, also the template's last ones, which ask for the answer."""
        length, ending = self._job.max_input_tokens, 0
        if not 0 < length < len(ids):
            return ids
        if chat:
            pairs = zip(reversed(ids), reversed(self._encode("0", self._options)), strict=False)
            ending = min(sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)), length - 1)
        return ids[: length - ending] + ids[len(ids) - ending :]
