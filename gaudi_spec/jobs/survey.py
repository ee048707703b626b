"""A look at every row before the weights are loaded: what is wrong, how much there is, and what is done already."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from itertools import islice

from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.errors import require
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.jobs.inputs import JobInputs, RowRequests
from gaudi_spec.jobs.job import Job
from gaudi_spec.jobs.journal import Journal
from gaudi_spec.jobs.resume import START_OVER
from gaudi_spec.workloads.rules import Rules

logger = logging.getLogger(__name__)

_ERRORS_NAMED = 5
_REPEATED_ANSWERS, _REPEATED_TOKENS = 8, 100


@dataclass
class Survey:
    sequences: int = 0
    capacity: int = 0  # the slots that the longest needs
    stale: list[tuple[int, int]] = field(default_factory=list)  # in the journal, and to be decoded again


def survey(job: Job, inputs: JobInputs, journal: Journal | None) -> Survey:
    """A bad --prompt is refused. A file's bad rows are named now, and recorded later."""
    rows, found, failures, named = inputs.rows, Survey(), 0, []
    for index, row in enumerate(progress_bar(rows, description="Checking", unit="prompt")):
        for length in job.simulate_dyn_prompt or (None,):
            item = inputs.read(index, row, length)
            for request in (one.request for one in item.sequences):
                prompt = max(len(request.prompt_ids), job.max_input_tokens)
                found.capacity = max(found.capacity, prompt + request.settings.max_new_tokens)
            if item.error:
                message = f"Prompt {index + 1}: {item.error}" if len(rows) > 1 else str(item.error)
                require(job.from_file, message)
                failures += 1
                named += [message] * (failures <= _ERRORS_NAMED)
        found.sequences += inputs.count(item)
        if journal is not None:
            found.stale += [(index, sample) for sample in _stale(item, inputs, journal)]
    if journal is not None and job.rules < Rules.CURRENT and job.settings.stop:
        require(
            not any(generation.reasoning for generation in journal),
            "Cannot resume: the run's release let --stop end an answer within its reasoning, and this one does not. "
            f"Finish it with gaudi-spec 0.1.0. {START_OVER}",
        )
    require(found.capacity, f"No prompt can be decoded. {''.join(named[:1])}")
    for message in named:
        logger.warning("%s", message)
    if failures:
        logger.warning("%d of %d prompts will be recorded as errors.", failures, len(rows))
    found.capacity = job.options.max_context or min(found.capacity, inputs.encoder.max_context)
    return found


def check_repeats(engine: BaseEngine, inputs: JobInputs, journal: Journal) -> None:
    """For a run that did not record its instruction set: its first answers must come out the same again."""
    kept = (
        (item.index, one.request, generation.token_ids[:_REPEATED_TOKENS])
        for item in inputs.all()
        for sample, one in enumerate(item.sequences)
        if (generation := journal.get(item.index, sample)) and generation.token_ids
    )
    for index, request, ids in islice(kept, _REPEATED_ANSWERS):
        least = min(request.settings.min_new_tokens, len(ids))
        settings = replace(request.settings, max_new_tokens=len(ids), min_new_tokens=least)
        require(
            [token.id for token in engine.run([replace(request, settings=settings)])] == ids,
            f"Cannot resume, as the answer to prompt {index + 1} comes out otherwise here. Most likely the run began "
            f"on another instruction set: name that one in GAUDI_SPEC_ISA, on a CPU that has it. {START_OVER}",
        )


def _stale(item: RowRequests, inputs: JobInputs, journal: Journal) -> list[int]:
    """The answers that were cut and now have more room. A provider's response is made of all its answers at once."""
    done, stale = [], []
    for sample in range(inputs.count(item)):
        if not (generation := journal.get(item.index, sample)):
            continue
        sequence = item.sequences[sample] if item.sequences else None
        require(
            not generation.token_ids or (sequence and generation.output.startswith(inputs.as_read(sequence))),
            f"Cannot resume, as the model would now read prompt {item.index + 1} otherwise than it did. "
            f"Finish the run with the releases of gaudi-spec and transformers that began it. {START_OVER}",
        )
        done.append(sample)
        room = sequence.request.settings.max_new_tokens if sequence else 0
        stale += [sample] * (generation.finish_reason == "length" and len(generation.token_ids) < room)
    whole = not stale and len(done) == inputs.count(item)
    return done if item.row.line and item.row.line.provider and not whole else stale
