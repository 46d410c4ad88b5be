"""Rows of CSV and TSV files. Every cell stays the text that it is."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from nibbletune import console
from nibbletune.data.text_files import MAX_ROW_CHARACTERS, Located, lines
from nibbletune.errors import BadRow, UsageError

_DELIMITERS = ",\t;|"
_LINES_BEFORE_HEADER = 20


def read(file: TextIO, path: Path, known_columns: Collection[str]) -> Iterator[Located]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(itertools.islice(lines(file, path), _LINES_BEFORE_HEADER))
    if not any(line.strip() for line in head):
        return
    skipped, delimiter = _find_header(head, known_columns)
    if any(line.strip(_DELIMITERS + " \n") for line in head[:skipped]):
        console.notice(f"{path}: the header is on line {skipped + 1}; what is above it is left out.")

    def body() -> Iterator[str]:
        file.seek(0)
        return itertools.islice(lines(file, path), skipped, None)

    # Many TSV files use no quoting, and there a cell may begin with a quotation mark.
    quoted = delimiter != "\t" or _is_quoted(body())
    first_rows = list(itertools.islice(csv.reader(head[skipped:], delimiter=delimiter), 2))
    spaced = all(len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]) for cells in first_rows)
    if spaced:
        console.notice(f"{path}: the space after each {delimiter!r} is read as part of the separator.")
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(body(), delimiter=delimiter, strict=True, quoting=quoting, skipinitialspace=spaced)
    header: list[str] = []
    while True:
        where = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(
                f'{where}: broken quoting ({error}). Close the quoted cell, and write a " in it as "".'
            ) from None
        if not header:
            header = [cell.strip() for cell in cells]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise UsageError(f"{where}: two columns are named {twice[0]!r}. Rename one.")
        elif any(cell.strip() for cell in cells) and cells != header:
            yield where, _row(header, cells, delimiter)


def _row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRow:
    width = max(index + 1 for index, name in enumerate(header) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        return BadRow(f"it has {len(cells)} cells and the header {width}; a cell that holds {delimiter!r} needs quotes")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(head: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """The first line with column names that we know; failing that, the first that is as wide as the last."""

    def cells(line: str, delimiter: str) -> list[str]:
        return [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()]

    def merit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, delimiter = candidate
        names = cells(head[index], delimiter)
        as_wide = sum(len(cells(line, delimiter)) == len(names) for line in head[index:]) if len(names) > 1 else 0
        known = min(2, len({name for name in names if name in known_columns}))
        return known, bool(names), as_wide, -index

    return max(itertools.product(range(len(head)), _DELIMITERS), key=merit)


def _is_quoted(body: Iterator[str]) -> bool:
    try:
        for _ in csv.reader(body, delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True
