"""One call of the library's `generate` that only supplies logits, a step at a time. We choose the tokens.

So every setting, and a seed, means what it does in our loop.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Generator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.request import NO_TOKEN, Choice, Request, Token
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling import host_sampler
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.host.profiler import Profiler
from gaudi_spec.runners.torch.twin import twin
from gaudi_spec.stock.batch import Library, explained, padded


class SteppedBatch:
    def __init__(self, library: Library, requests: Sequence[Request], prompts: PromptEncoder) -> None:
        self._library = library
        self._model = twin(library.model)  # some models keep their state in their modules, and calls take turns
        vocab_size = self._model.config.get_text_config().vocab_size
        self._rows = [Row(one, at, prompts.tokenizer, vocab_size, time.perf_counter) for at, one in enumerate(requests)]
        # The profiler belongs to the calling thread.
        self._threaded = not library.options.gaudi.profiling_steps
        self._steps: queue.SimpleQueue[list[Token] | BaseException | None] = queue.SimpleQueue()
        self._go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def steps(self) -> Generator[list[Token], None, None]:
        """The tokens of each step. `generate` cannot yield, so it has a thread, which runs only while we wait."""
        worker = threading.Thread(target=self._work, name="stock", daemon=True)
        if self._threaded:
            worker.start()
        else:
            self._work()
        try:
            while (step := self._steps.get()) is not None:
                if isinstance(step, BaseException):
                    raise step
                yield step
                self._go_on.put(True)
        finally:
            self._go_on.put(False)
            if worker.is_alive():
                worker.join()

    def _work(self) -> None:
        try:
            with explained(), torch.no_grad():
                self._generate()
            self._steps.put(None)
        except BaseException as error:  # Ctrl-C too, which then follows the tokens so far
            self._steps.put(error)

    def _generate(self) -> None:
        for row in self._rows:
            if row.unscored:
                self._score(row)
        if not (longest := max(row.remaining for row in self._rows)):
            self._steps.put([row.commit(Choice(NO_TOKEN), "target") for row in self._rows])
            return
        ids, mask = padded([row.request.prompt_ids for row in self._rows], max(len(row.ids) for row in self._rows))
        self._model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=longest,
            do_sample=False,
            use_cache=True,
            eos_token_id=None,
            pad_token_id=0,
            logits_processor=transformers.LogitsProcessorList([self._choose]),
            stopping_criteria=transformers.StoppingCriteriaList([self._ends]),
        )

    def _score(self, row: Row) -> None:
        logits = self._model(torch.tensor([row.ids]), use_cache=False).logits[0]
        for token, scores in zip(row.ids[1:], logits, strict=False):
            choice = host_sampler.with_logprobs(token, scores.float().numpy(), row.settings.logprobs or 0)
            row.completion.prompt_logprobs.append(choice)

    def _choose(self, _: Tensor, logits: Tensor) -> Tensor:
        """The logits processor. It commits each row's token, and leaves the library's greedy search no other."""
        forced, tokens = torch.full_like(logits, -torch.inf), []
        for row in self._rows:
            if not row.completion.finish_reason:
                (choices,) = host_sampler.choose(logits[row.index][None].float(), [row], [Draft()])
                row.completion.rounds = len(row.completion.token_ids)
                tokens.append(row.commit(next(choices), "target"))
            forced[row.index, row.ids[-1]] = 0
        if self._library.profiled:
            Profiler.step_for_library()
        self._steps.put(tokens)
        return forced

    def _ends(self, *_: Any, **__: Any) -> bool:
        """The stopping criterion, in which the thread waits until the next step is wanted."""
        cancelled = self._threaded and not self._go_on.get()
        return cancelled or all(row.completion.finish_reason for row in self._rows)
