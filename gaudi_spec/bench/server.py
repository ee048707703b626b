"""Times a server from outside, as its clients see it."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, pairwise
from statistics import median
from typing import Any, NamedTuple

from gaudi_spec.bench.report import grid
from gaudi_spec.engine.statistics import ratio
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.workloads.prompt_set import Prompt

_HEADER = ("clients", "requests", "tokens/s in all", "tokens/s each", "first token", "at worst", "longest pause")


class TimedAnswer(NamedTuple):
    arrivals: list[float]  # of its chunks, in seconds since it was asked for
    prompt_tokens: int
    tokens: int

    @property
    def longest_pause(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.arrivals)), default=0.0)


class Client:
    """Asks for greedy, streamed answers. Each request has a `cache_salt` of its own, so none gains from another."""

    def __init__(self, api: Any, model: str | None, chat: bool, length: int) -> None:
        self._api, self._chat, self._length = api, chat, length
        self._model = model or _first_model(api)
        self.ask("Hello", max_tokens=2)  # the first call imports and builds much

    def ask(self, prompt: Prompt, on_chunk: Callable[[], object] = lambda: None, **fields: Any) -> TimedAnswer:
        began, arrivals, usage = time.perf_counter(), [], None
        endpoint, content = self._api.completions, {"prompt": prompt}
        if self._chat:
            messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            endpoint, content = self._api.chat.completions, {"messages": messages}
        fields = {"max_tokens": self._length, "temperature": 0, "cache_salt": secrets.token_hex(16)} | fields
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        with endpoint.create(model=self._model, **content, **streaming, extra_body=fields) as chunks:
            for chunk in chunks:
                usage = chunk.usage or usage
                if any(map(_is_output, chunk.choices or ())):
                    arrivals.append(time.perf_counter() - began)
                    on_chunk()
        if not (usage and arrivals):
            raise GaudiSpecError("The server's stream ended without an answer or its `usage`. See the server's log.")
        return TimedAnswer(arrivals, usage.prompt_tokens, usage.completion_tokens)


def load_table(client: Client, prompts: Sequence[Prompt], counts: Sequence[int]) -> str:
    """Every number of clients gets the same requests, and each client sends its next when it has an answer."""
    requests, rows = list(islice(cycle(prompts), max(len(prompts), 2 * max(counts)))), []
    for count in counts:
        began, pool = time.perf_counter(), ThreadPoolExecutor(count)
        try:
            coming = pool.map(client.ask, requests)
            answers = list(progress_bar(coming, description=f"{count} at once", total=len(requests), logged=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        seconds, tokens = time.perf_counter() - began, sum(answer.tokens for answer in answers)
        each = ratio(tokens - len(answers), sum(answer.arrivals[-1] - answer.arrivals[0] for answer in answers))
        firsts = [answer.arrivals[0] for answer in answers]
        waits = median(firsts), max(firsts), max(answer.longest_pause for answer in answers)
        rows.append(
            (
                str(count),
                str(len(answers)),
                f"{tokens / seconds:.1f}",
                f"{each:.1f}",
                *(f"{wait:.2f} s" for wait in waits),
            )
        )
    return grid(_HEADER, rows)


def beside_a_long_prompt(client: Client, prompt: Prompt, text: str) -> str:
    alone, flowing = client.ask(text, max_tokens=1), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(client.ask, prompt, flowing.set, ignore_eos=True)
        stream.add_done_callback(lambda _: flowing.set())
        flowing.wait()
        beside = client.ask(text, max_tokens=1)
    return (
        f"A prompt of {alone.prompt_tokens:,} tokens gets its first token after {alone.arrivals[0]:.2f} s alone, and "
        f"{beside.arrivals[0]:.2f} s beside a stream, whose longest pause is {stream.result().longest_pause:.2f} s."
    )


def _first_model(api: Any) -> str:
    try:
        return str(api.models.list().data[0].id)
    except (AttributeError, LookupError, TypeError, ValueError):  # a web page, or other JSON
        raise GaudiSpecError("The server lists no model. Check --url, or name one with --model.") from None


def _is_output(choice: Any) -> bool:
    """A chat's stream opens with the role alone, before the prompt is read."""
    delta = getattr(choice, "delta", None)
    return bool(choice.finish_reason or delta is None or any(delta.model_dump(exclude={"role"}).values()))
