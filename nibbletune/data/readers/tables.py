"""Rows of CSV, TSV and Excel files. Every cell stays the text that it is."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from nibbletune.data.columns import KNOWN_ONLY_IN_HEADERS
from nibbletune.data.readers.text import BYTE_ORDER_MARK, MAX_ROW_CHARACTERS, TOO_LONG, Reading, RowWithPlace, lines
from nibbletune.io.errors import BadRow, UsageError

ROWS_BEFORE_HEADER = 20
_DELIMITERS = ",\t;|"
_HEAD_CHARACTERS = 1 << 18
_LONGEST_HEADER = 4096
_RECORDS_TO_COMPARE = 10
_MOST_WORDS_IN_A_NAME = 2

Record = tuple[str, list[str]]  # Where it is, and its cells.


class HeaderMerit(NamedTuple):
    """How much a record looks like the header. The greatest is the likeliest."""

    known_names: int  # Column names that we know, up to two.
    has_names: bool
    records_as_wide: int  # Records, from this one on, that have as many cells.


def read(file: TextIO, path: Path, reading: Reading) -> Iterator[RowWithPlace]:
    """The rows of a delimited text file."""
    csv.field_size_limit(2 * MAX_ROW_CHARACTERS)
    head = first_lines(file)
    if not any(line.strip() for line in head):
        return iter(())
    lines_above, delimiter = _find_header(head, reading.known_columns)
    if any(line.strip(_DELIMITERS + " \n") for line in head[:lines_above]):
        reading.notice(f"{path.name}: the header is on line {lines_above + 1}; what is above it is left out.")

    csv_options: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    names = next(csv.reader(head[lines_above:], delimiter=delimiter))
    if len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
        reading.notice(f"{path.name}: the space after each {delimiter!r} is read as part of the separator.")
        csv_options["skipinitialspace"] = True
    if delimiter == "\t" and not _uses_quoting(_records(file, path, lines_above, csv_options), reading):
        reading.notice(f"{path.name} does not quote its cells, so each line is a row and quotation marks are text.")
        csv_options["quoting"] = csv.QUOTE_NONE

    records = _records(file, path, lines_above, csv_options)
    return rows(records, path, reading, width_advice=f"a cell that holds {delimiter!r} needs quotes")


def rows(records: Iterable[Record], path: Path, reading: Reading, width_advice: str) -> Iterator[RowWithPlace]:
    """The records as rows, named by the first. `width_advice` is for a row of another width than that header."""
    header: list[str] = []
    width = 0  # Up to the last column that has a name.
    for where, cells in records:
        stripped = [cell.strip() for cell in cells]
        if not header:
            header = stripped
            width = max((index + 1 for index, name in enumerate(header) if name), default=0)
            _refuse_repeated_names(header, where)
        elif stripped == header:
            reading.notice(f"{path.name} repeats its header further down, where it is skipped.")
        elif not any(stripped):
            continue
        elif len(cells) < width or any(stripped[width:]):
            yield where, BadRow(f"it has {len(cells)} cells and the header {width}; {width_advice}")
        else:
            named = enumerate(zip(header, cells, strict=False))
            # pandas has the same names for columns that have none.
            yield where, {name or f"Unnamed: {index}": cell for index, (name, cell) in named if name or cell.strip()}


def first_lines(file: TextIO) -> list[str]:
    """The lines among which the header may be. The file is rewound."""
    text = file.read(_HEAD_CHARACTERS).removeprefix(BYTE_ORDER_MARK)
    file.seek(0)
    return text.split("\n")[:ROWS_BEFORE_HEADER]


def is_table(head: list[str], known_columns: Collection[str]) -> bool:
    """Whether a text begins with column names that we know, or with names above lines that are divided alike."""
    head = [line[:_LONGEST_HEADER] for line in head if line.strip()]
    for line, delimiter in itertools.product(head, _DELIMITERS):
        names = line.replace('"', "").split(delimiter)
        if header_merit([names], known_columns).known_names > 1:
            return delimiter == "\t" or (line is head[0] and _are_names(names))
    return any(_is_divided_alike(head, delimiter) for delimiter in _DELIMITERS)


def has_column(header: str, name: str) -> bool:
    cells = re.split(f"[{_DELIMITERS}]", header.lower())
    return any(cell.strip(' "') == name for cell in cells)


def header_merit(records: list[list[str]], known_columns: Collection[str]) -> HeaderMerit:
    """How much the first record looks like the header of the rest."""
    filled = [[cell.strip().lower() for cell in cells if cell.strip()] for cells in records]
    names = filled[0]
    known_names = set(names) & {*known_columns, *KNOWN_ONLY_IN_HEADERS}
    records_as_wide = sum(len(cells) == len(names) for cells in filled) if len(names) > 1 else 0
    return HeaderMerit(min(2, len(known_names)), bool(names), records_as_wide)


def _is_divided_alike(head: list[str], delimiter: str) -> bool:
    """Whether the delimiter makes a header, and records of its width."""
    records = list(csv.reader(head, delimiter=delimiter))[:_RECORDS_TO_COMPARE]
    widths = {len(cells) for cells in records}
    if len(records) < 2 or len(widths) > 1:
        return False
    header = records[0]
    has_several_names = sum(1 for name in header if name) > 1
    return has_several_names and (delimiter == "\t" or _are_names(header))


def _are_names(cells: list[str]) -> bool:
    """Whether they read as column names, and not as the clauses of a sentence."""
    return all(len(cell.split()) <= _MOST_WORDS_IN_A_NAME and not cell.endswith((".", "?", "!")) for cell in cells)


def _refuse_repeated_names(header: list[str], where: str) -> None:
    for name in header:
        if name and header.count(name) > 1:
            raise UsageError(f"{where}: two columns are named {name!r}. Rename one.")


def _find_header(head: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """The index of the header's line, and the delimiter. csv.Sniffer knows of no title above a header."""
    # A line inside a quoted cell is no candidate, whichever delimiter came before the quote.
    reader = csv.reader(re.sub(f"[{_DELIMITERS}] ?", ",", line) for line in head)
    record_ends = [reader.line_num for _ in reader]
    record_starts = [0, *record_ends][:-1]

    def merit(candidate: tuple[int, str]) -> HeaderMerit:
        header_index, delimiter = candidate
        from_header_on = [head[index] for index in record_starts if index >= header_index]
        records = [next(csv.reader([line], delimiter=delimiter), []) for line in from_header_on]
        return header_merit(records, known_columns)

    return max(itertools.product(record_starts, _DELIMITERS), key=merit)


