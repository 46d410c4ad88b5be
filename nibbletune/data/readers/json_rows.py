"""Rows of JSON and JSON Lines files. Which it is, the content tells: JSON Lines files are often named .json."""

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


def read(file: TextIO, path: Path, reading: Reading) -> Iterator[RowWithPlace]:
    text = file.read(MAX_ROW_CHARACTERS + 1)
    file.seek(0)
    if _has_a_row_a_line(text, path):
        return _by_line(file, path)
    if len(text) > MAX_ROW_CHARACTERS:
        return large_json.read(file, path, reading.known_columns)
    return _whole(text, path, reading)


def _has_a_row_a_line(text: str, path: Path) -> bool:
    if not (start := re.match(rf"[\s{BYTE_ORDER_MARK}]*+(.*\S)[^\S\n]*\n\s*+{BYTE_ORDER_MARK}?(\S.?)", text)):
        return False
    first, second = start.groups()
    if second.startswith(("{", "[{")) and not first.endswith(("[", ",", ":")):
        return True
    return ".jsonl" in path.name.lower() and first != "{" and not first.startswith("[") and not first.endswith("[")


def _by_line(file: TextIO, path: Path) -> Iterator[RowWithPlace]:
    for number, line in enumerate(lines(file, path), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", as_row(json_text.parse(line))
            except BadRow as fault:
                yield f"{path}, line {number}", fault


def _whole(text: str, path: Path, reading: Reading) -> Iterator[RowWithPlace]:
    values = _values(text, path)
    head = list(itertools.islice(values, 2))
    is_one_object = len(head) == 1 and isinstance(head[0][1], dict) and not text.rstrip().endswith("]")
    if is_one_object and (rows := json_objects.rows_in(head[0][1], path, reading)) is not None:
        return ((f"{path}, row {number}", as_row(row)) for number, row in enumerate(rows, 1))
    return ((f"{path}, line {line}", as_row(value)) for line, value in itertools.chain(head, values))


def _values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """The items of a list, or values one after another, each with the line on which it begins."""
    line, start, end, in_list = 1, 0, 0, False
    while True:
        previous, start = start, _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", previous, start)
        if start == len(text) and not in_list:
            return
        if text.startswith("]" if in_list else "[", start):
            end, in_list = start + 1, not in_list
            continue
        try:
            value, end = json_text.parse_at(text, start)
        except BadRow as fault:
            line = getattr(fault.__cause__, "lineno", line)
            raise UsageError(f"{path}, line {line}: {fault}. Mend the file there.") from None
        yield line, value
