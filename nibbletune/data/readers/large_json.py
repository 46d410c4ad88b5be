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
# ijson would make a question mark of it.
_HALF_CHARACTER = re.compile(r"\\u(?<!\\\\u)d[89ab]..(?!\\ud[c-f])", re.IGNORECASE)

Event = tuple[str, str, Any]  # ijson's: the path to a value, what it is, and the value.


def read(file: TextIO, path: Path, known_columns: Collection[str]) -> Iterator[RowWithPlace]:
    number = 1
    try:
        feed = _Feed(file)
        rows_at = _find_rows(feed.events(), known_columns)
        for row in ijson.items(_checked(feed.events(), rows_at, known_columns), rows_at):
            if feed.end_row() and len(json_text.write(row)) > MAX_ROW_CHARACTERS:
                raise BadRow(TOO_LONG)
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
        self.file, self._room = file, 0

    def events(self) -> Iterator[Event]:
        self.file.seek(0)
        self._room = MAX_ROW_CHARACTERS
        return ijson.parse(ijson.from_iter(self._chunks()), multiple_values=True)

    def end_row(self) -> bool:
        """Whether the row came within a chunk of the limit, and so has to be measured."""
        is_close, self._room = self._room < _CHUNK_CHARACTERS, MAX_ROW_CHARACTERS
        return is_close

    def _chunks(self) -> Iterator[bytes]:
        text = self.file.read(1).removeprefix(BYTE_ORDER_MARK)
        while chunk := self.file.read(_CHUNK_CHARACTERS):
            if self._room < 0:
                raise BadRow(f"{TOO_LONG}, or save the file as JSON Lines if it holds many")
            self._room -= len(chunk)
            whole, comma, text = (text + chunk).rpartition(",")  # So that no NaN is cut in two.
            if comma:
                yield _encoded(whole + comma)
        yield _encoded(text)


def _encoded(text: str) -> bytes:
    if half := _HALF_CHARACTER.search(text):
        raise BadRow(f"here or soon after is half of a Unicode character ({half[0]}); mend it, or save as JSON Lines")
    return _MISSING_VALUE.sub('": ""', text).encode(errors="surrogateescape")


def _find_rows(events: Iterator[Event], known_columns: Collection[str]) -> str:
    """ijson's path to the rows: a list's items, those of an object's list, or values one after another."""
    for where, kind, _ in events:
        if not where and kind in ("start_array", "end_map"):
            return "item" if kind == "start_array" else ""
        if kind == "start_map" and (key := _list_key(where)):
            return "" if key.strip().lower() in known_columns else where
    return ""


def _checked(events: Iterator[Event], rows_at: str, known_columns: Collection[str]) -> Iterator[Event]:
    """Nothing around the rows may be left out unseen."""
    for where, kind, value in events:
        if "." in rows_at and where != rows_at and not where.startswith(f"{rows_at}."):
            if kind == "start_map" and _list_key(where):
                raise BadRow(f"the file holds a second list of rows, {_list_key(where)!r}; give each its own file")
            if where.strip().lower() in known_columns:
                raise BadRow(f"the column {where!r} stands outside the list of rows; put it into each")
        yield where, kind, json_text.Number(str(value)) if isinstance(value, Decimal) else value


def _list_key(where: str) -> str:
    key, _, rest = where.partition(".")
    return key if rest == "item" else ""
