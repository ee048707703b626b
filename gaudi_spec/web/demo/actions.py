"""What the page's buttons do."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator

import gradio as gr

from gaudi_spec.decoding.settings import Settings, unescape_stop
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError, PromptTooLongError, require
from gaudi_spec.web.demo import views
from gaudi_spec.web.demo.comparison import Comparison, Worker

_REFRESH_SECONDS = 0.2  # the browser often runs on the cores that are being timed
_MOST_VISITORS = 16


class Actions:
    """A press only changes what a page is to show. One stream for each page shows it, since Gradio mixes up two."""

    def __init__(self, prompts: PromptEncoder, worker: Worker, model_context: int) -> None:
        self._prompts, self._worker = prompts, worker
        self._shown: dict[str | None, Comparison | str] = {}  # for each open page: its latest, or why that was refused
        larger = f", or restart the demo with --max_context of up to {model_context:,}"
        context = f"the context of {prompts.max_context:,} tokens"
        remedy = f"Shorten it{larger if model_context > prompts.max_context else ''}."
        self._too_long = f"The prompt leaves no room for an answer in {context}. {remedy}"
        self._cramped = f"The prompt takes the rest of {context}. {remedy}"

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
    ) -> None:
        await self.cancel(visitor)
        try:
            require(len(self._worker.pending) < _MOST_VISITORS, "Too many visitors are waiting. Try again in a moment.")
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
            text = prompt if prompt and not prompt.isspace() else ""  # which is refused
            request = self._prompts.request(self._prompts.encode(text, chat=chat), settings)
        except InputError as error:
            self._shown[visitor.session_hash] = self._too_long if isinstance(error, PromptTooLongError) else str(error)
        else:
            cramped = self._cramped if request.settings.max_new_tokens < length else None
            comparison = Comparison(request, random_seed=seed is None, cramped=cramped)
            self._shown[visitor.session_hash] = comparison
            self._worker.submit(comparison)

    async def watch(self, visitor: gr.Request) -> AsyncIterator[views.Board]:
        while isinstance(shown := self._shown.get(visitor.session_hash), Comparison):
            if self._worker.stopped:
                shown.over = True
            over = shown.over
            yield views.board(shown, self._prompts.tokenizer, self._worker.ahead_of(shown))
            if over:
                return
            await asyncio.sleep(_REFRESH_SECONDS)
        yield views.blank_board(shown)

    async def cancel(self, visitor: gr.Request) -> None:
        if isinstance(shown := self._shown.get(visitor.session_hash), Comparison):
            shown.over = True

    async def leave(self, visitor: gr.Request) -> None:
        await self.cancel(visitor)
        self._shown.pop(visitor.session_hash, None)
