"""Rows of an Excel workbook: those of every visible sheet that has the columns, each cell as the sheet shows it."""

import itertools
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import openpyxl
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape

from nibbletune.data.parts import Unreadable
from nibbletune.data.readers import number_formats, splits, tables
from nibbletune.data.readers.text import Reading, RowWithPlace, open_bytes
from nibbletune.io import console
from nibbletune.io.errors import Failure, UsageError, brief

_MAX_UNPACKED_BYTES = 1 << 29  # A workbook's text is one table of strings, which has to be read whole.
_NOT_COMPUTED = Unreadable("a formula with no saved result. Open the workbook in a spreadsheet program, and save it")


class _Table(NamedTuple):
    """A sheet that is not empty, and its likeliest header."""

    sheet: Any
    rows_above: int  # Above its header.
    merit: tables.HeaderMerit


class _Merge(NamedTuple):
    """A merged cell, whose text counts in each row that it spans."""

    column: int  # Counted from 0.
    last_row: int


def sheets_that_may_be_splits(path: Path, reading: Reading) -> list[str]:
    """The titles of the sheets with rows, if a visible sheet's title may name a split. Otherwise there are none."""
    with _opened(path, reading) as workbook:
        sheets = workbook.worksheets
        if not any(splits.may_name_a_split(sheet.title) for sheet in sheets if _is_visible(sheet)):
            return []
        # If no sheet has a column that we know, any may hold rows.
        return [table.sheet.title for table in _choose_tables(sheets, path, reading, only_likeliest=False)]


def read(path: Path, reading: Reading, titles: Sequence[str] = ()) -> Iterator[RowWithPlace]:
    """The rows of the sheets with these titles, or else of those that have the columns."""
    with _opened(path, reading) as workbook:
        # A sheet that is asked for by its title is not weighed against the others.
        rivals = [[workbook[title]] for title in titles] if titles else [workbook.worksheets]
        for sheets in rivals:
            for table in _choose_tables(sheets, path, reading):
                name = f"{path}, sheet {table.sheet.title!r}" if len(workbook.worksheets) > 1 else str(path)
                yield from _rows(table, name, path, reading)


def _rows(table: _Table, name: str, path: Path, reading: Reading) -> Iterator[RowWithPlace]:
    header_row = table.rows_above + 1
    if table.rows_above:
        reading.notice(f"{name}: the header is in row {header_row}; what is above it is left out.")
    records = _records(table.sheet, name, header_row)
    return tables.rows(records, path, reading, width_advice="name every column that is in use")


@contextmanager
def _opened(path: Path, reading: Reading) -> Iterator[Any]:
    try:
        with open_bytes(path, reading) as file:
            unpacked_bytes = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            if unpacked_bytes > _MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {console.size(_MAX_UNPACKED_BYTES)}")
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                yield workbook
    except Failure:
        raise
    except Exception as error:  # Whatever the zip and XML parsers raise.
        raise UsageError(f"cannot read {path} as a workbook: {brief(error)}. Save it as CSV.") from None


def _is_visible(sheet: Any) -> bool:
    return sheet.sheet_state == "visible"


def _choose_tables(sheets: list[Any], path: Path, reading: Reading, only_likeliest: bool = True) -> list[_Table]:
    """The visible tables that have the most columns that we know.

    If none has any, `only_likeliest` keeps just the likeliest table, whose columns the user is then asked about.
    """
    candidates = [table for sheet in sheets if (table := _find_table(sheet, reading))]
    visible = [table for table in candidates if _is_visible(table.sheet)]
    if not visible:
        return []
    best = max(visible, key=lambda table: table.merit)
    chosen = [table for table in visible if table.merit.known_names == best.merit.known_names]
    if only_likeliest and not best.merit.known_names:
        chosen = [best]
    for table in candidates:
        if table not in chosen:
            reason = "it lacks the columns" if table in visible else "it is hidden"
            reading.notice(f"{path.name}: the sheet {table.sheet.title!r} is left out, as {reason}.")
    return chosen


def _find_table(sheet: Any, reading: Reading) -> _Table | None:
    """The sheet with its likeliest header, or None if it is empty."""
    sheet.reset_dimensions()  # Some programs record them wrongly, and rows would be lost.
    first_rows = itertools.islice(sheet.iter_rows(), tables.ROWS_BEFORE_HEADER)
    head = [[_shown(cell) for cell in cells] for cells in first_rows]
    if not any(any(texts) for texts in head):
        return None
    merits = [tables.header_merit(head[index:], reading.known_columns) for index in range(len(head))]
    best = max(merits)
    return _Table(sheet, rows_above=merits.index(best), merit=best)


def _records(sheet: Any, name: str, header_row: int) -> Iterator[tables.Record]:
    merges, uncomputed = _scan_xml(sheet)
    merged_texts: dict[int, tuple[str, int]] = {}  # For a column, its latest merged cell's text and last row.
    width = 0
    for number, cells in enumerate(sheet.iter_rows(min_row=header_row), header_row):
        texts = [_NOT_COMPUTED if _lacks_result(cell, uncomputed) else _shown(cell) for cell in cells]
        width = width or len(texts)
        texts += [""] * (width - len(texts))  # A workbook need not store a row's last cells if they are empty.
        for column, (text, last_row) in merged_texts.items():
            if number <= last_row:
                texts[column] = text
        if number > header_row:
            for column, last_row in merges.pop(number, ()):
                if column < width:
                    merged_texts[column] = (texts[column], last_row)
        yield f"{name}, row {number}", texts


def _scan_xml(sheet: Any) -> tuple[dict[int, list[_Merge]], set[str]]:
    """The merged cells, by the row in which they begin, and the coordinates of the formulas that have no result.

    openpyxl tells neither when it streams.
    """
    merges = defaultdict(list)
    uncomputed = set()
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                first_column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                merges[first_row].append(_Merge(first_column - 1, last_row))
            elif tag == "c" and _is_uncomputed_formula(element):
                uncomputed.add(element.attrib.get("r", ""))
            elif tag == "row":
                element.clear()
    return merges, uncomputed


def _is_uncomputed_formula(cell: ElementTree.Element) -> bool:
    """Whether it is a formula with no result, as when a script wrote it. One of type "str" may have an empty one."""
    is_formula = len(cell) > 0 and cell[0].tag.endswith("}f")
    return is_formula and cell.get("t") != "str" and not cell.findtext("{*}v")


def _lacks_result(cell: Any, uncomputed: set[str]) -> bool:
    return cell.value is None and getattr(cell, "coordinate", None) in uncomputed


def _shown(cell: Any) -> str:
    """The text that the sheet shows in the cell."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"the error {value}")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return number_formats.show_number(value, cell.number_format)
    if isinstance(value, number_formats.Moment):
        return str(value) if cell.number_format == "General" else number_formats.show_moment(value, cell.number_format)
    return unescape(value).replace("\r\n", "\n")
