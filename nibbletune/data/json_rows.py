"""Rows of JSON and JSON Lines files, streamed, each with its line number."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from nibbletune.data.text_files import MAX_ROW_CHARACTERS, TOO_LONG, Located, lines
from nibbletune.errors import BadRow, UsageError

MAX_DEPTH = 64
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels; flatten it"
_SCALAR = r'(?:"(?:[^"\\]|\\.)*"|[\w.+-]+)'
# An object whose first list of objects follows plain values only, as in {"version": 2, "data": [{...
_WRAPPER = re.compile(rf'\s*\{{(?:\s*{_SCALAR}\s*:\s*{_SCALAR}\s*,)*\s*"([^"]*)"\s*:\s*(?=\[\s*\{{)')
_SPACE = re.compile(r"\s*")


class Number(float):
    """A float that prints as it was typed, so that an answer of 1.50 stays 1.50."""

    text: str

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


_DECODER = json.JSONDecoder(parse_float=Number, strict=False)


def parse(text: str) -> Any:
    try:
        return _within_depth(_DECODER.decode(text))
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRow(f"invalid JSON ({error.msg}: column {error.colno})") from None
    except ValueError:
        raise BadRow("a number has thousands of digits; put it in quotes") from None


def read(file: TextIO, path: Path, known_columns: Collection[str]) -> Iterator[Located]:
    """The layout is told from the content, since JSON Lines files are often named .json."""
    head = file.read(1 << 16)
    file.seek(0)
    first, _, rest = head.lstrip().partition("\n")
    wrapper = _WRAPPER.match(head)
    if rest.lstrip().startswith(("{", "[{")) and not first.rstrip().endswith(("[", ",", ":")):
        return _by_line(file, path)
    if wrapper and wrapper[1].strip().lower() not in known_columns:
        return _Stream(file, path).wrapped(wrapper.end(), known_columns)
    if ".jsonl" in path.name.lower() and first.strip() != "{" and not first.startswith("["):
        return _by_line(file, path)
    return _Stream(file, path).values(known_columns)


def _by_line(file: TextIO, path: Path) -> Iterator[Located]:
    for number, line in enumerate(lines(file, path), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", _as_row(parse(line))
            except BadRow as fault:
                yield f"{path}, line {number}", fault


def _as_row(value: Any) -> dict[str, Any] | BadRow:
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        return {"messages": value}
    if isinstance(value, dict):
        return value
    return BadRow('a row must be an object, such as {"question": "...", "answer": "..."}')


def _within_depth(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [x for item in level if isinstance(item, dict | list) for x in _children(item)]
        if not level:
            return value
    raise BadRow(_TOO_DEEP)


def _children(item: dict[str, Any] | list[Any]) -> Collection[Any]:
    return item.values() if isinstance(item, dict) else item


class _Stream:
    """Decodes one value at a time from a window of the file, so memory follows the row and not the file."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.window, self.at, self.line = "", 0, 1

    def values(self, known_columns: Collection[str]) -> Iterator[Located]:
        """Rows in a list, one after another, or in the only list of an object."""
        while mark := self._peek():
            if mark == "[":
                yield from self._list()
                continue
            where, value = self._value()
            lists = _row_lists(value, known_columns)
            if len(lists) == 1 and not self._peek():
                yield from ((f"{self.path}, row {i}", _as_row(row)) for i, row in enumerate(value[lists[0]], 1))
            else:
                yield where, _as_row(value)

    def wrapped(self, list_start: int, known_columns: Collection[str]) -> Iterator[Located]:
        self.line += self.file.read(list_start).count("\n")
        self._peek()
        yield from self._list()
        try:
            others = _row_lists(
                parse('{"": 0' + self.window[self.at :] + self.file.read(MAX_ROW_CHARACTERS)), known_columns
            )
        except BadRow:
            raise self._error("the object around the list of rows is not valid JSON") from None
        if others:
            raise self._error(f"the file holds a second list of rows, {others[0]!r}; give each its own file")

    def _list(self) -> Iterator[Located]:
        self._advance(self.at + 1)
        while self._peek() != "]":
            where, value = self._value()
            yield where, _as_row(value)
            if self._peek() == ",":
                self._advance(self.at + 1)
            elif self._peek() != "]":
                raise self._error("invalid JSON (a comma or the closing ] is missing)")
        self._advance(self.at + 1)

    def _value(self) -> tuple[str, Any]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.window, self.at)
                _within_depth(value)
            except (RecursionError, BadRow):
                raise self._error(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self.window) - 16 or error.msg.startswith("Unterminated string")
                if cut_off and len(self.window) - self.at > MAX_ROW_CHARACTERS:
                    raise self._error(TOO_LONG) from None
                if not (cut_off and self._extend()):
                    self._advance(error.pos)
                    raise self._error(f"invalid JSON ({error.msg})") from None
            except ValueError:
                raise self._error("a number has thousands of digits; put it in quotes") from None
            else:
                where = f"{self.path}, line {self.line}"
                self._advance(end)
                return where, value

    def _peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self.window, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.window) or not self._extend():
                return self.window[self.at : self.at + 1]

    def _advance(self, to: int) -> None:
        self.line += self.window.count("\n", self.at, to)
        self.at = to

    def _extend(self) -> bool:
        more = self.file.read(max(1 << 20, len(self.window) - self.at))
        if more:
            self.window, self.at = self.window[self.at :] + more, 0
        return bool(more)

    def _error(self, cause: str) -> UsageError:
        return UsageError(f"{self.path}, line {self.line}: {cause}. Mend the file there.")


def _row_lists(value: Any, known_columns: Collection[str]) -> list[str]:
    """The keys under which an object holds rows; none if the object is a row itself."""
    if not isinstance(value, dict) or any(key.strip().lower() in known_columns for key in value):
        return []
    return [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
