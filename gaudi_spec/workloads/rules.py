"""The ways in which releases have made answers of a file. A run is finished under the rules that began it."""

from enum import IntEnum


class Rules(IntEnum):
    # A prompt is one field, with its messages as they stand. A special token that is typed in one is that token,
    # and an answer ends only at the checkpoint's end tokens.
    ONE_FIELD = 1
    # A prompt is made by the layouts of known datasets. As before, a line's own settings are left out, a .txt file
    # may be a table, texts stay raw beside chats, and a chat's reasoning is part of its text.
    LAYOUTS = 2
    CURRENT = 3
