"""`gaudi-spec chat`."""

from __future__ import annotations

import argparse
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from gaudi_spec.chat.options import EFFORTS, ChatOptions
from gaudi_spec.cli import flags, hosting, upstream
from gaudi_spec.cli.parser import Parser
from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.host import launch
from gaudi_spec.jobs import notes
from gaudi_spec.jobs.chat_run import talk
from gaudi_spec.jobs.conversation import Conversation
from gaudi_spec.loading.candidates import Demand
from gaudi_spec.loading.prepare import Prepared, prepare

if TYPE_CHECKING:
    from gaudi_spec.engine.base import BaseEngine

logger = logging.getLogger(__name__)

_ALL_THAT_IS_LEFT = 1 << 30


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --model MODEL [flags]"
    parser.epilog = "By default the context is as long as the model and the memory allow, and an answer may fill it."
    add = parser.add_argument_group("chat").add_argument
    add("--system_prompt", metavar="TEXT", help="a system message to put first")
    add("--reasoning_effort", choices=EFFORTS, help="for a model that reasons; none turns that off where it can be")
    flags.add_model_arguments(parser)
    flags.add_decoding_arguments(parser, "what is left of the context")
    flags.add_drafting_arguments(parser)
    hosting.add_gaudi_arguments(parser)
    parser.set_defaults(assistant_model="auto", quantize=None, max_new_tokens=None, ignore_eos=False, seed=None)
    for action in parser._actions:
        if action.dest == "quantize":
            action.help = "the target's weights (default: int8 on the native CPU runner, else none)"


def run(args: argparse.Namespace) -> int:
    require(launch.world_size() == 1, "A chat needs the terminal to itself. On several ranks, use `gaudi-spec serve`.")
    upstream.note_unnecessary(args)
    args.max_new_tokens = _ALL_THAT_IS_LEFT if args.max_new_tokens is None else args.max_new_tokens
    settings, options = flags.decoding_settings(args), flags.load_options(args)
    prepared = prepare(args.model_name_or_path, args.assistant_model, options, Demand(settings, needs_loop=True))
    require(
        prepared.prompts.tokenizer.chat_template,
        f"{args.model_name_or_path} has no chat template. Choose an instruction-tuned model, "
        "or continue a text with `gaudi-spec generate`.",
    )
    chat = ChatOptions(reasoning_effort=args.reasoning_effort)
    Conversation(prepared.prompts, settings, chat, args.system_prompt)  # its faults show before the weights are loaded
    unasked = args.assistant_model == "auto" and prepared.why_no_drafts  # it is the default
    notes.log_unneeded(prepared, None if unasked else args.assistant_model, settings)

    engine, precision = _load(prepared, args.quantize)
    with engine:
        from gaudi_spec.engine.sizing import size_cache

        context = size_cache(engine, 1, args.max_context).context
        conversation = Conversation(replace(prepared.prompts, max_context=context), settings, chat, args.system_prompt)
        engine.reserve(1, context)  # at once, since a cache that grows is emptied
        helper = prepared.assistant.name if prepared.assistant and getattr(engine, "assistant", None) else ""
        sources = " and ".join(filter(None, (helper, "lookup" * prepared.looks_up(engine.runner_name))))
        logger.info(
            "Chat with %s: its chat template, %s weights, %s, a context of %s tokens.",
            args.model_name_or_path,
            "unquantized" if precision == "none" else precision,
            f"drafts from {sources}" if sources else "no drafts",
            f"{context:,}",
        )
        return talk(engine, conversation)


def _load(prepared: Prepared, quantize: str | None) -> tuple[BaseEngine, str]:
    """The engine, and the precision of its target."""
    if quantize is None and prepared.target.quantized:
        return prepared.load(), "its own quantized"
    if quantize is None and prepared.runner == "native":
        options = replace(prepared.options, quantize="int8")
        choice = replace(prepared.choice, candidates=prepared.choice.candidates[:1], options=options)
        try:
            return replace(prepared, choice=choice, options=options).load(), "int8"
        except UnsupportedError as error:
            logger.debug("Not at int8: %s", error)
    return prepared.load(), prepared.options.quantize
