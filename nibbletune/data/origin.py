"""Where an example came from, for reports and messages."""

from typing import NamedTuple

from nibbletune.data.messages import Conversation

_KEPT_CHARACTERS = 300


class Origin(NamedTuple):
    """What people know a row by."""

    row: int  # From 0.
    place: str  # Its file and line.
    question: str  # The beginning of its last one, or of its text.

    @classmethod
    def of(cls, number: int, place: str, row: Conversation) -> "Origin":
        text = row.text or _last_question(row)
        if len(text) > _KEPT_CHARACTERS:
            text = f"{text[:_KEPT_CHARACTERS]} (...)"
        return cls(number, place, text)


def _last_question(row: Conversation) -> str:
    for turn in reversed(row.messages):
        if turn["role"] == "user":
            return "\n\n".join(turn[key] for key in ("content", "input") if key in turn)
    return ""
