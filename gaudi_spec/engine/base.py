"""What the assisted engine and the stock one have in common, and all that most callers need."""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from typing import Any, Protocol, TypeVar, overload

from gaudi_spec.decoding.request import Completion, Request, Token
from gaudi_spec.decoding.settings import ROOM, Settings
from gaudi_spec.engine.arguments import Made, Tokenized, check_batch_size, make_requests, split_prompts, unfinished
from gaudi_spec.engine.prompts import Prompt, PromptEncoder
from gaudi_spec.engine.statistics import Statistics
from gaudi_spec.errors import TooLittleMemoryError, require

_log = logging.getLogger(__name__)

Self = TypeVar("Self")
Tokens = Generator[Token, None, None]  # closing it cancels the rest


class Session(Protocol):
    """Requests that come and go between steps, as a server's do."""

    @property
    def busy(self) -> bool:
        """Whether any request has not ended."""

    def submit(self, request: Request) -> None:
        """Queue a request."""

    def cancel(self, request: Request | None = None) -> None:
        """Drop a request, or all of them."""

    def advance(self) -> list[Token]:
        """Take one step, and return the tokens committed in it."""


class BaseEngine(Protocol):
    prompts: PromptEncoder
    statistics: Statistics

    @property
    def runner_name(self) -> str:
        """What executes the target, as in --runner."""

    @property
    def descriptions(self) -> dict[str, str]:
        """How the "Target" is executed, and the "Assistant" if there is one."""

    def session(self, rows: int, capacity: int) -> AbstractContextManager[Session]:
        """For up to `rows` texts of `capacity` tokens at once. Nothing else decodes while it is open."""

    def run(self, requests: Iterable[Request], *, batch_size: int = 1) -> Tokens:
        """The committed tokens of all the requests, `batch_size` at a time."""

    def reserve(self, rows: int, capacity: int) -> None:
        """Make room for `rows` texts of `capacity` tokens, and compile what that needs, ahead of any timing."""

    def reset(self) -> None:
        """Start clean: no cached prefix, no record of drafts and no statistics."""

    def advice(self) -> str | None:
        """Why the assistant did not pay in the latest run, if it did not."""

    def close(self) -> None:
        """Release threads, processes and devices."""

    @property
    def tokenizer(self) -> Any:
        """The target's."""
        return self.prompts.tokenizer

    def rows_that_fit(self, rows: int, capacity: int) -> int:
        """Reserve as many of these rows as memory allows: a default length must not make a batch fail."""
        for fitting in range(rows, 0, -1):
            try:
                self.reserve(fitting, capacity)
                break
            except TooLittleMemoryError:
                if fitting == 1:
                    raise
        if fitting < rows:
            _log.warning(
                "Memory holds %d of the %d rows of %d tokens. A lower max_new_tokens allows more.",
                fitting,
                rows,
                capacity,
            )
        return fitting

    @overload
    def generate(
        self,
        prompt: Tokenized,
        settings: Settings | None = None,
        *,
        chat: bool = False,
        system_prompt: str | None = None,
        batch_size: int = 1,
        **changes: Any,
    ) -> Any: ...

    @overload
    def generate(
        self,
        prompt: Prompt,
        settings: Settings | None = None,
        *,
        chat: bool = False,
        system_prompt: str | None = None,
        batch_size: int = 1,
        **changes: Any,
    ) -> Completion: ...

    @overload
    def generate(
        self,
        prompt: Iterable[Prompt],
        settings: Settings | None = None,
        *,
        chat: bool = False,
        system_prompt: str | None = None,
        batch_size: int = 1,
        **changes: Any,
    ) -> list[Completion]: ...

    def generate(
        self,
        prompt: Any,
        settings: Settings | None = None,
        *,
        chat: bool = False,
        system_prompt: str | None = None,
        batch_size: int = 1,
        **changes: Any,
    ) -> Any:
        """Decode a prompt to a `Completion`, or several prompts to a list of them in the same order.

        Further keywords set fields of `settings`, or a chat's options, such as `tools`. Among several, a prompt that
        cannot be decoded gets the finish reason "error".
        """
        prompts, several = split_prompts(prompt)
        made = make_requests(self.prompts, prompts, settings, chat, system_prompt, changes)
        requests = [one.request for one in made if not one.error]
        if (rows := min(check_batch_size(batch_size), len(requests))) > 1:
            capacity = max(len(one.prompt_ids) + one.settings.max_new_tokens for one in requests)
            if any(one.settings.max_new_tokens == ROOM for one in made):
                batch_size = self.rows_that_fit(rows, capacity)
        done = {token.request: token.completion for token in self.run(requests, batch_size=batch_size)}
        completions = [done.get(one.request) or Completion(one.request, finish_reason="error") for one in made]
        for one, completion in zip(made, completions, strict=True):
            completion.error = one.error or completion.error or unfinished(completion, one.settings)
        return completions if several else completions[0]

    def stream(
        self,
        prompt: Prompt | Tokenized,
        settings: Settings | None = None,
        *,
        chat: bool = False,
        system_prompt: str | None = None,
        **changes: Any,
    ) -> Iterator[Token]:
        """One prompt's tokens as they are committed. Closing the iterator cancels the rest."""
        prompts, _ = split_prompts(prompt)
        require(len(prompts) == 1, f"stream takes one prompt, not {len(prompts)}. Pass a list to generate.")
        return self._stream(make_requests(self.prompts, prompts, settings, chat, system_prompt, changes)[0])

    def _stream(self, made: Made) -> Iterator[Token]:
        with closing(self.run([made.request])) as tokens:
            for token in tokens:
                if token.finish_reason:
                    token.completion.error = token.completion.error or unfinished(token.completion, made.settings)
                yield token

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
