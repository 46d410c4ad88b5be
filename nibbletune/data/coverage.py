"""The check that nothing in a row vanishes: each of its texts is in the rendered example, or is bookkeeping.

It looks only at the row as it was read and at the text that was tokenized. So it catches a column that we do not know,
a field that we misread, and what a chat template drops, all alike.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from nibbletune.data import bookkeeping, columns
from nibbletune.data.chat import reasoning
from nibbletune.data.chat.layouts import LAYOUTS
from nibbletune.data.json_text import decoded
from nibbletune.data.messages import speaker_of
from nibbletune.data.parts import PICTURES, Unreadable, as_text, is_picture
from nibbletune.data.schema import Schema
from nibbletune.io.errors import BadRow, UnclearColumn, UsageError
from nibbletune.pictures import marks

_ESCAPES_AND_PUNCTUATION = re.compile(r"\\++(?:[nrtbf]|u00[01].)?|[^\w\\]+")
_STORED_STRUCTURE = re.compile(r'\s*[\[{"]')
# Templates act on these, and do not write them.
_MARKUP = [*(re.escape(mark) for mark in reasoning.TAGS), r"<[|｜/][^<>\s]*>", r"/(?:no_)?think\b|/system_override"]
_MARKUP.append(marks.TAG)
_LAYOUT_WORDS = {*re.findall(r"[a-z]+", " ".join(LAYOUTS.values()).replace("\\n", " ").lower()), "inst", "sys", "s"}
_LAYOUT_WORDS |= {"question", "answer", "q", "output", "context", "prompt"}
_SHOWN_CHARACTERS = 60
_SURVEYED_ROWS = 1000


class Text(NamedTuple):
    """One text of a row."""

    path: tuple[str, ...]  # Its column, and the keys that lead to it from there.
    value: str


class Rendered:
    """An example's text. A template may trim what it is given, or write it as JSON."""

    def __init__(self, texts: Iterable[str], stop_tokens: Iterable[str]) -> None:
        self._text = "".join(texts)
        self._markup = re.compile("|".join([*_MARKUP, *map(re.escape, stop_tokens)]))
        self._position = 0

    def has_exactly(self, text: str) -> bool:
        # Texts mostly come in their order. Going on from the last one keeps a long chat's time linear.
        position = self._text.find(text, self._position)
        if position < 0:
            return text in self._text
        self._position = position
        return True

    def has_words_of(self, text: str) -> bool:
        """Whether it has the text but for spaces, punctuation, escapes and markup."""
        return all(
            _letters(part) in self._letters or _letters(json.dumps(part)) in self._letters
            for part in self._markup.split(text)
        )

    @cached_property
    def _letters(self) -> str:
        return _letters(self._text)


class UnusedSurvey:
    """Watches one source's first rows for a column that looks like bookkeeping, and yet is all that tells them apart.

    So it is with `source` under a prompt that is always "Translate."
    """

    def __init__(self) -> None:
        self._rows = 0
        self._prompts: set[int] = set()
        self._values: dict[str, set[int]] = defaultdict(set)
        self._questions: dict[str, str] = {}

    def add(self, place: str, prompt_hash: int, passed_over: list[Text], schema: Schema) -> None:
        self._rows += 1
        if self._rows > _SURVEYED_ROWS:
            return
        self._prompts.add(prompt_hash)
        for text in passed_over:
            column = text.path[0]
            self._values[column].add(hash(text.value))
            if column not in self._questions:
                self._questions[column] = f"{place}: {_about_a_column(text, schema)}"

    def ask_if_unclear(self) -> None:
        for column, values in self._values.items():
            if len(values) >= 2 * len(self._prompts):
                raise UsageError(f"{self._questions[column]}. Rows with the same prompt differ in it.")


def check(row: dict[str, Any], schema: Schema, rendered: Rendered) -> list[Text]:
    """Raises for the first text that is lost. Returns the unused cells that were taken for tags or figures."""
    passed_over = []
    for column, cell in row.items():
        if column in schema.exempt or bookkeeping.is_record(column) or schema.may_leave_out(column):
            continue
        if column not in schema.unused:
            lost = next(_lost_texts((column,), cell, schema, rendered), None)
            if lost:
                raise BadRow(_about_a_field(lost, schema))
        elif _is_passed_over(column, cell, row, schema, rendered):
            passed_over.append(Text((column,), as_text(cell)))
    return passed_over


