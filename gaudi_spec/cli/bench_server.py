"""`gaudi-spec bench server`: what the clients of a running server get."""

from __future__ import annotations

import argparse
import os
from urllib.parse import urlsplit

from gaudi_spec.bench.workload import read_cases, read_text
from gaudi_spec.cli.bench import add_prompt_arguments
from gaudi_spec.cli.parser import Parser, whole_number
from gaudi_spec.errors import GaudiSpecError, first_line, require
from gaudi_spec.host.extras import require_extra
from gaudi_spec.host.terminal import harmless
from gaudi_spec.web.server.options import KEY_VARIABLE


def add_arguments(parser: Parser) -> None:
    parser.epilog = f"The value of {KEY_VARIABLE}, if it is in the environment, is sent as the API key."
    add = parser.add_argument
    add("--url", required=True, type=_url, help="of a server with OpenAI's API, such as http://127.0.0.1:8000/v1")
    add("--model", metavar="NAME", help="what the server calls it (default: the first that it lists)")
    add("--clients", nargs="+", type=whole_number(1, 1024), default=[1, 4], metavar="N", help="at once (default: 1 4)")
    add("--max_new_tokens", type=whole_number(2), default=128, metavar="N", help="default: %(default)s")
    add(
        "--long_prompt",
        type=whole_number(0, 50_000),
        default=1000,
        metavar="WORDS",
        help="last, send a prompt this long, alone and beside a stream; 0 sends none (default: %(default)s)",
    )
    add_prompt_arguments(parser)
    add("--use_chat_template", action=argparse.BooleanOptionalAction, default=True, help="send chats (default: yes)")


def run(args: argparse.Namespace) -> int:
    require_extra("bench", "Measuring a server", "openai")
    prompts = [
        case.prompt for case in read_cases(args.prompt_file, args.column_name, args.per_category, args.prompt_encoding)
    ]
    key = os.environ.get(KEY_VARIABLE, "").strip()
    require(key.isascii() and key.isprintable(), f"{KEY_VARIABLE} has characters that a header cannot carry. Mend it.")

    import openai

    from gaudi_spec.bench import server

    try:
        with openai.OpenAI(base_url=args.url, api_key=key or "none", max_retries=0) as api:
            client = server.Client(api, args.model, args.use_chat_template, args.max_new_tokens)
            print(server.load_table(client, prompts, args.clients), flush=True)
            if args.long_prompt:
                text = " ".join(read_text(None, None, args.long_prompt).split()[: args.long_prompt])
                print(f"\n{server.beside_a_long_prompt(client, prompts[0], text)}")
    except openai.APIConnectionError:
        raise GaudiSpecError(f"{args.url} does not answer. Start `gaudi-spec serve`, and give its --url.") from None
    except openai.APIError as error:
        said = error.body.get("message") if isinstance(error.body, dict) else None
        said = harmless(str(said or first_line(error)))
        remedy = {
            400: "Check --long_prompt, --prompt_file and --no-use_chat_template.",
            401: f"Set {KEY_VARIABLE} to its key.",
            404: "Check --model, and --url, which usually ends in /v1.",
            429: "Lower --clients.",
        }.get(getattr(error, "status_code", 0), "See its log.")
        raise GaudiSpecError(
            f'The server says: "{(said.replace(key, "***") if key else said)[:500]}" {remedy}'
        ) from None
    return 0


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and text.isprintable():
            if "@" in parts.netloc or parts.query:
                raise argparse.ArgumentTypeError(f"must hold no password or query; put a key in {KEY_VARIABLE}")
            return parts._replace(path=parts.path.rstrip("/") or "/v1").geturl()
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be like http://127.0.0.1:8000/v1")
