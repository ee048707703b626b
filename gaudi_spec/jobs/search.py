"""Beam, constrained and contrastive search. Our loop does not serve them, so the mixin passes them to its parent."""

from __future__ import annotations

import transformers

from gaudi_spec.errors import require
from gaudi_spec.jobs.inputs import JobInputs
from gaudi_spec.jobs.job import Job
from gaudi_spec.mixin.attach import adapt
from gaudi_spec.stock.engine import StockEngine


def check_search(job: Job) -> None:
    flag = job.search.flag
    require(
        flag in (None, "--num_beams") or int(transformers.__version__.split(".")[0]) < 5,
        f"{flag} needs a search that transformers 5 no longer has. Install transformers 4.55, or drop the flag.",
    )


def set_up_search(engine: StockEngine, job: Job, inputs: JobInputs) -> None:
    search = job.search
    adapt(engine.model)
    if search.penalty_alpha:
        engine.generate_kwargs["penalty_alpha"] = search.penalty_alpha
    if search.force_words:
        engine.generate_kwargs["force_words_ids"] = [list(inputs.word_ids(f" {word}")) for word in search.force_words]
    engine.generate_kwargs["num_beams"] = search.num_beams
    engine.generate_kwargs["num_return_sequences"] = job.num_return_sequences
