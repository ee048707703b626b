"""`gaudi-spec serve`."""

from __future__ import annotations

import argparse
import gc
import logging
import re
import sys
from dataclasses import replace

from gaudi_spec.cli import flags, hosting
from gaudi_spec.cli.parser import Parser, whole_number
from gaudi_spec.decoding.settings import SAMPLING
from gaudi_spec.errors import require
from gaudi_spec.host import launch
from gaudi_spec.host.extras import require_extra
from gaudi_spec.host.files import user_path
from gaudi_spec.jobs.notes import not_needed
from gaudi_spec.web.listener import is_loopback, listen, url_of
from gaudi_spec.web.server.options import KEY_VARIABLE, KEYS_VARIABLE, NO_STORE, ServerOptions, keys_in_environment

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
    group.add_argument(
        "--served_model_name",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="what clients call the model; answers give the first (default: MODEL)",
    )
    group.add_argument(
        "--batch_size",
        type=whole_number(1, 1024),
        metavar="N",
        help="sequences decoded at once (default: 4, or down to 2 if that makes room for a long context)",
    )
    for name, bounds, default, summary in (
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
    add = parser.add_argument_group("prefixes that are not read again").add_argument
    add("--prefix_cache_gb", type=_gb, metavar="GB", help="in memory (default: half of what the rows leave; 0 is none)")
    add("--prefix_cache_dir", metavar="FOLDER", help="keep them on disk too, so that they outlive a restart")
    add("--prefix_cache_dir_gb", type=_gb, metavar="GB", help=f"on disk (default: {ServerOptions.prefix_cache_dir_gb})")
    group = parser.add_argument_group("sampling, where a request does not say (default: generation_config.json's)")
    for name in SAMPLING:
        group.add_argument(f"--{name}", type=int if name == "top_k" else float, metavar="N" if name == "top_k" else "X")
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
    if options.prefix_cache_dir:
        from gaudi_spec.prefixes.folder import private_folder

        private_folder(options.prefix_cache_dir)  # a bad one shows before the weights are loaded
    with listen(args.host, args.port) as listener:
        if not options.api_keys and not is_loopback(listener.getsockname()[0]):
            logger.warning("Anyone who can reach %s can use the model. Set %s to stop that.", args.host, KEY_VARIABLE)
        with hosting.loaded(args) as (engine, _):
            from gaudi_spec.engine.sizing import size_cache
            from gaudi_spec.web.server.app import build_server

            rows, context, _ = size_cache(engine, options.rows, options.max_context)
            server = build_server(engine, replace(options, rows=rows, max_context=context), listener)
            shape = f"{rows} row{'s' * (rows > 1)} of {context:,} tokens"
            if context < engine.prompts.max_context:
                shape += f" (--max_context goes up to {engine.prompts.max_context:,}, if there is memory for it)"
            _favour_decoding()
            server.run(f"Serving {options.model_name} at {url_of(listener)}/v1, with {shape}.")
    return 0


def _favour_decoding() -> None:
    """Two settings of the whole process, by which one request's Python would hold up every stream."""
    gc.collect()
    gc.freeze()  # or each later search for cycles goes through torch's objects
    sys.setswitchinterval(0.0005)  # a step asks for the GIL several times, and by default waits 5 ms for it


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
    folder, folder_gb = args.prefix_cache_dir, args.prefix_cache_dir_gb
    require(folder is None or folder.strip(), "--prefix_cache_dir is empty. Name a folder.")
    require(folder or folder_gb is None, "--prefix_cache_dir_gb needs --prefix_cache_dir. Name a folder, or drop it.")
    require(folder_gb != 0, "--prefix_cache_dir_gb 0 would keep nothing. Raise it, or drop --prefix_cache_dir.")
    if folder or args.prefix_cache_gb:
        require(not sharded and args.runner in ("auto", "native", "torch") and not args.openvino_device, NO_STORE)
    name, *aliases = dict.fromkeys(args.served_model_name or [args.model_name_or_path])
    return ServerOptions(
        model_name=name,
        aliases=tuple(aliases),
        rows=args.batch_size,
        max_context=args.max_context,
        max_queue=args.max_queue,
        max_body_bytes=args.max_body_bytes,
        prefix_cache_gb=args.prefix_cache_gb,
        prefix_cache_dir=folder and user_path(folder),
        prefix_cache_dir_gb=folder_gb or ServerOptions.prefix_cache_dir_gb,
        drain_seconds=drain,
        drafting=replace(flags.decoding_settings(args), prompt_lookup=args.prompt_lookup is not False),
        api_keys=tuple(keys),
        allowed_origins=origins,
    )


def _gb(text: str) -> float:
    if not re.fullmatch(r"\d{1,7}(\.\d*)?|\.\d+", text):
        raise argparse.ArgumentTypeError(f"must be a number of gigabytes, such as 8 or 0.5, not {text!r}")
    return float(text)


def _origin(text: str) -> str:
    """As a browser writes it in its Origin header."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
        raise argparse.ArgumentTypeError(f"must be a scheme and a host, such as http://localhost:3000, not {text!r}")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)
