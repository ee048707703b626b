"""A job from its checkpoints to its report. This module imports torch."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from typing import Any

import transformers

from gaudi_spec.decoding.settings import SAMPLING
from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.errors import require
from gaudi_spec.gaudi.statistics import device_statistics
from gaudi_spec.jobs import notes, outputs, report
from gaudi_spec.jobs.inputs import JobInputs
from gaudi_spec.jobs.job import Job
from gaudi_spec.jobs.journal import RESUME, open_journal
from gaudi_spec.jobs.outcome import Outcome
from gaudi_spec.jobs.resume import Recipe, date_in, kernels_of, make_recipe
from gaudi_spec.jobs.run import JobRun
from gaudi_spec.loading.prepare import Prepared, prepare
from gaudi_spec.mixin.attach import adapt
from gaudi_spec.runners.native.build import load_library
from gaudi_spec.stock.engine import StockEngine
from gaudi_spec.workloads.prompt_set import PromptSet
from gaudi_spec.workloads.rules import Rules

logger = logging.getLogger(__name__)


def execute(job: Job, rows: PromptSet, device: str, earlier: Recipe | None) -> None:
    """`earlier` is the run that this one resumes."""
    _check_search(job)
    _check_lines(job, rows)
    with ExitStack() as stack:
        stack.enter_context(kernels_of(earlier))
        prepared = _prepare(job, rows.has_lines)
        encoder = prepared.prompts if job.rules == Rules.CURRENT else replace(prepared.prompts, sampling={})
        began, journal = earlier.began if earlier else datetime.now(), None
        settings = _record(job, rows, replace(prepared, prompts=encoder), device)
        if job.from_file and job.output_dir is not None:
            recipe = make_recipe(job, settings, prepared.target, began)
            journal = stack.enter_context(open_journal(job.output_dir, recipe, len(rows), resume=job.resume))
            began = began or date_in(
                (one.output for one in journal if one.output), str(encoder.tokenizer.chat_template)
            )
        prepared = replace(prepared, prompts=replace(encoder, now=began))
        inputs = JobInputs(job, rows, prepared.prompts)
        run = JobRun(job, inputs, device, journal)
        _note(job, inputs, prepared)

        engine = stack.enter_context(_loaded(prepared))
        if job.search.flag:
            assert isinstance(engine, StockEngine)
            _set_up_search(engine, job, inputs)
        outcome = run.run(engine)
        _report(job, rows, outcome, device, settings | {"runner": engine.runner_name})
        if outcome.interrupted:
            raise KeyboardInterrupt


def follow(job: Job) -> None:
    """On the other ranks of a launcher: execute rank 0's steps until it is done."""
    _prepare(job).load_follower().follow()


def _check_lines(job: Job, rows: PromptSet) -> None:
    require(
        not (rows.has_lines and job.search.flag),
        f"{job.search.flag} cannot apply each line's own settings. Drop it, or read the prompts with --column_name.",
    )
    require(
        not rows.provider or job.num_return_sequences == 1,
        'A batch line asks for several answers with its "n". Drop --num_return_sequences.',
    )


def _prepare(job: Job, has_lines: bool = False) -> Prepared:
    return prepare(job.model_name_or_path, job.assistant_model, job.options, job.demand(has_lines))


@contextmanager
def _loaded(prepared: Prepared) -> Iterator[BaseEngine]:
    engine, finished = prepared.load(), False
    try:
        yield engine
        finished = True
    finally:
        # Closing saves an FP8 measurement, and that of a broken run must not replace a whole one.
        if finished or not prepared.options.gaudi.quant_config:
            engine.close()


def _record(job: Job, rows: PromptSet, prepared: Prepared, device: str) -> dict[str, Any]:
    """The flags, with what they left open."""
    settings = replace(job, settings=job.settings.with_defaults(prepared.prompts.sampling)).record()
    settings |= {"device": device, "runner": prepared.runner}
    if prepared.target.from_hub:
        settings["model_revision"] = prepared.target.path.name  # the commit, since a branch moves
    if prepared.runner == "native":
        settings["instruction_set"] = load_library().instructions
    if job.from_file:
        settings["prompts_sha256"] = rows.sha256
    if rows.has_lines:
        settings["for_lines"] = {name: value for name, value in job.settings.given.items() if name in SAMPLING}
    return settings


def _note(job: Job, inputs: JobInputs, prepared: Prepared) -> None:
    rows = inputs.rows
    used = notes.ANY_SAMPLING if rows.has_lines else ["top_k"] * bool(job.search.penalty_alpha)
    notes.log_unneeded(prepared, job.assistant_model, job.settings, used)
    if rows.provider and job.use_chat_template and job.system_prompt is None:
        logger.info("%s", notes.not_needed("each line says whether it is a chat", "use_chat_template"))
    hints = []
    if inputs.encoder.tokenizer.chat_template and not (inputs.texts_are_chats or rows.provider):
        hints.append("this is a chat model, which answers best with --use_chat_template")
    if prepared.runner == "native" and job.options.quantize == "none" and not prepared.target.quantized:
        hints.append("on a CPU, --quantize int8 is faster")
    if hints and sys.stderr.isatty():
        logger.info("Hint: %s.", "; ".join(hints))


def _report(job: Job, rows: PromptSet, outcome: Outcome, device: str, settings: dict[str, Any]) -> None:
    if outcome.interrupted and job.from_file:
        if job.output_dir is not None:
            logger.info("The finished prompts are in %s. To go on, repeat the command with --resume.", job.output_dir)
        return
    # First, since standard output may be a pipe that has closed.
    way_out = RESUME if job.from_file else "Make room, or choose another --output_dir."
    files = outputs.write_all(job, rows, outcome, settings, way_out)
    if outcome.interrupted:
        return
    compiled = device == "hpu" or job.options.torch_compile
    lines = list(report.statistics_lines(outcome, device_statistics(device), compiled))
    if job.from_file:
        lines.append(f"Total runtime for dataset: {outcome.seconds:.3f}")
    report.print_section("Stats", lines)
    if outcome.comparison_lines:
        report.print_section("Comparison", outcome.comparison_lines)
    if outcome.advice:
        logger.warning("%s", outcome.advice)
    saved = f" Saved in {' and '.join(map(str, files))}." if files else ""
    if outcome.endings.total() > outcome.endings["answer"]:
        logger.warning("%s%s", report.closing_line(outcome, job), saved)
    elif job.from_file:
        logger.info("Answers: %d, with none cut and no errors.%s", outcome.endings["answer"], saved)


def _check_search(job: Job) -> None:
    flag = job.search.flag
    require(
        flag in (None, "--num_beams") or int(transformers.__version__.split(".")[0]) < 5,
        f"{flag} needs a search that transformers 5 no longer has. Install transformers 4.55, or drop the flag.",
    )


def _set_up_search(engine: StockEngine, job: Job, inputs: JobInputs) -> None:
    """Our loop does not serve a search, so the mixin passes it to its parent."""
    search = job.search
    adapt(engine.model)
    if search.penalty_alpha:
        engine.generate_kwargs["penalty_alpha"] = search.penalty_alpha
    if search.force_words:
        engine.generate_kwargs["force_words_ids"] = [list(inputs.word_ids(f" {word}")) for word in search.force_words]
    engine.generate_kwargs["num_beams"] = search.num_beams
    engine.generate_kwargs["num_return_sequences"] = job.num_return_sequences
