"""From the user's prompts to token ids that fit the job."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import takewhile

from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.jobs.job import Job
from gaudi_spec.workloads import Prompt

_LONGEST_TOKEN = 64  # in characters


@dataclass(frozen=True)
class Input:
    prompt: Prompt
    ids: list[int]
    chat: bool
    verbatim: bool  # the ids are the prompt's own text and no more


class Inputs:
    def __init__(self, job: Job, encoder: PromptEncoder) -> None:
        self._job = job
        self._encoder = encoder
        # A word is other tokens in the middle of a line than at its start.
        forms = dict.fromkeys(form for word in job.bad_words for form in (word, f" {word.lstrip()}"))
        self.settings = replace(job.settings, bad_words_ids=tuple(map(self.word_ids, forms)))
        if job.use_chat_template:
            self._encode("?")  # a missing template is the job's fault, not one prompt's

    def word_ids(self, word: str) -> tuple[int, ...]:
        return tuple(self._encoder.tokenizer.encode(word.encode(errors="replace").decode(), add_special_tokens=False))

    def read(self, prompt: Prompt, length: int | None = None) -> Input:
        """Raises `InputError` for a prompt that cannot be decoded. `length` simulates one of that many tokens."""
        job = self._job
        chat = job.use_chat_template or not isinstance(prompt, str)
        kept = prompt
        if job.max_input_tokens and isinstance(prompt, str):
            kept = prompt[: job.max_input_tokens * _LONGEST_TOKEN]  # the rest is cut anyway, and may be a whole book
        ids = whole = self._encode(kept)
        if 0 < job.max_input_tokens < len(ids):
            ids = self._cut(ids, job.max_input_tokens, chat)
        if length:
            ids = (ids + ids[-1:] * length)[:length]  # as upstream does
        self._encoder.request(ids, self.settings)  # for its checks
        return Input(prompt, ids, chat, verbatim=not chat and kept == prompt and ids == whole)

    def as_read(self, item: Input) -> str:
        """The text that the answer continues."""
        if item.verbatim and isinstance(item.prompt, str):
            return item.prompt
        text: str = self._encoder.tokenizer.decode(item.ids, skip_special_tokens=True)
        return text

    def capacity(self, longest_prompt: int) -> int:
        """The slots to reserve for each row."""
        needed = max(longest_prompt, self._job.max_input_tokens) + self.settings.max_new_tokens
        return self._job.options.max_context or min(needed, self._encoder.max_context)

    def _encode(self, prompt: Prompt) -> list[int]:
        return self._encoder.encode(prompt, chat=self._job.use_chat_template, system_prompt=self._job.system_prompt)

    def _cut(self, ids: list[int], length: int, chat: bool) -> list[int]:
        """The first tokens; of a chat, also the template's last ones, which ask for the answer."""
        ending = 0
        if chat:
            pairs = zip(reversed(ids), reversed(self._encode([{"role": "user", "content": "0"}])), strict=False)
            ending = min(sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)), length - 1)
        return ids[: length - ending] + ids[len(ids) - ending :]
