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


def read(cells: dict[str, Any]) -> list[str]:
    """A line for each choice. The cells, by their columns, are one for each choice or one for all."""
    choices: Any = next(iter(cells.values())) if len(cells) == 1 else list(cells.values())
    numbers = [numbered[1] for column in cells if (numbered := _NUMBERED_COLUMN.fullmatch(column))]
    if len(set(numbers)) == len(cells) > 1:  # The answer will name them so.
        choices = dict(zip(numbers, choices, strict=True))
    if isinstance(choices, str) and choices.lstrip().startswith(("[", "{")) and not re.search(r"'\s+'", choices):
        with suppress(BadRow):
            choices = decoded(choices, "the choices")
    if isinstance(choices, list) and choices and all(_is_labelled(choice) for choice in choices):
        choices = {choice["label"]: choice["text"] for choice in choices}
    elif isinstance(choices, dict) and _is_labelled(choices) and isinstance(choices["text"], list):  # ARC's.
        choices = dict(zip(choices["label"], choices["text"], strict=False))
    if isinstance(choices, list):
        texts = list(map(as_text, choices))
        labels = [*string.ascii_uppercase] if len(texts) <= 26 else [str(number + 1) for number in range(len(texts))]
        if all(
            (own := _LABELLED.match(text)) and own[1].upper() == at for at, text in zip(labels, texts, strict=False)
        ):
            return texts
        choices = dict(zip(labels, texts, strict=False))
    if isinstance(choices, dict):
        return [f"{label}. {as_text(text)}" for label, text in choices.items() if as_text(text).strip()]
    return [as_text(choices)] if as_text(choices).strip() else []


def may_be_index(answer: Any, lines: list[str]) -> bool:
    """Counted from 0 or from 1, which a row cannot tell. A choice's own label is no index."""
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


def _is_labelled(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"label", "text"}
