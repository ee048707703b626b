"""The `Input/outputs:` section of standard output."""

from __future__ import annotations

import sys
from collections import OrderedDict
from dataclasses import dataclass

from tqdm import tqdm

from gaudi_spec.host.terminal import harmless
from gaudi_spec.workloads.prompt_set import Prompt

Place = tuple[int, int]  # a row's index, and a sample's number


@dataclass
class _Entry:
    heading: str  # empty once it is on the screen
    opening: str  # what the answer continues
    ending: str
    text: str = ""
    shown: int = 0  # characters of both
    finished: bool = False


class Transcript:
    """Shows sequences in the order that they were begun, whatever order they advance in.

    For programs, each text is one line, in upstream's notation. `readable` prints it as it is, and `live` also
    prints the earliest unfinished sequence as it grows.
    """

    def __init__(self, *, readable: bool, live: bool, plain: bool = False, mute: bool = False) -> None:
        """`plain` marks the second half of a comparison, which does not repeat the inputs."""
        self._readable, self._live, self._plain, self._mute = readable, live, plain, mute
        self._entries: OrderedDict[Place, _Entry] = OrderedDict()
        self._print("Without drafts:\n" if plain else "\nInput/outputs:\n")

    def begin(self, place: Place, prompt: Prompt, as_read: str, *, chat: bool, last: bool) -> None:
        """`last` is of its row's sequences."""
        index, sample = place
        heading = f"{'plain' if self._plain else 'output'} {index + 1}.{sample + 1}: "
        if sample == 0 and not self._plain:
            heading = f"input {index + 1}: {self._format(prompt)}\n{heading}"
        self._entries[place] = _Entry(heading, "" if chat and self._readable else as_read, "\n\n" if last else "\n")

    def grow(self, place: Place, text: str) -> None:
        """`text` is all of the answer so far."""
        self._entries[place].text = text
        if self._live and place == next(iter(self._entries)):
            self._show(place)

    def finish(self, place: Place, text: str, note: str | None = None) -> None:
        entry = self._entries[place]
        entry.text, entry.finished = text, True
        if note:
            entry.ending = f"\n[{harmless(note)}]{entry.ending}"
        while self._entries and self._entries[first := next(iter(self._entries))].finished:
            self._show(first)

    def close(self) -> None:
        """Show what there is of the unfinished sequences."""
        for place, entry in list(self._entries.items()):
            if entry.finished or entry.text:
                entry.finished = True
                self._show(place)

    def _show(self, place: Place) -> None:
        entry = self._entries[place]
        whole = entry.opening + entry.text
        text = entry.heading + self._format(whole[entry.shown :])
        entry.heading, entry.shown = "", len(whole)
        if entry.finished:
            del self._entries[place]
            text += entry.ending
        self._print(text)

    def _format(self, text: Prompt) -> str:
        if not self._readable:
            return repr((text,))
        if not isinstance(text, str):
            text = "\n".join(f"[{message['role']}] {message.get('content', '')}" for message in text)
        return harmless(text)

    def _print(self, text: str) -> None:
        if self._mute:
            return
        if self._live:
            sys.stdout.write(text)
        else:
            tqdm.write(text, file=sys.stdout, end="")  # above the progress bar
        sys.stdout.flush()
