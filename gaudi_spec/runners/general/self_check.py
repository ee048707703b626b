"""Finds out what a model can do, by comparing each way of reading a text with the model's own `generate`."""

from __future__ import annotations

import random
from typing import Any

import torch
import transformers
from torch import Tensor

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.checks import find_problem
from gaudi_spec.runners.general.cache import NARROW, TextCache
from gaudi_spec.runners.general.row import Abilities, GeneralRow
from gaudi_spec.runners.torch.self_check import TOLERANCES, distances
from gaudi_spec.runners.torch.twin import twin

_HEAD = 5  # the first of a prompt's two chunks
_PROMPT = _HEAD + NARROW + 1
_STEPS = 5
_LEAK = 0.03  # experts that gather their tokens round differently beside other tokens
# Faults that show only in texts of thousands of tokens.
_ONLY_STEPS = {
    "doge": "which of its tied keys a token attends to depends on the tokens that are read with it.",
    "moshi": "only its cache keeps to its sliding window, and not its mask.",
}


@torch.no_grad()
def find_abilities(model: Any, precision: str) -> tuple[Abilities, str | None]:
    """And why it gets no windows, if it does not. Raises `UnsupportedError` if even plain steps go wrong."""
    check = _Check(model, precision)
    if problem := find_problem(check.generate):
        raise UnsupportedError(f"transformers cannot decode with it: {problem}")
    known = _ONLY_STEPS.get(model.config.get_text_config().model_type)
    no_windows, no_chunks = known or find_problem(check.windows), known or find_problem(check.chunks)
    if no_windows and (problem := find_problem(check.steps)):
        raise UnsupportedError(f"it decodes right only inside its own generate: {problem}")
    return Abilities(windows=not no_windows, chunks=not no_chunks), no_windows


class _Check:
    """Each check returns its complaint, or None."""

    def __init__(self, model: Any, precision: str) -> None:
        self._model, self._exact = model, precision in ("float32", "float64")
        self._tolerance = 1e-3 if self._exact else TOLERANCES[precision]
        size = model.config.get_text_config().vocab_size
        self._draw, self._tokens = random.Random(0), range(size // 8, size // 2 + 1)
        self._text = self._noise(_PROMPT + _STEPS)
        self._expected = torch.empty(0)  # from the prompt's last token on

    def generate(self) -> None:
        model = twin(self._model)
        model.generation_config = transformers.GenerationConfig()
        ids = torch.tensor([self._text[:_PROMPT]]).to(model.device)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=_STEPS,
            prefix_allowed_tokens_fn=lambda _, so_far: [self._text[len(so_far)]],
            eos_token_id=None,
            pad_token_id=0,
            use_cache=True,
            return_dict_in_generate=True,
            output_logits=True,
        )
        self._expected = torch.cat([logits.float().cpu() for logits in output.logits])

    def steps(self) -> str | None:
        row = GeneralRow(self._model, Abilities())
        return self._compare([self._read(row, 0, _PROMPT), *(self._read(row, _PROMPT + at, 1) for at in range(2))])

    def windows(self) -> str | None:
        """Twice, with other drafts, since a rejected one must leave no trace, whatever the precision."""
        if not TextCache(self._model).croppable:
            return "its cache cannot be rolled back."
        runs = []
        for _ in range(2):
            row = GeneralRow(self._model, Abilities(windows=True))
            logits = [self._read(row, 0, _PROMPT), self._read(row, _PROMPT, 1, 3), self._read(row, _PROMPT + 1, 2, 2)]
            for drafts in (1, 2):  # as an assistant's, which are taken back together
                row.read(Window(0, _PROMPT + 2 + drafts, self._noise(1), 1, drafts=drafts))
            runs.append([*logits, self._read(row, _PROMPT + 3, 1)])
        leak = float(distances(*map(torch.cat, runs)).max())
        if not leak <= min(self._tolerance, _LEAK):
            return f"rejected drafts move its logits by {leak:.2g} of their spread."
        return self._compare(runs[0])

    def chunks(self) -> str | None:
        """Rounding could hide that a state is ignored, so that is looked for by itself."""
        first = TextCache(self._model)
        if not (first.is_standard or self._exact):
            return "its cache is of a kind that cannot be checked in this precision."
        first.read(self._text[:_HEAD], 0)
        saved = first.checkpoint()
        second, spoilt = saved.resume(first), saved.resume(first)
        first.read(self._text[:_HEAD] + self._noise(1), 0)
        logits = [second.read(self._text[:_PROMPT], 1), second.read(self._text[: _PROMPT + 1], 1)]
        for state in spoilt.recurrent_states:
            state += 1
        if spoilt.recurrent_states and torch.equal(spoilt.read(self._text[:_PROMPT], 1), logits[0]):
            return "its scan ignores the cached state."
        return self._compare(logits)

    def _read(self, row: GeneralRow, start: int, count: int, drafts: int = 0) -> Tensor:
        """The logits of the text's own tokens, or only of a prompt's last."""
        wanted, tokens = count if start else 1, self._text[start : start + count] + self._noise(drafts)
        return torch.cat(row.read(Window(0, start, tokens, wanted + drafts, drafts=drafts)))[:wanted]

    def _compare(self, pieces: list[Tensor]) -> str | None:
        logits = torch.cat(pieces)
        error = float(distances(logits, self._expected[: len(logits)]).mean())
        if error <= self._tolerance:  # NaN fails
            return None
        return f"its logits differ from plain decoding's by {error:.2g} of their spread (at most {self._tolerance:g})."

    def _noise(self, count: int) -> list[int]:
        return self._draw.choices(self._tokens, k=count)
