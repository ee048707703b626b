"""`gaudi-spec serve`."""

from __future__ import annotations

import argparse
import logging
import re
from dataclasses import replace

from gaudi_spec.cli import flags, hosting
from gaudi_spec.cli.parser import Parser, whole_number
from gaudi_spec.errors import require
from gaudi_spec.host import launch
from gaudi_spec.host.extras import require_extra
from gaudi_spec.jobs.notes import not_needed
from gaudi_spec.web.listener import is_loopback, listen, url_of
from gaudi_spec.web.server.options import KEY_VARIABLE, KEYS_VARIABLE, ServerOptions, keys_in_environment

logger = logging.getLogger(__name__)

_DRAIN_UNDER_LAUNCHER = 15  # rank 0 is ended 20 seconds after a SIGTERM, in case it waits for a dead rank


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --model_name_or_path MODEL [--assistant_model MODEL] [flags]"
    parser.epilog = (
        f"With {KEY_VARIABLE} in the environment, clients must send its value as their API key. "
        f"{KEYS_VARIABLE} takes several, between commas, and their clients share no prefixes."
    )
    group = parser.add_argument_group("server")
    hosting.add_address_arguments(group, port=8000)
    group.add_argument("--served_model_name", metavar="NAME", help="what clients call the model (default: MODEL)")
    for name, bounds, default, summary in (
        ("--batch_size", (1, 1024), ServerOptions.rows, "sequences decoded at once"),
        ("--max_queue", (0, 1 << 16), ServerOptions.max_queue, "sequences that may wait for a row; more get 429"),
        ("--max_body_bytes", (1,), ServerOptions.max_body_bytes, "a larger request gets 413"),
    ):
        summary += " (default: %(default)s)"
        group.add_argument(name, type=whole_number(*bounds), default=default, metavar="N", help=summary)
    group.add_argument(
        "--drain_seconds",
        type=whole_number(0),
        metavar="N",
        help="after SIGTERM, the time left to requests in hand "
        f"(default: {ServerOptions.drain_seconds}, and {_DRAIN_UNDER_LAUNCHER} on several ranks)",
    )
    group.add_argument(
        "--allow_origin",
        nargs="+",
        action="extend",
        type=_origin,
        metavar="ORIGIN",
        help="let web pages from there call the server (CORS), such as http://localhost:3000; * is any, with a key",
    )
    flags.add_model_arguments(parser)
    flags.add_drafting_arguments(parser, lookup="on", past="off, as timing could show one user another's text")
    hosting.add_gaudi_arguments(parser)


def run(args: argparse.Namespace) -> int:
    require_extra("serve", "The server", "fastapi", "uvicorn", "prometheus_client")
    options = read_options(args)
    if not launch.is_leader():
        return hosting.follow(args)
    if args.num_assistant_tokens and args.assistant_model is None and not options.drafting.prompt_lookup:
        logger.info("%s", not_needed("there is neither --assistant_model nor --prompt_lookup", "num_assistant_tokens"))
    with listen(args.host, args.port) as listener:
        if not options.api_keys and not is_loopback(listener.getsockname()[0]):
            logger.warning("Anyone who can reach %s can use the model. Set %s to stop that.", args.host, KEY_VARIABLE)
        with hosting.loaded(args) as (engine, _):
            from gaudi_spec.web.server.app import build_server

            server = build_server(engine, options, listener)
            rows = "1 row" if options.rows == 1 else f"{options.rows} rows"
            shape = f"{rows} of {min(options.max_context, engine.prompts.max_context):,} tokens"
            server.run(f"Serving {options.model_name} at {url_of(listener)}/v1, with {shape}.")
    return 0


def read_options(args: argparse.Namespace) -> ServerOptions:
    sharded = launch.world_size() > 1
    drain = args.drain_seconds
    if drain is None:
        drain = _DRAIN_UNDER_LAUNCHER if sharded else ServerOptions.drain_seconds
    require(
        not sharded or drain <= _DRAIN_UNDER_LAUNCHER,
        f"On several ranks --drain_seconds is at most {_DRAIN_UNDER_LAUNCHER}, as they are ended soon after. Lower it.",
    )
    keys: list[str] = []
    for variable, some in keys_in_environment().items():
        require(
            all(key and key.isascii() and key.isprintable() for key in some),
            f"{variable} is empty or has characters that a header cannot carry. Use plain ASCII, or unset it.",
        )
        keys += some
    origins = tuple(args.allow_origin or ())
    require(
        keys or "*" not in origins,
        f"--allow_origin '*' would let any web page use the model. Name the origins, or set {KEY_VARIABLE}.",
    )
    return ServerOptions(
        model_name=args.served_model_name or args.model_name_or_path,
        rows=args.batch_size,
        max_context=args.max_context or ServerOptions.max_context,
        max_queue=args.max_queue,
        max_body_bytes=args.max_body_bytes,
        drain_seconds=drain,
        drafting=replace(flags.decoding_settings(args), prompt_lookup=args.prompt_lookup is not False),
        api_keys=tuple(keys),
        allowed_origins=origins,
    )


def _origin(text: str) -> str:
    """As a browser writes it in its Origin header."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
        raise argparse.ArgumentTypeError(f"must be a scheme and a host, such as http://localhost:3000, not {text!r}")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)