def _records(file: TextIO, path: Path, lines_above: int, csv_options: dict[str, Any]) -> Iterator[Record]:
    """The file's records, from its header on."""
    where = f"{path}, line {lines_above + 1}"
    record_length = 0

    def limited_lines() -> Iterator[str]:
        """The lines, until a record grows too long. csv's own limit is for one cell."""
        nonlocal record_length
        for line in itertools.islice(lines(file, path), lines_above, None):
            record_length += len(line)
            if record_length > MAX_ROW_CHARACTERS:
                raise UsageError(f"{where}: {TOO_LONG}, or close its quoted cell.")
            yield line

    file.seek(0)
    reader = csv.reader(limited_lines(), **csv_options)
    try:
        for cells in reader:
            yield where, cells
            where = f"{path}, line {lines_above + reader.line_num + 1}"
            record_length = 0
    except csv.Error as error:
        raise UsageError(
            f'{where}: broken quoting ({error}). Close the quoted cell, and write a " in it as "".'
        ) from None


def _uses_quoting(records: Iterator[Record], reading: Reading) -> bool:
    """Whether a TSV file quotes its cells.

    Many do not. Their stray quotation marks break the file, or join lines that are each a whole row.
    """
    verdicts = set()  # Whether it joins whole rows, for the records that span lines.
    first_doubtful = None
    try:
        for where, cells in records:
            record_lines = "\t".join(cells).split("\n")
            if len(record_lines) < 2 or len(cells) < 2:
                continue
            as_rows = [line.split("\t") for line in record_lines if line]
            could_be_rows = all(len(row) == len(cells) and row[0] for row in as_rows)
            verdicts.add(could_be_rows and all(all(row) for row in as_rows))
            if could_be_rows and len(as_rows) > 1 and first_doubtful is None:
                first_doubtful = where
    except UsageError:
        return False

    if verdicts == {True}:
        return False
    if first_doubtful:
        reading.notice(
            f"{first_doubtful}: a quoted cell spans lines that could be rows. If they are, remove the quotes."
        )
    return True
