"""A JSON file that is longer than a row may be, streamed by ijson. Smaller ones go to `json`, which forgives more."""

import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

import ijson

from nibbletune.data import json_text
from nibbletune.data.readers.json_objects import as_row
from nibbletune.data.readers.text import BYTE_ORDER_MARK, MAX_ROW_CHARACTERS, TOO_LONG, RowWithPlace
from nibbletune.io.errors import BadRow, UsageError, brief

_CHUNK_CHARACTERS = 1 << 18
_MISSING_VALUE = re.compile(r'(?<!\\)":\s*NaN')  # Python writes it. Inside a string, the quote would be escaped.
# Half of a surrogate pair, of which ijson would make a question mark.
_HALF_CHARACTER = re.compile(r"\\u(?<!\\\\u)d[89ab]..(?!\\ud[c-f])", re.IGNORECASE)

Event = tuple[str, str, Any]  # ijson's: the path to a value, what it is, and the value.


def read(file: TextIO, path: Path, known_columns: Collection[str]) -> Iterator[RowWithPlace]:
    number = 1
    try:
        feed = _Feed(file)
        rows_at = _path_to_rows(feed.events(), known_columns)
        events = _checked_events(feed.events(), rows_at, known_columns)
        for row in ijson.items(events, rows_at):
            if feed.is_near_limit() and len(json_text.write(row)) > MAX_ROW_CHARACTERS:
                raise BadRow(TOO_LONG)
            feed.begin_row()
            yield f"{path}, row {number}", as_row(json_text.within_depth(row))
            number += 1
    except BadRow as fault:
        raise UsageError(f"{path}, row {number}: {fault}.") from None
    except (ijson.JSONError, ValueError) as error:
        raise UsageError(
            f"{path}, row {number}: invalid JSON ({brief(error)}). Mend the file there, or save it as JSON Lines."
        ) from None


class _Feed:
    """The text as ijson wants it, and no more of it than one row may take."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._characters_left = 0  # For the current row.

    def events(self) -> Iterator[Event]:
        """ijson's events, from the file's beginning."""
        self._file.seek(0)
        self.begin_row()
        return ijson.parse(ijson.from_iter(self._chunks()), multiple_values=True)

    def begin_row(self) -> None:
        self._characters_left = MAX_ROW_CHARACTERS

    def is_near_limit(self) -> bool:
        """Whether the row came within a chunk of the limit, and so has to be measured."""
        return self._characters_left < _CHUNK_CHARACTERS

    def _chunks(self) -> Iterator[bytes]:
        """The text in pieces that end at a comma, so that no NaN is cut in two."""
        held_back = self._file.read(1).removeprefix(BYTE_ORDER_MARK)
        while chunk := self._file.read(_CHUNK_CHARACTERS):
            if self._characters_left < 0:
                raise BadRow(f"{TOO_LONG}, or save the file as JSON Lines if it holds many")
            self._characters_left -= len(chunk)
            ready, comma, held_back = (held_back + chunk).rpartition(",")
            if comma:
                yield _encoded(ready + comma)
        yield _encoded(held_back)


def _encoded(text: str) -> bytes:
    """The text as bytes that ijson reads right: with an empty string for each NaN."""
    half = _HALF_CHARACTER.search(text)
    if half:
        raise BadRow(f"here or soon after is half of a Unicode character ({half[0]}); mend it, or save as JSON Lines")
    return _MISSING_VALUE.sub('": ""', text).encode(errors="surrogateescape")


def _path_to_rows(events: Iterator[Event], known_columns: Collection[str]) -> str:
    """ijson's path to the rows: a list's items, those of an object's list, or "" for values one after another."""
    for where, kind, _ in events:
        if not where and kind == "start_array":
            return "item"
        if not where and kind == "end_map":
            return ""
        if kind == "start_map" and _list_key(where):
            is_column = _list_key(where).strip().lower() in known_columns  # Then the object is a row itself.
            return "" if is_column else where
    return ""


def _checked_events(events: Iterator[Event], rows_at: str, known_columns: Collection[str]) -> Iterator[Event]:
    """The events, with numbers as `json_text` has them. Nothing around the rows may be left out unseen."""
    is_wrapped = "." in rows_at
    inside_row = f"{rows_at}."
    for where, kind, value in events:
        if is_wrapped and where != rows_at and not where.startswith(inside_row):
            if kind == "start_map" and _list_key(where):
                raise BadRow(f"the file holds a second list of rows, {_list_key(where)!r}; give each its own file")
            if where.strip().lower() in known_columns:
                raise BadRow(f"the column {where!r} stands outside the list of rows; put it into each")
        if isinstance(value, Decimal):
            value = json_text.Number(str(value))
        yield where, kind, value


def _list_key(where: str) -> str:
    """The key of the outer object's list, if the path leads to one of its items. Otherwise ""."""
    key, _, rest = where.partition(".")
    return key if rest == "item" else ""
