"""Where an example came from, for reports, messages and users' metrics."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nibbletune.data.messages import Conversation, Message, is_turns
from nibbletune.pictures import marks

_KEPT_CHARACTERS = 300


class RowContent(NamedTuple):
    """A row as a user's function gets it."""

    prompt: str | list[Message] = ""  # Text if the row has it as text.
    columns: Mapping[str, Any] = {}
    reference: Message | None = None  # Of a row that is kept as a prompt: the answer that it came with.

    @classmethod
    def of(
        cls, row: Conversation, prompt: list[Message], raw: object, reference: Message | None = None
    ) -> "RowContent":
        """`prompt` is the row's turns before the answer that is asked for, and `raw` the row as its file has it."""
        columns = _without_bytes(raw) if isinstance(raw, dict) else {}
        prompt = [turn | {"content": marks.as_tags(turn["content"])} for turn in prompt]
        is_one_question = [turn["role"] for turn in prompt if turn["role"] != "system"] == ["user"]
        is_text = row.has_plain_prompt and is_one_question and not any(map(is_turns, columns.values()))
        return cls(last_question(prompt) if is_text or not prompt else prompt, columns, reference)


class Origin(NamedTuple):
    """What people know a row by."""

    row: int  # From 0.
    place: str  # Its file and line.
    question: str  # The beginning of its last one, or of its text.
    content: RowContent = RowContent()  # Kept only where a function will ask for it.
    pictures: Sequence[str] = ()  # Their paths.

    @classmethod
    def of(cls, number: int, place: str, row: Conversation, pictures: Sequence[str]) -> "Origin":
        text = row.text or last_question(row.messages)
        if len(text) > _KEPT_CHARACTERS:
            text = f"{text[:_KEPT_CHARACTERS]} (...)"
        return cls(number, place, text, pictures=pictures)


def last_question(messages: list[Message]) -> str:
    for turn in reversed(messages):
        if turn["role"] == "user":
            return marks.as_tags("\n\n".join(turn[key] for key in ("content", "input") if key in turn))
    return ""


def _without_bytes(value: Any) -> Any:
    """A picture's own bytes are not kept a second time."""
    if isinstance(value, dict):
        return {key: _without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_bytes, value))
    return None if isinstance(value, bytes) else value
