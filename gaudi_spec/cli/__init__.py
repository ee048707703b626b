"""The `gaudi-spec` command: it picks a sub-command, and turns whatever ends it into a message and an exit code."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from gaudi_spec import __version__
from gaudi_spec.cli.logs import logging_to_stderr
from gaudi_spec.cli.parser import Parser
from gaudi_spec.errors import GaudiSpecError, InputError, first_line
from gaudi_spec.host import launch

__all__ = ["main", "run_program"]

logger = logging.getLogger(__name__)

# Each module offers `add_arguments(parser)` and `run(args) -> int`. It is imported only when it is chosen.
# A name of two words is a mode of the first.
COMMANDS = {
    "generate": ("gaudi_spec.cli.generate", "Decode prompts, a prompt file or a dataset"),
    "chat": ("gaudi_spec.cli.chat", "Talk with a model in the terminal"),
    "bench": ("gaudi_spec.cli.bench", "Measure plain and assisted decoding, and rank assistants"),
    "bench context": ("gaudi_spec.cli.bench_context", "Measure plain and assisted decoding after long prompts"),
    "bench gaudi": ("gaudi_spec.cli.bench_gaudi", "Project speeds on a Gaudi, on a simulated clock"),
    "bench quality": ("gaudi_spec.cli.bench_quality", "Measure what quantizing costs in perplexity"),
    "bench record": ("gaudi_spec.cli.bench_record", "Record how an assistant ranks the target's tokens"),
    "bench server": ("gaudi_spec.cli.bench_server", "Measure a running server's throughput and waits"),
    "serve": ("gaudi_spec.cli.serve", "Serve the model through an OpenAI-compatible API"),
    "demo": ("gaudi_spec.cli.demo", "Show plain and assisted decoding side by side on a web page"),
    "doctor": ("gaudi_spec.cli.doctor", "Check this machine, and on a Gaudi try the card"),
}

FAILED, BAD_INPUT = 1, 2
INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None, *, command: str | None = None) -> int:
    """Run a command line and return its exit code. With `command`, the line holds only that command's flags."""
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv), command)
    except SystemExit as stop:  # argparse ends --help and usage errors this way
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        return PIPE_CLOSED


def run_program(argv: Sequence[str] | None = None, *, command: str | None = None) -> NoReturn:
    """`main` as a whole process."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a model can write characters that the terminal's encoding lacks
            stream.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():  # transformers draws its bars into logs too
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    code = main(argv, command=command)
    gc.freeze()  # or the exit spends a second looking for cycles among torch's objects
    if code in (INTERRUPTED, PIPE_CLOSED):
        # Files are closed by now. An orderly exit would wait for download threads and for torch to unload.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        if code == INTERRUPTED and os.name == "posix":  # a shell's loop stops only if we die of the signal
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        os._exit(code)
    try:
        sys.stdout.flush()
    except OSError:  # reported already; Python would report it again as it exits
        os._exit(code or FAILED)
    sys.exit(code)


def _dispatch(argv: list[str], command: str | None) -> int:
    program = None
    if command is None:
        if argv and argv[0].startswith("--local_rank="):  # a launcher's; the environment says the same
            del argv[0]
        if " ".join(argv[:2]) in COMMANDS:
            argv[:2] = [" ".join(argv[:2])]
        overview = _overview()
        if (command := overview.parse_known_args(argv[:1])[0].command) is None:
            overview.error(f"start with a command: {', '.join(COMMANDS)}")
        argv = argv[1:]
        program = f"gaudi-spec {command}"
    module_name, summary = COMMANDS[command]
    module = importlib.import_module(module_name)
    parser = Parser(prog=program, description=f"{summary}.")
    module.add_arguments(parser)
    parser.add_argument("--log_level", choices=("debug", "info", "warning"), default="info", help="default: info")
    parser.add_argument("--version", action="version", version=f"gaudi-spec {__version__}")
    args = parser.parse_args(argv)

    with logging_to_stderr(args.log_level, secrets=[getattr(args, "token", None)]):
        try:
            if not launch.is_leader() and not getattr(args, "verbose_workers", False):
                logging.getLogger("gaudi_spec").setLevel(logging.ERROR)
            code: int = module.run(args)
            sys.stdout.flush()  # a closed pipe or a full disk must show up here, not at exit
            return code
        except Exception as error:
            if (reason := _explain(error)) is None:
                raise  # a fault of ours, whose traceback is wanted
            launch.give_way(error)
            logger.error("%s", reason, exc_info=args.log_level == "debug")
            return BAD_INPUT if isinstance(error, InputError) else FAILED


def _explain(error: Exception) -> str | None:
    """The message for an error that the user can mend."""
    if isinstance(error, GaudiSpecError):
        return str(error)
    # torch reports a failed allocation as a RuntimeError.
    if isinstance(error, MemoryError) or re.search("allocate memory|out of memory", str(error), re.IGNORECASE):
        return "Too little memory. Lower --batch_size or --max_context, or use --quantize int8 or a smaller model."
    if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
        return f"{error.strerror}: {error.filename}." if error.filename else first_line(error)
    return None


def _overview() -> Parser:
    parser = Parser(
        prog="gaudi-spec",
        description="Assisted (speculative) decoding for causal language models, on Intel Gaudi and on CPUs.",
        epilog="commands:\n" + "\n".join(f"  {name:15}{summary}" for name, (_, summary) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", choices=COMMANDS, metavar="COMMAND", help="each has its own --help")
    parser.add_argument("--version", action="version", version=f"gaudi-spec {__version__}")
    return parser
