"""A job from its checkpoints to its report. This module imports torch."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gaudi_spec.engine.base import BaseEngine
from gaudi_spec.gaudi.flags import stock_decodes_plainly
from gaudi_spec.gaudi.statistics import device_statistics
from gaudi_spec.jobs import notes, report
from gaudi_spec.jobs.file_run import FileRun
from gaudi_spec.jobs.inputs import Inputs
from gaudi_spec.jobs.job import Job
from gaudi_spec.jobs.journal import RESUME, Journal, open_journal
from gaudi_spec.jobs.outcome import Outcome
from gaudi_spec.jobs.prompt_run import PromptRun
from gaudi_spec.jobs.resume import make_recipe
from gaudi_spec.jobs.search import check_search, set_up_search
from gaudi_spec.loading.prepare import Prepared, prepare
from gaudi_spec.stock.engine import StockEngine
from gaudi_spec.workloads import PromptSet

logger = logging.getLogger(__name__)


def execute(job: Job, prompts: list[str] | PromptSet, device: str) -> None:
    check_search(job)
    prepared = _prepare(job)
    inputs = Inputs(job, prepared.prompts)
    settings = job.record() | {"device": device, "runner": prepared.runner}
    if prepared.target.from_hub:
        settings["model_revision"] = prepared.target.path.name  # the commit, since a branch moves
    with ExitStack() as stack:
        run: PromptRun | FileRun
        if isinstance(prompts, PromptSet):
            settings["prompts_sha256"] = prompts.sha256
            run = FileRun(job, prompts, inputs, device, stack.enter_context(_journal(job, prepared, prompts, settings)))
        else:
            run = PromptRun(job, prompts, inputs, device)
        for message in notes.unneeded(job, device, prepared.runner):
            logger.info("%s", message)
        chat_model = bool(prepared.prompts.tokenizer.chat_template)
        hint = notes.hint(job, device, prepared.runner, chat_model, prepared.target.quantized)
        if hint and sys.stderr.isatty():
            logger.info("%s", hint)

        engine = stack.enter_context(_loaded(prepared))
        if job.search.flag:
            assert isinstance(engine, StockEngine)
            set_up_search(engine, job, inputs)
        outcome = run.run(engine)
        runner = engine.runner_name
        _report(job, outcome, device, runner, settings | {"runner": runner}, isinstance(prompts, PromptSet))
        if outcome.interrupted:
            raise KeyboardInterrupt


def follow(job: Job) -> None:
    """On the other ranks of a launcher: execute rank 0's steps until it is done."""
    _prepare(job).load_follower().follow()


def _prepare(job: Job) -> Prepared:
    assistant = job.assistant_model if job.drafts else None
    needs_loop = job.drafts or not (job.suits_stock and stock_decodes_plainly(job.settings))
    prepared = prepare(job.model_name_or_path, assistant, job.options, drafts=needs_loop, search=bool(job.search.flag))
    return prepared.drafting("Nothing would draft. Drop --compare.") if job.compare else prepared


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


@contextmanager
def _journal(job: Job, prepared: Prepared, prompts: PromptSet, settings: dict[str, Any]) -> Iterator[Journal | None]:
    if job.output_dir is None:
        yield None
        return
    recipe = make_recipe(settings, prepared.target, job.options)
    with open_journal(job.output_dir, recipe, len(prompts), job.num_return_sequences, resume=job.resume) as journal:
        yield journal


def _report(job: Job, outcome: Outcome, device: str, runner: str, settings: dict[str, Any], from_file: bool) -> None:
    if outcome.interrupted and from_file:
        if job.output_dir is not None:
            logger.info("The finished prompts are in %s. To go on, repeat the command with --resume.", job.output_dir)
        return
    if job.output_dir is not None:  # first, since standard output may be a pipe that has closed
        way_out = RESUME if from_file else "Make room, or choose another --output_dir."
        report.write_results(job.output_dir, outcome, runner, settings, way_out)
    if outcome.interrupted:
        return
    compiled = device == "hpu" or job.options.torch_compile
    lines = list(report.statistics_lines(outcome, device_statistics(device), compiled))
    if from_file:
        lines.append(f"Total runtime for dataset: {outcome.seconds:.3f}")
    report.print_section("Stats", lines)
    if outcome.comparison_lines:
        report.print_section("Comparison", outcome.comparison_lines)
    if outcome.shortest_at_limit < job.settings.max_new_tokens:
        logger.warning(
            "The context was full before --max_new_tokens, in one answer after %d new tokens. Shorten the prompt%s.",
            outcome.shortest_at_limit,
            ", or raise --max_context" if job.options.max_context else "",
        )
    if outcome.advice:
        logger.warning("%s", outcome.advice)
