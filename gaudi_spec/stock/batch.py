"""One call of the library's `generate` that chooses the tokens itself: a search, or any decoding on an HPU."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from gaudi_spec.decoding.request import Request, Token
from gaudi_spec.decoding.row import Choice, Row
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import GaudiSpecError, InputError, first_line
from gaudi_spec.host.profiler import Profiler
from gaudi_spec.models.config import rope_type
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.support import RECURRENT_FAMILIES, TESTED_FAMILIES
from gaudi_spec.runners.torch.twin import twin

# The ones left out have layers that read the padding, or count it among their positions.
_IGNORE_PADDING = {"bloom", "mpt", *TESTED_FAMILIES} - {"granitemoehybrid", "llama4_text", "ministral3"}
_IGNORE_PADDING -= RECURRENT_FAMILIES


class StockLibrary:
    """transformers' `generate`. optimum-habana's is a subclass."""

    finish: Callable[[], None] | None = None
    profiled = True

    def __init__(self, model: Any, options: LoadOptions) -> None:
        self.model = twin(model).eval()
        # Settings alone decide how to decode, whatever the checkpoint suggests.
        self.model.generation_config = transformers.GenerationConfig()
        self.keywords: dict[str, Any] = {}
        self.options = options
        self.takes_batches = _ignores_padding(model.config.get_text_config())

    @property
    def searches(self) -> bool:
        """Whether a token is only known at the end, as in a beam search."""
        return self.keywords.get("num_beams", 1) > 1

    def prompt_width(self, longest: int, limit: int) -> int:
        return longest

    def generate(self, ids: Tensor, mask: Tensor, settings: Settings, seed: int, **keywords: Any) -> Tensor:
        if settings.ignore_eos and not settings.min_new_tokens:
            keywords["eos_token_id"] = None
        elif settings.ignore_eos:  # the minimum length must know the end-of-text tokens, and the stop must not
            ban = transformers.MinNewTokensLengthLogitsProcessor(
                ids.shape[1], settings.min_new_tokens, list(settings.eos_token_ids or ()), device=ids.device
            )
            keywords |= {"eos_token_id": None, "min_new_tokens": None, "logits_processor": [ban]}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return self.model.generate(ids, attention_mask=mask, **keywords)


class StockBatch:
    """Requests with the same settings, padded on the left."""

    def __init__(self, library: StockLibrary, requests: Sequence[Request], prompts: PromptEncoder) -> None:
        self._library = library
        self._settings = settings = requests[0].settings
        for name in _beyond_library(requests):
            raise InputError(f"The stock runner has no {name} in a search, on a Gaudi or for this model. Leave it out.")
        self._now = time.perf_counter()  # as the rows see it, since tokens may be committed after they were made
        self._first_at: float | None = None
        vocab_size = library.model.config.get_text_config().vocab_size
        self._rows = [Row(one, at, prompts.tokenizer, vocab_size, lambda: self._now) for at, one in enumerate(requests)]
        longest = max(len(one.prompt_ids) for one in requests)
        self._width = (
            library.prompt_width(longest, prompts.max_context - settings.max_new_tokens)
            if library.takes_batches
            else longest
        )
        ends_early = not settings.ignore_eos or settings.stop or any(one.should_stop for one in requests)
        self._stepwise = not library.searches and bool(ends_early)
        self._steps = 0
        self._unread: Tensor | None = None  # [rows, length]: the text so far, where steps do not read it back
        self._committed: list[Token] = []

    def tokens(self) -> Iterator[Token]:
        """All tokens at once, as an HPU's streams belong to the calling thread. Ctrl-C follows the tokens so far."""
        try:
            with _explained():
                self._generate()
        except KeyboardInterrupt:
            self._commit_unread()
            yield from self._committed
            raise
        yield from self._committed

    def _generate(self) -> None:
        library, width = self._library, self._width
        texts = [row.request.prompt_ids for row in self._rows]
        if library.searches:  # a prompt's samples are its best beams, and a repeated prompt starts from the best again
            samples = library.keywords.get("num_return_sequences", 1)
            texts = list(dict.fromkeys(texts))
        else:
            samples = 1
        ids, mask = _padded(texts, width)
        keywords = _keywords(self._settings, library.keywords) | {"num_return_sequences": samples}
        keywords["stopping_criteria"] = transformers.StoppingCriteriaList([self._after_step])
        seed = int.from_bytes(self._rows[0].noise.key(0), "little") % 2**31
        sequences = library.generate(ids, mask, self._settings, seed, **keywords)[:, width:].tolist()
        self._unread = None
        if self._stepwise:
            return
        ended = time.perf_counter()
        for row in self._rows:
            at = row.index
            if library.searches:
                at = texts.index(row.request.prompt_ids) * samples + row.request.sample % samples
            for step, token in enumerate([*sequences[at], *(self._settings.eos_token_ids or ())[:1]]):
                self._now = ended if step else self._first_at or ended
                self._commit(row, Choice(token))

    def _after_step(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        """The stopping criterion, which the library calls once for each new token."""
        self._steps += 1
        if self._library.profiled:
            Profiler.step_for_library()
        if self._stepwise or self._first_at is None:
            tokens = input_ids.cpu()[:, self._width + self._steps - 1].tolist()
            self._now = time.perf_counter()
            self._first_at = self._first_at or self._now
        if not self._stepwise:
            self._unread = None if self._library.searches else input_ids
            return False
        for row, token in zip(self._rows, tokens, strict=True):
            self._commit(row, Choice(token))
        return all(row.completion.finish_reason for row in self._rows)

    def _commit_unread(self) -> None:
        if self._unread is not None:
            self._now = time.perf_counter()
            texts = self._unread.cpu()[:, self._width : self._width + self._steps].tolist()
            for row, tokens in zip(self._rows, texts, strict=True):
                for token in tokens:
                    self._commit(row, Choice(token))

    def _commit(self, row: Row, choice: Choice) -> None:
        if not row.completion.finish_reason:
            row.completion.rounds = len(row.completion.token_ids)
            self._committed.append(row.commit(choice, "target"))


def _ignores_padding(text: Any) -> bool:
    """Only where that is known. No probe could tell: MiniMax M3 shows its padding only past thousands of tokens."""
    return text.model_type in _IGNORE_PADDING and rope_type(text) != "longrope"


def _padded(texts: Sequence[Sequence[int]], width: int) -> tuple[Tensor, Tensor]:
    """Ids and their mask. A row is padded on the left with its own first token, which a penalty has seen anyway."""
    ids = torch.tensor([[text[0]] * (width - len(text)) + list(text) for text in texts])
    return ids, torch.tensor([[0] * (width - len(text)) + [1] * len(text) for text in texts])


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except GaudiSpecError:
        raise
    except (AssertionError, ImportError, NotImplementedError, OSError, ValueError) as error:
        raise GaudiSpecError(
            f"The stock runner's generate refused: {first_line(error)} Change those settings."
        ) from error


def _beyond_library(requests: Sequence[Request]) -> Iterator[str]:
    if any(one.processor for one in requests):
        yield "logits processor"
    if any(one.matcher for one in requests):
        yield "constraint"
    settings = requests[0].settings
    if settings.logprobs is not None or settings.prompt_logprobs or not settings.max_new_tokens:
        yield "log-probabilities"
    yield from settings.biases


def _keywords(settings: Settings, further: dict[str, Any]) -> dict[str, Any]:
    ends = list(settings.eos_token_ids or ())
    keywords = {
        "max_new_tokens": settings.max_new_tokens,
        "min_new_tokens": settings.min_new_tokens or None,
        "do_sample": not settings.greedy,
        "repetition_penalty": settings.repetition_penalty,
        "bad_words_ids": [list(word) for word in settings.bad_words_ids] or None,
        "eos_token_id": ends or None,
        "pad_token_id": ends[0] if ends else 0,
        "use_cache": True,
    }
    if not settings.greedy:
        keywords |= {
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "min_p": settings.min_p or None,
        }
    if not settings.greedy or further.get("penalty_alpha"):
        keywords["top_k"] = settings.top_k
    return keywords | further
