"""What a model writes, as people read it: without its family's frame, and with any reasoning in a <think> block."""

from collections.abc import Iterable

from nibbletune.data.chat.reasoning import THINK, Marks
from nibbletune.data.chat.rendering import Frame


def opening(prompt: str, marks: Marks) -> str:
    """What an answer lacks if its prompt has opened the block."""
    return THINK.opening if marks.opens(prompt) else ""


def readable(text: str, frame: Frame) -> str:
    """The text without its frame, and with any reasoning between the marks of a <think> block."""
    text = text.removeprefix(frame.before_answer).removesuffix(frame.after_answer)
    if frame.before_reasoning and text.startswith(frame.before_reasoning):
        text = THINK.opening + text.removeprefix(frame.before_reasoning)
    return text.replace(frame.after_reasoning, THINK.closing, 1) if frame.after_reasoning else text


def settled(text: str, frame: Frame) -> str:
    """The part of an unfinished text whose `readable` form no further token can change."""
    text = text.rstrip("\ufffd")  # The first bytes of a character.
    if any(mark.startswith(text) for mark in (frame.before_answer, frame.before_reasoning)):
        return ""
    return without_beginnings(text, (frame.after_reasoning, frame.after_answer))


def without_beginnings(text: str, marks: Iterable[str]) -> str:
    """The text without an end that may yet grow into one of the marks."""
    sizes = [size for mark in marks for size in range(1, len(mark) + 1) if text.endswith(mark[:size])]
    return text[: len(text) - max(sizes, default=0)]
