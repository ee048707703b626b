"""Beam, constrained and contrastive search. Our loop does not serve them, so the mixin passes them to its parent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import transformers

from gaudi_spec.cli.inputs import Inputs
from gaudi_spec.cli.job import Job
from gaudi_spec.decoding.request import Request
from gaudi_spec.errors import require
from gaudi_spec.mixin import adapt
from gaudi_spec.prompts import PromptEncoder
from gaudi_spec.runners.stock import StockEngine


def check_search(job: Job) -> None:
    flag = job.search.flag
    require(
        flag in (None, "--num_beams") or int(transformers.__version__.split(".")[0]) < 5,
        f"{flag} needs a search that transformers 5 no longer has. Install transformers 4.55, or drop the flag.",
    )


def set_up_search(engine: StockEngine, job: Job, inputs: Inputs) -> None:
    search = job.search
    adapt(engine.model)
    if search.penalty_alpha:
        engine.generate_kwargs["penalty_alpha"] = search.penalty_alpha
    if search.force_words:
        engine.generate_kwargs["force_words_ids"] = [list(inputs.word_ids(f" {word}")) for word in search.force_words]
    engine.generate_kwargs["num_beams"] = search.num_beams
    engine.prompts = _RankingEncoder(**vars(engine.prompts), returned=job.num_return_sequences)


@dataclass(frozen=True)
class _RankingEncoder(PromptEncoder):
    """In a search, a sample's number is its beam's rank, so a repeated prompt starts from the best one again."""

    returned: int = 1

    def request(self, *args: Any, sample: int = 0, **hooks: Any) -> Request:
        return super().request(*args, sample=sample % self.returned, **hooks)
