"""A request while it holds a row, and the one path by which its tokens are committed."""

from collections.abc import Callable
from typing import Any

from gaudi_spec.decoding.noise import Noise, Use
from gaudi_spec.decoding.penalties import Penalties
from gaudi_spec.decoding.request import NO_TOKEN, Choice, Completion, FinishReason, Origin, Request, Token
from gaudi_spec.decoding.text import TextStream


class Row:
    """The state of one sequence: its text, how much of it the target has read, and when it ends."""

    def __init__(self, request: Request, index: int, tokenizer: Any, vocab_size: int, clock: Callable[[], float]):
        self.request = request
        self.settings = settings = request.settings
        self.index = index
        self.completion = Completion(request)
        self.ids = list(request.prompt_ids)  # the prompt, then the committed tokens
        self.cached = 0  # how many of them are in the target's cache
        self.prefilling = True
        self.checkpoints: list[int] = []  # lengths at which a runner with recurrent state should save it
        self.long = False  # whether they were read as a text past the target's `rope_switch`
        self.noise = Noise(request)
        self.penalties = Penalties(request, self.ids, vocab_size)
        self._ends = settings.eos_token_ids or ()
        self._past_end = False
        self._text = TextStream(tokenizer, self.ids, settings.stop, request.reply_format.markers)
        self._parser = request.reply_format.parser()
        self._clock = clock
        self._began = clock()

    @property
    def remaining(self) -> int:
        return self.settings.max_new_tokens - len(self.completion.token_ids)

    @property
    def uncached(self) -> int:
        return len(self.ids) - self.cached

    @property
    def unscored(self) -> int:
        """The prompt's tokens whose log-probabilities are still to be found."""
        scored = 1 + len(self.completion.prompt_logprobs)
        return len(self.request.prompt_ids) - scored if self.settings.prompt_logprobs else 0

    @property
    def fixed_length(self) -> bool:
        return self.settings.num_assistant_tokens is not None

    @property
    def uses_rejection(self) -> bool:
        # A caller's processor may keep state, so it cannot be shown drafts, and a grammar drops drafts after they were
        # drawn. The coupled rule bears both.
        coupled = self.settings.greedy or self.request.processor or self.request.matcher
        return self.settings.acceptance == "rejection" and not coupled

    def draft_key(self, depth: int) -> tuple[int, int]:
        """The assistant's noise for the token `depth` places ahead."""
        position = len(self.ids) + depth
        if self.uses_rejection:  # fresh each round: the pacer has seen the drafts that were thrown away
            return self.noise.key(position, Use.DRAFT, attempt=len(self.ids))
        return self.noise.key(position)

    def commit(self, choice: Choice, origin: Origin) -> Token:
        """Append one token, drafted or not, and apply every way of stopping to it."""
        completion, token = self.completion, choice.token
        if not self.settings.max_new_tokens:
            completion.finish_reason, completion.first_token_seconds = "length", self._clock() - self._began
            return Token(completion, NO_TOKEN, "", origin, completion.finish_reason)
        self.ids.append(token)
        completion.token_ids.append(token)
        completion.error = self.penalties.commit(token)
        if choice.logprob is not None:
            completion.logprobs.append(choice.logprob)
        completion.accepted += origin != "target"
        completion.tokens_past_eos += self._past_end
        self._past_end |= token in self._ends

        ends = token in self._ends and not self.settings.ignore_eos
        text = self._text.end(token) if ends else self._text.push(token)
        completion.finish_reason = self._finish_reason(ends)
        if completion.finish_reason:
            text += self._text.flush()
        delta = self._parser.feed(text, last=completion.finish_reason is not None)
        completion.add(delta)

        elapsed = self._clock() - self._began
        if len(completion.token_ids) == 1:
            completion.first_token_seconds = elapsed
        completion.decoding_seconds = elapsed - completion.first_token_seconds
        details = choice.logprob, choice.top_logprobs, delta.reasoning, delta.tool_calls
        return Token(completion, token, delta.text, origin, completion.finish_reason, *details)

    def _finish_reason(self, ends: bool) -> FinishReason | None:
        asked = self.request.should_stop is not None and self.request.should_stop(self.ids)
        if self.completion.error:
            return "error"
        if ends:
            return "eos"
        if asked or self._text.stopped:
            return "stop"
        return None if self.remaining else "length"
