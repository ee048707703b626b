"""What the log says about flags that were given and have no effect."""

from __future__ import annotations

import logging
from collections.abc import Container, Iterator

from gaudi_spec.decoding.settings import SAMPLING, Settings, unused_sampling
from gaudi_spec.gaudi.flags import unneeded_flags
from gaudi_spec.loading.prepare import Prepared
from gaudi_spec.options import LoadOptions

logger = logging.getLogger(__name__)

ANY_SAMPLING = (*SAMPLING, "acceptance")  # is `used` where a request may sample although the flags do not


def not_needed(reason: str, *names: str) -> str:
    return f"Not needed, since {reason}: {', '.join(f'--{name}' for name in names)}."


def unneeded_options(options: LoadOptions, assistant_model: str | None, device: str, runner: str) -> Iterator[str]:
    yield from unneeded_flags(options, device, runner)
    torch_only = [name for name in ("bf16", "torch_compile", "attn_implementation") if getattr(options, name)]
    if runner not in ("torch", "general", "stock") and torch_only:
        yield not_needed(f"the {runner} runner has its own kernels and precisions", *torch_only)
    if options.assistant_quantize and assistant_model is None:
        yield not_needed("there is no --assistant_model", "assistant_quantize")


def unneeded_sampling(settings: Settings, used: Container[str] = ()) -> Iterator[str]:
    if names := [name for name in unused_sampling(settings) if name not in used]:
        yield not_needed("--temperature is 0" if settings.do_sample else "--do_sample is off", *names)


def _unneeded_drafting(why_no_drafts: str | None, assistant_model: str | None, settings: Settings) -> Iterator[str]:
    given = {"assistant_model": assistant_model}
    given |= {name: getattr(settings, name) for name in ("prompt_lookup", "num_assistant_tokens", "tree_size")}
    if why_no_drafts and (names := [name for name, value in given.items() if value]):
        yield not_needed(why_no_drafts, *names)


def log_unneeded(
    prepared: Prepared, assistant_model: str | None, settings: Settings, used: Container[str] = ()
) -> None:
    """`used` are settings of sampling that count although `settings` are greedy."""
    for message in (
        *unneeded_options(prepared.options, assistant_model, prepared.options.device, prepared.runner),
        *unneeded_sampling(settings, used),
        *_unneeded_drafting(prepared.why_no_drafts, assistant_model, settings),
    ):
        logger.info("%s", message)
