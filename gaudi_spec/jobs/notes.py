"""What the log says about a job: flags that have no effect on it, and flags that it may want."""

from __future__ import annotations

from collections.abc import Iterator

from gaudi_spec.decoding.settings import Settings, unused_sampling
from gaudi_spec.gaudi.flags import unneeded_flags
from gaudi_spec.jobs.job import Job
from gaudi_spec.options import LoadOptions


def not_needed(reason: str, *names: str) -> str:
    return f"Not needed, since {reason}: {', '.join(f'--{name}' for name in names)}."


def unneeded_options(options: LoadOptions, assistant_model: str | None, device: str, runner: str) -> Iterator[str]:
    yield from unneeded_flags(options, device, runner)
    torch_only = [name for name in ("bf16", "torch_compile", "attn_implementation") if getattr(options, name)]
    if runner not in ("torch", "general", "stock") and torch_only:
        yield not_needed(f"the {runner} runner has its own kernels and precisions", *torch_only)
    if options.assistant_quantize and assistant_model is None:
        yield not_needed("there is no --assistant_model", "assistant_quantize")


def unneeded_sampling(settings: Settings, spared: str | None = None) -> Iterator[str]:
    if names := [name for name in unused_sampling(settings) if name != spared]:
        yield not_needed("--temperature is 0" if settings.do_sample else "--do_sample is off", *names)


def unneeded(job: Job, device: str, runner: str, has_lines: bool) -> Iterator[str]:
    yield from unneeded_options(job.options, job.assistant_model, device, runner)
    settings = job.settings
    if not has_lines:  # a line may sample although the flags do not
        yield from unneeded_sampling(settings, spared="top_k" if job.search.penalty_alpha else None)
    if job.search.flag or runner == "stock":
        names = ["assistant_model"] * bool(job.assistant_model) + _given(
            settings, "prompt_lookup", "num_assistant_tokens", "tree_size"
        )
        if names:
            yield not_needed(f"{job.search.flag or 'the stock runner'} decodes without drafts", *names)
    elif settings.num_assistant_tokens == 0:
        if names := ["assistant_model"] * (job.assistant_model is not None) + _given(settings, "tree_size"):
            yield not_needed("--num_assistant_tokens is 0", *names)
    elif settings.num_assistant_tokens and not job.drafts:
        yield not_needed("there is neither --assistant_model nor --prompt_lookup", "num_assistant_tokens")


def hint(job: Job, device: str, runner: str, chat_model: bool, raw_texts: bool, quantized: bool) -> str | None:
    ideas = []
    if chat_model and raw_texts:
        ideas.append("this is a chat model, which answers best with --use_chat_template")
    if device == "cpu" and runner == "native" and job.options.quantize == "none" and not quantized:
        ideas.append("on a CPU, --quantize int8 is faster")
    return f"Hint: {'; '.join(ideas)}." if ideas else None


def _given(settings: Settings, *names: str) -> list[str]:
    return [name for name in names if getattr(settings, name) != getattr(Settings(), name)]
