"""The `Input/outputs:` section of standard output."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from tqdm import tqdm

from gaudi_spec.host.terminal import harmless
from gaudi_spec.workloads import Prompt


@dataclass
class _Entry:
    heading: str  # empty once it is on the screen
    unshown: str
    finished: bool = False


class Transcript:
    """Shows sequences in input order, whatever order they advance in. Number them `index * samples + sample`.

    For programs, each text is one line, in upstream's notation. `readable` prints it as it is, and `live` also
    prints the earliest unfinished sequence as it grows.
    """

    def __init__(self, samples: int, *, readable: bool, live: bool, plain: bool = False) -> None:
        """`plain` marks the second half of a comparison, which does not repeat the inputs."""
        self._samples = samples
        self._readable = readable
        self._live = live
        self._plain = plain
        self._entries: dict[int, _Entry] = {}
        self._next = 0
        self._print("Without drafts:\n" if plain else "\nInput/outputs:\n")

    def begin(self, number: int, prompt: Prompt, as_read: str, chat: bool) -> None:
        index, sample = divmod(number, self._samples)
        heading = f"{'plain' if self._plain else 'output'} {index + 1}.{sample + 1}: "
        if sample == 0 and not self._plain:
            heading = f"input {index + 1}: {self._format(prompt)}\n{heading}"
        self._entries[number] = _Entry(heading, "" if chat and self._readable else as_read)

    def add(self, number: int, text: str, finished: bool) -> None:
        entry = self._entries[number]
        entry.unshown += text
        entry.finished = finished
        while (first := self._entries.get(self._next)) and first.finished:
            self._show(self._next)
            self._next += 1
        if first and self._live:
            self._show(self._next)

    def close(self) -> None:
        """Show what there is of the unfinished sequences."""
        for number in sorted(self._entries):
            self._entries[number].finished = True
            self._show(number)

    def _show(self, number: int) -> None:
        entry = self._entries[number]
        text = entry.heading + self._format(entry.unshown)
        entry.heading = entry.unshown = ""
        if entry.finished:
            del self._entries[number]
            text += "\n" if (number + 1) % self._samples else "\n\n"
        self._print(text)

    def _format(self, text: Prompt) -> str:
        if not self._readable:
            return repr((text,))
        if not isinstance(text, str):
            text = "\n".join(f"[{message['role']}] {message['content']}" for message in text)
        return harmless(text)

    def _print(self, text: str) -> None:
        if self._live:
            sys.stdout.write(text)
        else:
            tqdm.write(text, file=sys.stdout, end="")  # above the progress bar
        sys.stdout.flush()
