"""The errors that reach users."""


class GaudiSpecError(Exception):
    """A problem that the user can mend. The message names the cause and the way out."""


class InputError(GaudiSpecError, ValueError):
    """A prompt, a setting or a file that cannot be used as given."""


class PromptTooLongError(InputError):
    """A prompt that leaves no room for an answer."""


class UnsupportedError(GaudiSpecError):
    """A runner cannot execute this model, or not on this machine. Another runner may."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)


def first_line(error: BaseException) -> str:
    """Another library's error as one sentence, to quote in a message of ours."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0].strip().rstrip(".:") + "."
