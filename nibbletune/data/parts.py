"""A turn's content as a list of parts, as OpenAI, Anthropic, Gemini, Bedrock and LLaMA-Factory write it."""

import re
from dataclasses import dataclass, field
from typing import Any

from nibbletune.data import json_text
from nibbletune.io.errors import BadRow
from nibbletune.pictures import marks, references

NO_MEDIA = "and only text and pictures can be trained"
# The names of columns, and of a turn's fields.
PICTURES = re.compile(r"(image|img|picture|photo)(_?(?P<location>url|path|file)|_?\d+)?s?")
SOUND_OR_VIDEO = re.compile(r"(audio|video)(_?(url|path|file|\d+))?s?")
# Gemini and Bedrock give a part no type, but one of these keys.
_KEYS = ("text", "json", "reasoningcontent", "functioncall", "tooluse", "functionresponse", "toolresult")
_MEDIA_KEYS = ("image", "imageurl", "audio", "video", "document", "inlinedata", "filedata")
_ACCOMPANYING_KEYS = {"thought", "thoughtsignature", "videometadata"}  # A part may have these beside that one.


class Unreadable(str):
    """In place of a spreadsheet's cell that has no value, what it holds instead. It spoils a row that uses it."""


@dataclass
class Content:
    """What a turn's parts hold, by kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # Turns of the role `tool`.


def as_text(value: Any) -> str:
    """A cell as the text that it was written as."""
    if isinstance(value, bytes):
        raise BadRow("a cell holds binary data. If that is a picture, name its column with --columns image=COLUMN")
    if isinstance(value, dict | list | bool):
        return json_text.write(value)
    return "" if value is None or value != value else str(value)  # Tables write a missing value as NaN.


def has_media(value: Any) -> bool:
    """Whether a cell for images, audio or video holds anything."""
    if isinstance(value, list):
        return any(map(has_media, value))
    return bool(value) and value == value and value != "[]"  # NaN and "[]" are a table's empty cells.


def pictures_in(cell: Any) -> list[str]:
    """The references in a cell for pictures, which may hold one, a list of them, or that list as text."""
    if isinstance(cell, Unreadable):
        raise BadRow(f"its picture's cell holds {cell}")
    if isinstance(cell, str) and re.match(r"\s*\[\s*['\"{\]]", cell):
        cell = json_text.decoded(cell, "a list of pictures")
    items = cell if isinstance(cell, list) else [cell]
    found = [references.reference_in(item) for item in items if has_media(item) and str(item).strip()]
    if not all(found):
        raise BadRow(f"it has {cell!r:.60} for a picture. Give a path")
    return found


def is_picture(part: dict[str, Any]) -> bool:
    fields = _fields(part)
    inline = fields.get("inlinedata")  # Gemini's, which may be a sound too.
    if isinstance(inline, dict):
        return str(_fields(inline).get("mimetype")).startswith("image/")
    return _kind(fields) in ("image", "imageurl", "inputimage")


def is_parts(value: Any) -> bool:
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        return False
    return not value or any(_kind(_fields(part)) for part in value)


def is_prompt_in_parts(value: Any) -> bool:
    """A stricter `is_parts`: outside a turn, a list of objects with a `type` may as well be the user's own JSON."""
    return is_parts(value) and any(part.get("type") in ("text", "image", "image_url") for part in value)


def read(value: Any) -> Content:
    """A turn's content. Anything but a list of parts is text, such as an answer that is JSON."""
    if not is_parts(value):
        return Content(as_text(value))
    content = Content()
    for part in value:
        _add_part(content, _fields(part))
    return content


def first_of(fields: dict[str, Any], *keys: str) -> Any:
    """The value of the first of these keys that is there, or None."""
    return next((fields[key] for key in keys if key in fields), None)


def _add_part(content: Content, part: dict[str, Any]) -> None:
    kind = _kind(part)
    body = first_of(part, kind, "text", "value", "content")
    # A part with a type has its details beside that. One without has them inside its one key.
    details = _fields(body) if isinstance(body, dict) and "type" not in part else part
    if kind in ("reasoning", "thinking", "reasoningcontent") or part.get("thought"):
        nested = details.get("reasoningtext")
        content.reasoning += read(nested.get("text") if isinstance(nested, dict) else body).text
    elif kind in ("text", "inputtext", "outputtext", "json"):
        content.text += as_text(body)
    elif is_picture(part):
        content.text += marks.mark(references.reference_in(part))
    elif kind == "toolcall":
        content.calls.append(part if body is None else body)
    elif kind in ("tooluse", "functioncall"):
        call = {"name": details.get("name"), "arguments": first_of(details, "input", "args", "arguments")}
        content.calls.append(call | _given(id=first_of(details, "id", "tooluseid")))
    elif kind in ("toolresult", "functionresponse"):
        result = {"role": "tool", "content": read(first_of(details, "content", "response")).text}
        result |= _given(name=details.get("name"), tool_call_id=first_of(details, "tooluseid", "id"))
        content.results.append(result)
    elif "cachepoint" not in part:
        raise BadRow(f"it has a part of type {part.get('type', ', '.join(part))!r}, {NO_MEDIA}")


def _fields(part: dict[str, Any]) -> dict[str, Any]:
    """A part's fields, with the same keys whether they are written in camel case or with underscores."""
    return {_plain(key): value for key, value in part.items() if value is not None}


def _plain(name: Any) -> str:
    return str(name).replace("_", "").lower()


def _kind(part: dict[str, Any]) -> str:
    """Its type, or the one key that stands for that. Empty if it is no part."""
    if "type" in part:
        return _plain(part["type"])
    keys = list(part.keys() - _ACCOMPANYING_KEYS)
    if len(keys) == 1 and keys[0] in (*_KEYS, *_MEDIA_KEYS):
        return keys[0]
    return ""


def _given(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
