"""What the page's buttons do."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

from gaudi_spec.decoding.settings import Settings, unescape_stop
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError, PromptTooLongError, require
from gaudi_spec.web.demo import views
from gaudi_spec.web.demo.comparison import Comparison, Worker

_REFRESH_SECONDS = 0.2  # the browser often runs on the cores that are being timed
_MOST_VISITORS = 16


class Actions:
    def __init__(self, prompts: PromptEncoder, worker: Worker, model_context: int) -> None:
        self._prompts, self._worker = prompts, worker
        self._watched: dict[str | None, Comparison] = {}  # by each open page
        larger = f", or restart the demo with --max_context of up to {model_context:,}"
        self._too_long = (
            f"The prompt leaves no room for an answer in the context of {prompts.max_context:,} tokens. "
            f"Shorten it{larger if model_context > prompts.max_context else ''}."
        )

    async def compare(
        self,
        visitor: gr.Request,
        prompt: str,
        length: int,
        drafts: str,
        temperature: float,
        top_p: float,
        seed: int | None,
        chat: bool,
        stop: str,
    ) -> AsyncIterator[Any]:
        page = visitor.session_hash
        if earlier := self._watched.pop(page, None):
            earlier.over = True
        try:
            require(len(self._watched) < _MOST_VISITORS, "Too many visitors are waiting. Try again in a moment.")
            settings = Settings(
                max_new_tokens=length,
                do_sample=True,
                temperature=temperature,
                top_p=top_p,
                seed=secrets.randbits(32) if seed is None else seed,  # the two runs must share it
                stop=(unescape_stop(stop),) if stop else (),
                num_assistant_tokens=None if drafts == "auto" else int(drafts),
                prompt_lookup=True,
            )
            request = self._prompts.request(self._prompts.encode(prompt or "", chat=chat), settings)
        except InputError as error:
            yield views.blank_board(self._too_long if isinstance(error, PromptTooLongError) else str(error))
            return
        comparison = self._watched[page] = Comparison(request, random_seed=seed is None)
        self._worker.submit(comparison)
        try:
            while self._watched.get(page) is comparison:
                if self._worker.stopped:
                    comparison.over = True
                over = comparison.over
                yield views.board(comparison, self._prompts.tokenizer, self._worker.ahead_of(comparison))
                if over:
                    return
                await asyncio.sleep(_REFRESH_SECONDS)
            yield gr.skip()  # Gradio sends a run's last view once more as it ends, and a newer run has the page
        finally:
            comparison.over = True
            if self._watched.get(page) is comparison:
                del self._watched[page]

    async def cancel(self, visitor: gr.Request) -> None:
        if comparison := self._watched.get(visitor.session_hash):
            comparison.over = True
