"""The errors that reach users."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager


class GaudiSpecError(Exception):
    """A problem that the user can mend. The message names the cause and the way out."""


class InputError(GaudiSpecError, ValueError):
    """A prompt, a setting or a file that cannot be used as given."""


class PromptTooLongError(InputError):
    """A prompt that leaves no room for an answer."""

    tokens = 0  # in the prompt; an estimate if it was refused without being tokenized


class KeywordError(InputError, TypeError):
    """A keyword that the function does not take."""


class TooLittleMemoryError(GaudiSpecError):
    """An allocation that was refused before it was tried."""


class UnsupportedError(GaudiSpecError):
    """A runner cannot execute this model, or not on this machine. Another runner may."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)


def require_fields(keywords: Iterable[str], kind: type, noun: str, instead: Mapping[str, str]) -> None:
    """Refuse a keyword that is no field of the dataclass. `instead` has the way out for the usual mistakes."""
    known = [field.name for field in dataclasses.fields(kind)]
    for name in keywords:
        if name not in known:
            close = [instead[name]] if name in instead else difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            remedy = f"Use {close[0]}." if close else f"Choose from {', '.join(known)}."
            raise KeywordError(f"{name} is not {noun}. {remedy}")


def first_line(error: BaseException) -> str:
    """Another library's error as one sentence, to quote in a message of ours."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0].strip().rstrip(".:") + "."


@contextmanager
def refusing(what: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """Around another library's reading of the user's input: its errors, or those of `kinds`, become an `InputError`."""
    try:
        yield
    except (GaudiSpecError, MemoryError):
        raise
    except kinds or Exception as error:  # noqa: B030 - either is what `except` takes
        raise InputError(f"{what}: {first_line(error)} {remedy}") from error
