"""Rows of CSV, TSV and Excel files. Every cell stays the text that it is."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from nibbletune.data.readers.text import BYTE_ORDER_MARK, MAX_ROW_CHARACTERS, TOO_LONG, Reading, RowWithPlace, lines
from nibbletune.io.errors import BadRow, UsageError

_DELIMITERS = ",\t;|"
ROWS_BEFORE_HEADER = 20
_HEAD_CHARACTERS = 1 << 18
_LONGEST_HEADER = 4096

Record = tuple[str, list[str]]  # Where it is, and its cells.


class HeaderMerit(NamedTuple):
    """Of a record, as the header. The greatest is the likeliest."""

    known: int  # Column names that we know, up to two.
    has_names: bool
    as_wide: int  # Records, from this one on, that have as many cells.


def first_lines(file: TextIO) -> list[str]:
    head = file.read(_HEAD_CHARACTERS).removeprefix(BYTE_ORDER_MARK).split("\n")[:ROWS_BEFORE_HEADER]
    file.seek(0)
    return head


def is_table(head: list[str], known_columns: Collection[str]) -> bool:
    """Whether a text begins with column names that we know, or with names above lines that are divided alike."""
    head = [line[:_LONGEST_HEADER] for line in head if line.strip()]
    for line, delimiter in itertools.product(head, _DELIMITERS):
        names = line.replace('"', "").split(delimiter)
        if header_merit([names], known_columns).known > 1:
            return delimiter == "\t" or (line is head[0] and _are_names(names))
    for delimiter in _DELIMITERS:
        records = list(csv.reader(head, delimiter=delimiter))[: ROWS_BEFORE_HEADER // 2]
        is_even = len(records) > 1 and len(set(map(len, records))) == 1 and sum(map(bool, records[0])) > 1
        if is_even and (delimiter == "\t" or _are_names(records[0])):
            return True
    return False


def has_column(header: str, name: str) -> bool:
    return name in (cell.strip(' "') for cell in re.split(f"[{_DELIMITERS}]", header.lower()))


def _are_names(cells: list[str]) -> bool:
    """And not the clauses of a sentence."""
    return all(len(cell.split()) <= 2 and not cell.endswith((".", "?", "!")) for cell in cells)


def read(file: TextIO, path: Path, reading: Reading) -> Iterator[RowWithPlace]:
    csv.field_size_limit(2 * MAX_ROW_CHARACTERS)
    head = first_lines(file)
    if not any(line.strip() for line in head):
        return iter(())
    skipped, delimiter = _header_line(head, reading.known_columns)
    if any(line.strip(_DELIMITERS + " \n") for line in head[:skipped]):
        reading.notice(f"{path.name}: the header is on line {skipped + 1}; what is above it is left out.")
    translator: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    names = next(csv.reader(head[skipped:], delimiter=delimiter))
    if len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
        reading.notice(f"{path.name}: the space after each {delimiter!r} is read as part of the separator.")
        translator["skipinitialspace"] = True
    if delimiter == "\t" and not _uses_quoting(_records(file, path, skipped, translator), reading):
        reading.notice(f"{path.name} does not quote its cells, so each line is a row and quotation marks are text.")
        translator["quoting"] = csv.QUOTE_NONE
    return rows(
        _records(file, path, skipped, translator), path, reading, f"a cell that holds {delimiter!r} needs quotes"
    )


def rows(records: Iterable[Record], path: Path, reading: Reading, advice: str) -> Iterator[RowWithPlace]:
    """The first record is the header. `advice` is for a row of another width."""
    header: list[str] = []
    for where, cells in records:
        stripped = [cell.strip() for cell in cells]
        if not header:
            header, width = stripped, max((index + 1 for index, name in enumerate(stripped) if name), default=0)
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise UsageError(f"{where}: two columns are named {twice[0]!r}. Rename one.")
        elif stripped == header:
            reading.notice(f"{path.name} repeats its header further down, where it is skipped.")
        elif any(stripped) and (len(cells) < width or any(stripped[width:])):
            yield where, BadRow(f"it has {len(cells)} cells and the header {width}; {advice}")
        elif any(stripped):
            named = enumerate(zip(header, cells, strict=False))
            # pandas has the same names for columns that have none.
            yield where, {name or f"Unnamed: {index}": cell for index, (name, cell) in named if name or cell.strip()}


def header_merit(records: list[list[str]], known_columns: Collection[str]) -> HeaderMerit:
    """Of the first record."""
    names, *others = ([cell.strip().lower() for cell in cells if cell.strip()] for cells in records)
    as_wide = sum(len(cells) == len(names) for cells in (names, *others)) if len(names) > 1 else 0
    return HeaderMerit(min(2, len(set(names) & {*known_columns, "answers"})), bool(names), as_wide)


def _header_line(head: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """Its index, and the delimiter. A line inside a quoted cell is no candidate, whichever delimiter came before."""
    reader = csv.reader(re.sub(f"[{_DELIMITERS}] ?", ",", line) for line in head)
    starts = [0, *(reader.line_num for _ in reader)][:-1]

    def merit(candidate: tuple[int, str]) -> HeaderMerit:
        first, delimiter = candidate
        records = [next(csv.reader([head[start]], delimiter=delimiter), []) for start in starts if start >= first]
        return header_merit(records, known_columns)

    return max(itertools.product(starts, _DELIMITERS), key=merit)


def _records(file: TextIO, path: Path, skipped: int, translator: dict[str, Any]) -> Iterator[Record]:
    where, size = f"{path}, line {skipped + 1}", 0

    def limited() -> Iterator[str]:
        nonlocal size
        for line in itertools.islice(lines(file, path), skipped, None):
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise UsageError(f"{where}: {TOO_LONG}, or close its quoted cell.")
            yield line

    file.seek(0)
    reader = csv.reader(limited(), **translator)
    try:
        for cells in reader:
            yield where, cells
            where, size = f"{path}, line {skipped + reader.line_num + 1}", 0
    except csv.Error as error:
        raise UsageError(
            f'{where}: broken quoting ({error}). Close the quoted cell, and write a " in it as "".'
        ) from None


def _uses_quoting(records: Iterator[Record], reading: Reading) -> bool:
    """Many TSV files do not. Their stray quotation marks break the file, or join lines that are each a whole row."""
    joins_whole_rows, doubtful = set(), ""
    try:
        for where, cells in records:
            if len(own := "\t".join(cells).split("\n")) > 1 and len(cells) > 1:
                parts = [line.split("\t") for line in own if line]
                is_as_wide = all(len(row) == len(cells) and row[0] for row in parts)
                joins_whole_rows.add(is_as_wide and all(map(all, parts)))
                doubtful = doubtful or (where if is_as_wide and len(parts) > 1 else "")
    except UsageError:
        return False
    if doubtful and joins_whole_rows != {True}:
        reading.notice(f"{doubtful}: a quoted cell spans lines that could be rows. If they are, remove the quotes.")
    return joins_whole_rows != {True}
