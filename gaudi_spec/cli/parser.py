"""argparse, with short errors and checked numbers."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Callable
from typing import Any, NoReturn

from gaudi_spec.host.terminal import harmless


class Parser(argparse.ArgumentParser):
    """Reports a usage error in one line: with a hundred flags, the usage text would bury it."""

    junior_flags: frozenset[str] = frozenset()  # an abbreviation means one of these only if it fits no other flag

    def _get_option_tuples(self, option_string: str) -> Any:
        matches = super()._get_option_tuples(option_string)
        return [match for match in matches if match[1] not in self.junior_flags] or matches

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {harmless(message)}. See `{self.prog} --help`.\n")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, extra = self.parse_known_args(args, namespace)
        # Only a flag's name is echoed: the value after a misspelt --token is a secret.
        for flag in (word.partition("=")[0] for word in extra if word.startswith("-")):
            close = difflib.get_close_matches(flag, self._option_string_actions, n=1)
            self.error(f"unknown flag {flag}" + (f"; the closest is {close[0]}" if close else ""))
        if extra:
            remedy = "a prompt goes after --prompt, in quotes" if "--prompt" in self._option_string_actions else ""
            self.error(f"{len(extra)} argument(s) belong to no flag; {remedy or 'quote a text with spaces'}")
        return parsed


def whole_number(low: int, high: int = 2**31 - 1) -> Callable[[str], int]:
    """An argparse `type` for integers from `low` to `high`."""

    def parse(text: str) -> int:
        try:
            if low <= int(text) <= high:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}, not {text!r}")

    return parse
