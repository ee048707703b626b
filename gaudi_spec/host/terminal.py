"""Text from models and files, made safe to show."""

import re

# C0 and C1 controls but tab and newline, and the overrides that reorder a line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Spell out control characters, so that the text cannot move the cursor or command the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
