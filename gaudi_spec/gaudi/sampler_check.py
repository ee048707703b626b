"""Proof that the card chooses the tokens that the host would."""

from __future__ import annotations

import time
from functools import cache

import numpy as np
import torch

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.noise import exponentials
from gaudi_spec.decoding.request import Choice, Request
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.sampling import device_sampler, host_sampler
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.runners.checks import FailedCheck, find_problem, report

_VOCABULARY = 1000
_SETTINGS = (
    Settings(repetition_penalty=3.0, bad_words_ids=((7,),)),
    Settings(do_sample=True, seed=1),
    Settings(do_sample=True, seed=2, temperature=1.5, top_k=5),
    Settings(do_sample=True, seed=3, top_p=0.5, min_p=0.02),
)


@cache
def sampler_problem() -> str | None:
    """If only the noise is off, it is drawn on the host from then on, and greedy decoding loses nothing."""
    if problem := find_problem(_noise_problem):
        report(FailedCheck("the Gaudi's sampling noise", problem, "The host draws it instead, which is slower."))
        device_sampler.HOST_NOISE.add("hpu")
    rows = [
        Row(Request(tuple(range(0, _VOCABULARY, 2)), settings), index, None, _VOCABULARY, time.perf_counter)
        for index, settings in enumerate(_SETTINGS)
    ]
    drafts = [Draft("lookup", [1, 3, 5])] * len(rows)
    logits = 2 * torch.randn(4 * len(rows), _VOCABULARY, generator=torch.Generator().manual_seed(0))
    logits[0, 7] = 20  # the banned word would win
    on_card = device_sampler.choose(logits.to("hpu"), rows, drafts)
    for row, ours, theirs in zip(rows, on_card, host_sampler.choose(logits, rows, drafts), strict=True):
        for guess in (*drafts[0].tokens, 0):
            if next(ours) != next(theirs):
                return "it chooses other tokens than the host."
            row.commit(Choice(guess), "lookup")  # the host chooses each token only once the one before is committed
    return None


def _noise_problem() -> str | None:
    """The hash needs int32 products that wrap around, and an HPU's might saturate."""
    ids = np.arange(0, 1 << 18, 61, dtype=np.int32)
    words = np.array([[0], [-1], [0x7FFFFFFF], [-123456789]], np.int32), np.array([[1], [5], [-9], [1 << 30]], np.int32)
    on_card = exponentials(*(torch.from_numpy(array).to("hpu") for array in (ids, *words))).cpu().numpy()
    same = np.allclose(on_card, exponentials(ids, *words), rtol=1e-2, atol=1e-6)
    return None if same else "it differs from the host's."
