"""`gaudi-spec bench quality`: what quantizing costs this model."""

from __future__ import annotations

import argparse
from dataclasses import replace

from gaudi_spec.bench.workload import read_text
from gaudi_spec.cli.bench import add_text_arguments
from gaudi_spec.cli.parser import Parser, whole_number
from gaudi_spec.errors import require
from gaudi_spec.host.terminal import harmless
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.options import MAX_THREADS, PRECISIONS, LoadOptions

_PIECE = 512  # tokens. This and the half that is scored are llama-perplexity's, so that the figures compare


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--model_name_or_path", "--model", required=True, metavar="MODEL", help="an unquantized model")
    add("--quantize", nargs="*", choices=PRECISIONS[1:], default=PRECISIONS[1:], help="default: each of them")
    add("--also", nargs="+", default=[], metavar="MODEL", help="copies that are quantized already, such as GGUF files")
    add_text_arguments(parser)
    add("--pieces", type=whole_number(1), default=8, metavar="N", help=f"of {_PIECE} tokens, at most (default: 8)")
    add(
        "--unscored",
        type=whole_number(0, _PIECE - 3),
        default=_PIECE // 2,
        metavar="N",
        help="predictions at the start of each piece that are left out (default: %(default)s)",
    )
    add("--threads", type=whole_number(1, MAX_THREADS), metavar="N", help="default: the usable physical cores")
    add("--token", help="a Hugging Face access token (default: HF_TOKEN, or the one saved by logging in)")


def run(args: argparse.Namespace) -> int:
    require(args.quantize or args.also, "There is nothing to compare. Give --quantize or --also a value.")
    text = read_text(args.text_file, args.prompt_encoding, args.pieces * _PIECE)
    model, options = args.model_name_or_path, LoadOptions(runner="native", threads=args.threads, token=args.token)
    original = prepare(model, None, options)
    require(not original.target.quantized, f"{model} is quantized. Give its original as --model, and it under --also.")
    require(original.prompts.max_context >= _PIECE, f"{model} cannot read {_PIECE} tokens. Give another model.")
    copies = {name: prepare(model, None, replace(options, quantize=name)) for name in args.quantize}
    copies |= {name: prepare(name, None, options) for name in args.also}
    for name, copy in copies.items():
        require(
            copy.prompts.vocab_size == original.prompts.vocab_size,
            f"{name} has another vocabulary than {model}. Give --also a quantized copy of that model.",
        )

    from gaudi_spec.bench import quality

    pieces = quality.cut(text, original.prompts.tokenizer, args.pieces, _PIECE)
    print(harmless(quality.table(original, copies, pieces, args.unscored)))
    return 0