def _is_passed_over(column: str, cell: Any, row: dict[str, Any], schema: Schema, rendered: Rendered) -> bool:
    """Whether an unused cell is bookkeeping. False if it only repeats what is trained; raises if it is neither."""
    if isinstance(cell, Unreadable) or rendered.has_exactly(as_text(cell).strip()):
        return False
    if isinstance(cell, str) and bookkeeping.is_figure(cell):
        return True
    lost = list(_lost_texts((column,), cell, schema, rendered))
    for text in lost:
        if not _only_lays_out(text.value, row, schema):
            raise UnclearColumn(_about_a_column(text, schema))
    if lost:
        return False
    texts = list(_strings(cell)) or [as_text(cell)]
    return not all(rendered.has_words_of(text) for text in texts)


def _lost_texts(path: tuple[str, ...], value: Any, schema: Schema, rendered: Rendered) -> Iterator[Text]:
    """The texts in a value, at any depth, that are neither rendered nor bookkeeping."""
    name = path[-1]
    is_field = len(path) > 1
    if bookkeeping.is_record(name) or schema.may_leave_out(name) or (is_field and bookkeeping.is_structure(name)):
        return
    is_pictures = PICTURES.fullmatch(name.lower()) or (isinstance(value, dict) and is_picture(value))
    if is_pictures and path[0] not in schema.unused:  # The model sees those.
        return
    if isinstance(value, dict):
        speaker = speaker_of(value)  # Elsewhere a name is a tag.
        if speaker and not schema.may_leave_out("name") and not rendered.has_words_of(speaker):
            yield Text((*path, "name"), speaker)
        for key, item in value.items():
            yield from _lost_texts((*path, str(key)), item, schema, rendered)
    elif isinstance(value, list):
        for item in value:
            yield from _lost_texts(path, item, schema, rendered)
    elif isinstance(value, str) and not rendered.has_exactly(value.strip()):
        if bookkeeping.is_tag(name, value) or bookkeeping.is_tag(path[0], value):
            return
        stored = _stored_structure(value)
        if stored is not None:
            yield from _lost_texts(path, stored, schema, rendered)
        elif not rendered.has_words_of(value):
            yield Text(path, value)


def _stored_structure(text: str) -> Any:
    """The list or the object that a text spells, as in a table's cell, or None."""
    if _STORED_STRUCTURE.match(text):
        with suppress(BadRow):
            return decoded(text, "a cell")
    return None


def _only_lays_out(text: str, row: dict[str, Any], schema: Schema) -> bool:
    """Whether a text is just the row's other columns in a prompt's layout, as Alpaca's `text` is."""
    used_cells = [row[column] for column in row if column not in schema.unused]
    rest = text
    for used_text in sorted(_strings(used_cells), key=len, reverse=True):
        if used_text.strip():
            rest = re.sub(rf"(?<!\w){re.escape(used_text.strip())}(?!\w)", " ", rest)
    without_tags = re.sub(r"<[^<>\s]*>", " ", rest)
    words = set(re.findall(r"\w+", without_tags.lower()))
    return rest != text and words <= _LAYOUT_WORDS


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def _letters(text: str) -> str:
    return _ESCAPES_AND_PUNCTUATION.sub("", text)


def _about_a_column(lost: Text, schema: Schema) -> str:
    """The message for a column that is not used at all."""
    column = lost.path[0]
    flag_with = schema.asked.flag_with
    name = column.strip().lower()
    if columns.REASONING.fullmatch(name):
        use_it = f"{flag_with(f'reasoning={column}')} to put it into the answer"
    elif name == "solution":
        use_it = f"{flag_with(f'solution={column}')} to put it into the answer"
    else:
        use_it = f"{flag_with(f'input={column}')} to put it into the prompt"
    leave_it = f"{flag_with(f'unused={column}')} to leave it out"
    remedy = f"{use_it}, or {leave_it}" if schema.has_prompt else leave_it
    return f"the column {column!r} would not be trained: {_shortened(lost.value)}. Pass {remedy}"


def _about_a_field(lost: Text, schema: Schema) -> str:
    """The message for a text that is lost from a column that is used."""
    flag = schema.asked.flag_with(f"unused={lost.path[-1]}")
    problem = f"{_shortened(lost.value)}, in {'.'.join(lost.path)}, would not be trained"
    if schema.lists_answers and lost.path[0] == schema.columns["response"]:
        return f"{problem}: only a row's first answer is. Pass {flag} to let the others go"
    return (
        f"{problem}: this layout or the chat template has no place for it. "
        f"Pass {flag} to let such text go, or try another --chat_template"
    )


def _shortened(text: str) -> str:
    shown = repr(text[:_SHOWN_CHARACTERS])
    return f"{shown}..." if len(text) > _SHOWN_CHARACTERS else shown
