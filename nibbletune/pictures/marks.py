"""Marks that stand for pictures in a turn's text, so that all the code which reads and renders turns sees only text.

A mark first holds a row's reference to a picture, and once the gallery has found that, the picture's key.
"""

import re
import uuid
from collections.abc import Callable, Iterable
from typing import Any

TAG = "<image>"  # What people write where a picture goes.
_EDGE = uuid.uuid4().hex  # No text can hold it by chance or by design.
_MARK = re.compile(rf"{_EDGE}\((.*?)\){_EDGE}", re.DOTALL)


def mark(content: str) -> str:
    return f"{_EDGE}({content}){_EDGE}"


def are_in(text: str) -> bool:
    return _EDGE in text


def contents(text: str) -> list[str]:
    return _MARK.findall(text)


def in_turns(turns: Iterable[dict[str, Any]]) -> list[str]:
    return [content for turn in turns for content in contents(turn["content"])]


def replaced(text: str, replacement: Callable[[str], str]) -> str:
    """The text with `replacement(content)` in place of each mark."""
    return _MARK.sub(lambda found: replacement(found[1]), text)


def put_into(text: str, pictures: list[str]) -> str:
    """The text with a mark for each picture: at its tags if there are as many, or else before it."""
    first, *others = text.split(TAG)
    if len(others) != len(pictures):
        return "".join(map(mark, pictures)) + text
    return first + "".join(mark(picture) + stretch for picture, stretch in zip(pictures, others, strict=True))


def as_tags(text: str) -> str:
    """The text for people, and for whatever is stored."""
    return _MARK.sub(TAG, text)


def as_parts(text: str) -> str | list[dict[str, str]]:
    """A turn's content as chat templates take it."""
    if not are_in(text):
        return text
    first, *others = _MARK.split(text)[::2]
    parts = [{"type": "text", "text": first}]
    for stretch in others:
        parts += [{"type": "image"}, {"type": "text", "text": stretch}]
    return [part for part in parts if part.get("text") != ""]
