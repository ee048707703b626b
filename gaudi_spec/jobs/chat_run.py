"""A conversation in the terminal. Answers go to standard output, and all else to standard error."""

from __future__ import annotations

import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

from gaudi_spec.decoding.request import Completion, Request, Token
from gaudi_spec.errors import InputError
from gaudi_spec.host.terminal import harmless
from gaudi_spec.jobs.conversation import Conversation

if TYPE_CHECKING:
    from gaudi_spec.engine.base import BaseEngine

logger = logging.getLogger(__name__)

_HELP = "Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves. A line that ends in \\ goes on."
# Of other terminal chats. Any other word after a slash may open a message, as in "/tmp is full".
_OTHERS_COMMANDS = "save|load|set|show|help|model|system|read|export|clear|reset|exit|quit|bye"


def talk(engine: BaseEngine, conversation: Conversation) -> int:
    """Until the input ends. Each line from a pipe is a message, and one that is refused ends the run."""
    interactive = sys.stdin.isatty()
    if interactive:
        _enable_editing()
        _aside(f"{_HELP}\n")
    for text in _messages(interactive):
        command = text.strip().lower()
        if command in ("/exit", "/quit", "/bye"):
            break
        if command in ("/clear", "/reset"):
            conversation.clear()
            _aside("The conversation is cleared.\n")
        elif re.fullmatch(rf"/(\w+|\?|({_OTHERS_COMMANDS})\s.*)", command):
            _aside(f"{_HELP}\n")
        elif command:
            try:
                request = conversation.ask(text)
            except InputError as error:
                if not interactive:
                    raise
                logger.error("%s", error)
            else:
                conversation.record(text, _answer(engine, request, conversation.context, interactive))
    return 0


def _enable_editing() -> None:
    with suppress(ImportError):  # Windows' console edits lines itself
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message


def _messages(interactive: bool) -> Iterator[str]:
    lines: list[str] = []
    while True:
        try:
            line = _read("... " if lines else ">>> ") if interactive else input().removesuffix("\r").lstrip("\ufeff")
        except EOFError:
            _aside("\n" * interactive)
            yield "\n".join(lines)
            return
        except UnicodeDecodeError:
            raise InputError(
                "The input is not valid text in the terminal's encoding. Save or type it as UTF-8."
            ) from None
        except KeyboardInterrupt:
            if not interactive:
                raise
            lines = []
            _aside("\nTo leave, type /exit or Ctrl-D.\n")
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []


def _read(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    _aside(prompt)  # `input` would write it among the answers
    return input()


def _answer(engine: BaseEngine, request: Request, context: int, interactive: bool) -> Completion:
    answer, thinking = Completion(request), False
    stream = engine.run([request])
    try:
        with closing(stream):
            token = next(stream)  # the prompt may be long, so until here Ctrl-C acts at once
            with _deferred_interrupt(interactive) as presses:
                while True:
                    answer = token.completion
                    thinking = _show(token, thinking)
                    if presses or token.finish_reason:
                        break
                    token = next(stream)
    except KeyboardInterrupt:
        if not interactive:
            raise
        engine.reset()  # a step was cut short, so the cache cannot be trusted
    print(flush=True)
    _report(answer, context)
    return answer


@contextmanager
def _deferred_interrupt(enabled: bool) -> Iterator[list[int]]:
    """Notes a first Ctrl-C, so that the answer can end between two steps and keep its cache. A second is raised."""
    presses: list[int] = []

    def note(number: int, _: object) -> None:
        if presses or not enabled:
            raise KeyboardInterrupt
        presses.append(number)

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, previous)


def _show(token: Token, thinking: bool) -> bool:
    """Returns whether reasoning is the last thing on the screen."""
    if token.reasoning:
        _aside(token.reasoning)
        thinking = True
    if token.text:
        _aside("\n\n" * thinking)
        print(harmless(token.text), end="", flush=True)
    return thinking and not token.text


def _report(answer: Completion, context: int) -> None:
    count, prompt = len(answer.token_ids), len(answer.request.prompt_ids)
    if answer.finish_reason == "length":
        limit = "--max_context" if prompt + count >= context else "--max_new_tokens"
        logger.warning("The answer was cut after %s tokens. A larger %s allows more.", f"{count:,}", limit)
    elif answer.error:
        logger.error("%s", answer.error)
    if logger.isEnabledFor(logging.INFO):
        speed = f" at {(count - 1) / answer.decoding_seconds:.1f} a second" if answer.decoding_seconds else ""
        stopped = "" if answer.finish_reason else "Stopped. "
        _aside(
            f"{stopped}{count:,} tokens{speed}; {answer.cached_tokens:,} of the prompt's {prompt:,} were cached.\n\n"
        )


def _aside(text: str) -> None:
    """Dim, on a terminal."""
    dim = text and sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print(f"\x1b[2m{harmless(text)}\x1b[0m" if dim else harmless(text), end="", file=sys.stderr, flush=True)
