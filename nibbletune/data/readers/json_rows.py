"""Rows of JSON and JSON Lines files. The content tells which it is, since JSON Lines files are often named .json."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from nibbletune.data import json_text
from nibbletune.data.readers import json_objects, large_json
from nibbletune.data.readers.json_objects import as_row
from nibbletune.data.readers.text import BYTE_ORDER_MARK, MAX_ROW_CHARACTERS, Reading, RowWithPlace, lines
from nibbletune.io.errors import BadRow, UsageError

_BETWEEN_VALUES = re.compile(rf"[\s,{BYTE_ORDER_MARK}]*")
# The first line that is not blank, and the first two characters of the next.
_FIRST_TWO_LINES = re.compile(rf"[\s{BYTE_ORDER_MARK}]*+(.*\S)[^\S\n]*\n\s*+{BYTE_ORDER_MARK}?(\S.?)")


def read(file: TextIO, path: Path, reading: Reading) -> Iterator[RowWithPlace]:
    text = file.read(MAX_ROW_CHARACTERS + 1)
    file.seek(0)
    if _is_json_lines(text, path):
        return _read_lines(file, path)
    if len(text) > MAX_ROW_CHARACTERS:
        return large_json.read(file, path, reading.known_columns)
    return _read_whole(text, path, reading)


def _is_json_lines(text: str, path: Path) -> bool:
    match = _FIRST_TWO_LINES.match(text)
    if not match:
        return False
    first, second = match.groups()
    if second.startswith(("{", "[{")) and not first.endswith(("[", ",", ":")):
        return True
    opens_longer_value = first == "{" or first.startswith("[") or first.endswith("[")
    return ".jsonl" in path.name.lower() and not opens_longer_value


def _read_lines(file: TextIO, path: Path) -> Iterator[RowWithPlace]:
    for number, line in enumerate(lines(file, path), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", as_row(json_text.parse(line))
            except BadRow as fault:
                yield f"{path}, line {number}", fault


def _read_whole(text: str, path: Path, reading: Reading) -> Iterator[RowWithPlace]:
    values = _values_with_lines(text, path)
    head = list(itertools.islice(values, 2))
    is_one_value = len(head) == 1 and not text.rstrip().endswith("]")  # And not a list of one.
    if is_one_value:
        _, content = head[0]
        rows = json_objects.rows_in(content, path, reading) if isinstance(content, dict) else None
        if rows is not None:
            return ((f"{path}, row {number}", as_row(row)) for number, row in enumerate(rows, 1))
    return ((f"{path}, line {line}", as_row(value)) for line, value in itertools.chain(head, values))


def _values_with_lines(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """The items of a list, or values one after another, each with the line on which it begins.

    json.loads would tell no item's line, and would refuse a trailing comma or a second value.
    """
    line = 1
    start = end = 0  # Of the last value or bracket.
    is_in_list = False
    while True:
        next_start = _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", start, next_start)
        start = next_start
        if start == len(text) and not is_in_list:
            return
        if text.startswith("]" if is_in_list else "[", start):
            end = start + 1
            is_in_list = not is_in_list
            continue
        try:
            value, end = json_text.parse_at(text, start)
        except BadRow as fault:
            line = getattr(fault.__cause__, "lineno", line)
            raise UsageError(f"{path}, line {line}: {fault}. Mend the file there.") from None
        yield line, value
