"""A multiple-choice question's choices as lines of its prompt, and an answer that points at one of them."""

import re
import string
from contextlib import suppress
from typing import Any

from nibbletune.data.json_text import decoded
from nibbletune.data.parts import as_text
from nibbletune.io.errors import BadRow

_LABELLED = re.compile(r"\(?([A-Za-z])[.):]")
_NUMBERED_COLUMN = re.compile(r"\D*(\d)\s*")
_STRINGS_WITHOUT_COMMA = re.compile(r"'\s+'")  # As NumPy prints an array. Python would read them as one string.


def read(cells: dict[str, Any]) -> list[str]:
    """A line for each choice. The cells, by their columns, are one for each choice or one for all."""
    choices = _with_labels_as_keys(_gathered(cells))
    if isinstance(choices, list):
        texts = [as_text(choice) for choice in choices]
        labels = _default_labels(len(texts))
        if all(_begins_with_label(text, label) for label, text in zip(labels, texts, strict=True)):
            return texts
        choices = dict(zip(labels, texts, strict=True))
    if isinstance(choices, dict):
        return [f"{label}. {as_text(text)}" for label, text in choices.items() if as_text(text).strip()]
    return [as_text(choices)] if as_text(choices).strip() else []


def may_be_index(answer: Any, lines: list[str]) -> bool:
    """Whether the answer may count the choices, from 0 or from 1: a row cannot tell. A choice's label is no index."""
    text = as_text(answer).strip()
    if not lines or not re.fullmatch(r"\d{1,4}(\.0)?", text) or any(line.startswith(f"{text}. ") for line in lines):
        return False
    return len(lines) == 1 or float(text) <= len(lines)  # One line is all the choices, as the row wrote them.


def pointed_at(answer: Any, lines: list[str], first: int) -> str:
    """The line of the choice with this number, where the first has the number `first`."""
    text = as_text(answer).strip().removesuffix(".0")
    if len(lines) < 2:
        raise BadRow("its answer is the number of a choice, and it has no list of choices. Give them as a JSON list")
    if not re.fullmatch(r"\d{1,4}", text) or not first <= int(text) < first + len(lines):
        raise BadRow(f"its answer is {text!r:.40}, and its choices are numbered {first} to {first + len(lines) - 1}")
    return lines[int(text) - first]


def _gathered(cells: dict[str, Any]) -> Any:
    """The choices as one value: a list, a dict, or a text that holds them all."""
    values = list(cells.values())
    if len(values) == 1:
        return _decoded_if_stored(values[0])
    numbers = [numbered[1] for column in cells if (numbered := _NUMBERED_COLUMN.fullmatch(column))]
    if values and len(set(numbers)) == len(values):  # The answer will name them by these numbers.
        return dict(zip(numbers, values, strict=True))
    return values


def _decoded_if_stored(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) and not _STRINGS_WITHOUT_COMMA.search(cell):
        with suppress(BadRow):
            return decoded(cell, "the choices")
    return cell


def _with_labels_as_keys(choices: Any) -> Any:
    """Choices that come with `label` and `text`, as a dict from one to the other. Others stay as they are."""
    if isinstance(choices, list) and choices and all(_is_labelled(choice) for choice in choices):
        return {choice["label"]: choice["text"] for choice in choices}
    if _is_labelled(choices) and isinstance(choices["text"], list):  # ARC's.
        return dict(zip(choices["label"], choices["text"], strict=False))
    return choices


def _default_labels(count: int) -> list[str]:
    """Letters, or numbers if there are too few of those."""
    if count <= len(string.ascii_uppercase):
        return list(string.ascii_uppercase[:count])
    return [str(number) for number in range(1, count + 1)]


def _begins_with_label(text: str, label: str) -> bool:
    match = _LABELLED.match(text)
    return match is not None and match[1].upper() == label


def _is_labelled(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"label", "text"}
