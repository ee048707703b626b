"""`gaudi-spec demo`."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from gaudi_spec.cli import flags, hosting
from gaudi_spec.cli.parser import Parser
from gaudi_spec.host import launch
from gaudi_spec.host.extras import require_extra
from gaudi_spec.web.listener import is_loopback, listen, url_of

logger = logging.getLogger(__name__)

_TARGET, _ASSISTANT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONTEXT = 2048


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [--model_name_or_path MODEL --assistant_model MODEL] [flags]"
    parser.epilog = f"By default the target is {_TARGET}, and its assistant {_ASSISTANT}."
    hosting.add_address_arguments(parser.add_argument_group("page"), port=7860)
    flags.add_model_arguments(parser, model=_TARGET)
    hosting.add_gaudi_arguments(parser)


def run(args: argparse.Namespace) -> int:
    require_extra("demo", "The demo page", "gradio")
    if args.assistant_model is None and args.model_name_or_path == _TARGET:
        args.assistant_model = _ASSISTANT
    if not launch.is_leader():
        return hosting.follow(args)
    with listen(args.host, args.port) as listener:
        if not is_loopback(listener.getsockname()[0]):
            logger.warning("Anyone who can reach %s can use the page.", args.host)
        with hosting.loaded(args) as (engine, prepared):
            from gaudi_spec.web.demo.page import build_demo

            found = prepared.assistant.name if args.assistant_model == "auto" and prepared.assistant else None
            assistant = Path(found or args.assistant_model).name if args.assistant_model else None
            names = (Path(args.model_name_or_path).name, assistant)
            demo = build_demo(engine, names, args.max_context or _CONTEXT, listener)
            demo.run(f"The page is at {url_of(listener)}. Ctrl-C stops it.")
    return 0
