"""A request while it holds a row, and the one path by which its tokens are committed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gaudi_spec.decoding.noise import Noise, Use
from gaudi_spec.decoding.penalties import Penalties
from gaudi_spec.decoding.preference import CallPreference
from gaudi_spec.decoding.reply import Delta, ReplyParser, Verbatim
from gaudi_spec.decoding.request import NO_TOKEN, Choice, Completion, FinishReason, Origin, Request, Token
from gaudi_spec.decoding.text import Stops, TextStream


class Sampling(NamedTuple):
    """What shapes a row's distribution. The rows of a batch often agree in it."""

    temperature: float = 0  # 0 if greedy
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0


class Row:
    """The state of one sequence: its text, how much of it the target has read, and when it ends."""

    def __init__(self, request: Request, index: int, tokenizer: Any, vocab_size: int, clock: Callable[[], float]):
        self.request = request
        self.settings = settings = request.settings
        self.index = index
        self.vocab_size = vocab_size
        self.completion = Completion(request)
        self.ids = list(request.prompt_ids)  # the prompt, then the committed tokens
        self.cached = 0  # how many of them are in the target's cache
        self.prefilling = True
        self.checkpoints: list[int] = []  # lengths at which a runner with recurrent state should save it
        self.long = False  # whether they were read as a text past the target's `rope_switch`
        self.remaining = settings.max_new_tokens
        self.fixed_length = settings.num_assistant_tokens is not None
        self.greedy = settings.greedy
        self.sampling = Sampling(*(() if self.greedy else (getattr(settings, name) for name in Sampling._fields)))
        # A caller's processor may keep state, so it cannot be shown drafts, and a grammar drops drafts after they were
        # drawn. The coupled rule bears both.
        coupled = self.greedy or request.processor or request.matcher
        self.uses_rejection = settings.acceptance == "rejection" and not coupled
        self.noise = Noise(request)
        self.penalties = Penalties(request, self.ids, vocab_size)
        self._ends = settings.eos_token_ids or ()
        self._past_end = False
        # Until it has chosen between a call and text.
        self.preference = CallPreference(request.text_matcher) if request.text_matcher else None
        reply = request.reply_format
        self._parser = None if reply.parser is Verbatim else reply.parser()
        in_text = [stop for stop in settings.stop if self._parser and not any(one in stop for one in reply.structure)]
        anywhere = [stop for stop in settings.stop if stop not in in_text]
        self._text, self._text_stops = TextStream(tokenizer, self.ids, anywhere, reply.markers), Stops(in_text)
        self._clock = clock
        self._began = clock()

    @property
    def uncached(self) -> int:
        return len(self.ids) - self.cached

    @property
    def unscored(self) -> int:
        """The prompt's tokens whose log-probabilities are still to be found."""
        scored = 1 + len(self.completion.prompt_logprobs)
        return len(self.request.prompt_ids) - scored if self.settings.prompt_logprobs else 0

    def draft_key(self, depth: int) -> bytes:
        """The assistant's noise for the token `depth` places ahead."""
        position = len(self.ids) + depth
        if self.uses_rejection:  # fresh each round: the planner has seen the drafts that were thrown away
            return self.noise.key(position, Use.DRAFT, attempt=len(self.ids))
        return self.noise.key(position)

    def draft_keys(self, count: int) -> list[bytes]:
        """Those of the next `count` places."""
        return list(map(self.draft_key, range(count))) if self.uses_rejection else self.noise.keys(len(self.ids), count)

    def commit(self, choice: Choice, origin: Origin) -> Token:
        """Append one token, drafted or not, and apply every way of stopping to it."""
        completion, (token, logprob, top_logprobs) = self.completion, choice
        if not self.remaining:
            completion.finish_reason, completion.first_token_seconds = "length", self._clock() - self._began
            return Token(completion, NO_TOKEN, "", origin, completion.finish_reason)
        self.ids.append(token)
        completion.token_ids.append(token)
        self.remaining -= 1
        completion.error = self.penalties.commit(token)
        if logprob is not None:
            completion.logprobs.append(logprob)
        completion.accepted += origin != "target"
        completion.tokens_past_eos += self._past_end
        ends = False
        if token in self._ends:
            self._past_end, ends = True, not self.settings.ignore_eos

        self._text.armed = len(completion.token_ids) > self.settings.min_new_tokens
        text = self._text.end(token) if ends else self._text.push(token)
        reason = self._finish_reason(ends)
        if reason:
            text += self._text.flush()
        if self._parser is None:
            completion.text += text
        else:
            delta = self._parse(self._parser, text, last=reason is not None)
            completion.add(delta)
            text, reason = delta.text, "stop" if self._text_stops.stopped and reason != "error" else reason
            if self.preference and (completion.text.strip() or not self.preference.commit(token)):
                self.preference = None
        completion.finish_reason = reason

        elapsed = self._clock() - self._began
        if len(completion.token_ids) == 1:
            completion.first_token_seconds = elapsed
        completion.decoding_seconds = elapsed - completion.first_token_seconds
        # A frozen class sets its fields one by one, which would take as long as all of the above.
        committed = object.__new__(Token)
        vars(committed).update(completion=completion, id=token, text=text, origin=origin, finish_reason=reason)
        if logprob is not None:
            vars(committed).update(logprob=logprob, top_logprobs=top_logprobs)
        if self._parser is not None:
            vars(committed).update(reasoning=delta.reasoning, tool_calls=delta.tool_calls, call_piece=delta.call_piece)
        return committed

    def _parse(self, parser: ReplyParser, text: str, *, last: bool) -> Delta:
        delta, stops = parser.feed(text, last), self._text_stops
        if not stops.strings:
            return delta
        text = stops.release(delta.text, armed=self._text.armed)
        if last or delta.tool_calls or delta.call_piece:  # no stop string goes across a call
            text += stops.flush()
        return delta._replace(text=text, call_piece=None if stops.stopped else delta.call_piece)

    def _finish_reason(self, ends: bool) -> FinishReason | None:
        asked = self.request.should_stop is not None and self.request.should_stop(self.ids)
        if self.completion.error:
            return "error"
        if ends:
            return "eos"
        if asked or self._text.stopped:
            return "stop"
        return None if self.remaining else "length"
