"""Rows of an Excel workbook: those of every visible sheet that has the columns, each cell as the sheet shows it."""

import itertools
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import openpyxl
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape

from nibbletune.data.parts import Unreadable
from nibbletune.data.readers import number_formats, tables
from nibbletune.data.readers.text import Reading, RowWithPlace, open_bytes
from nibbletune.io import console
from nibbletune.io.errors import Failure, UsageError, brief

_MAX_UNPACKED_BYTES = 1 << 29  # A workbook's text is one table of strings, which has to be read whole.
_NOT_COMPUTED = Unreadable("a formula with no saved result. Open the workbook in a spreadsheet program, and save it")


class _Table(NamedTuple):
    sheet: Any
    rows_above: int  # Above its header.
    merit: tables.HeaderMerit


def visible_sheets(path: Path, reading: Reading) -> list[str]:
    with _opened(path, reading) as workbook:
        return [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"]


def sheets_with_rows(path: Path, reading: Reading) -> list[str]:
    """If no sheet has a column that we know, any may hold rows."""
    with _opened(path, reading) as workbook:
        found = _choose_tables(workbook.worksheets, path, reading, only_likeliest=False)
        return [table.sheet.title for table in found]


def read(path: Path, reading: Reading, title: str | None = None) -> Iterator[RowWithPlace]:
    """`title` limits it to one sheet."""
    with _opened(path, reading) as workbook:
        sheets = [sheet for sheet in workbook.worksheets if title in (None, sheet.title)]
        for sheet, rows_above, _ in _choose_tables(sheets, path, reading):
            name = f"{path}, sheet {sheet.title!r}" if len(workbook.worksheets) > 1 else str(path)
            if rows_above:
                reading.notice(f"{name}: the header is in row {rows_above + 1}; what is above it is left out.")
            yield from tables.rows(_records(sheet, name, rows_above), path, reading, "name every column that is in use")


@contextmanager
def _opened(path: Path, reading: Reading) -> Iterator[Any]:
    try:
        with open_bytes(path, reading) as file:
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > _MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {console.size(_MAX_UNPACKED_BYTES)}")
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                yield workbook
    except Failure:
        raise
    except Exception as error:  # Whatever the zip and XML parsers raise.
        raise UsageError(f"cannot read {path} as a workbook: {brief(error)}. Save it as CSV.") from None


def _choose_tables(sheets: list[Any], path: Path, reading: Reading, only_likeliest: bool = True) -> list[_Table]:
    """If no sheet has a column that we know, the likeliest table, whose columns the user is then asked about."""
    found = [table for sheet in sheets if (table := _find_table(sheet, reading))]
    visible = [table for table in found if table.sheet.sheet_state == "visible"]
    if not visible:
        return []
    best = max(visible, key=lambda table: table.merit)
    chosen = [table for table in visible if table.merit.known == best.merit.known]
    if only_likeliest and not best.merit.known:
        chosen = [best]
    for table in found:
        if table not in chosen:
            reason = "it lacks the columns" if table in visible else "it is hidden"
            reading.notice(f"{path.name}: the sheet {table.sheet.title!r} is left out, as {reason}.")
    return chosen


def _find_table(sheet: Any, reading: Reading) -> _Table | None:
    """None for an empty sheet."""
    sheet.reset_dimensions()  # Some programs record them wrongly, and rows would be lost.
    head = [list(map(_shown, cells)) for cells in itertools.islice(sheet.iter_rows(), tables.ROWS_BEFORE_HEADER)]
    if not any(map(any, head)):
        return None
    merits = [tables.header_merit(head[first:], reading.known_columns) for first in range(len(head))]
    return _Table(sheet, merits.index(max(merits)), max(merits))


def _records(sheet: Any, name: str, rows_above: int) -> Iterator[tables.Record]:
    merged, uncomputed = _scan(sheet)
    spreading: dict[int, tuple[str, int]] = {}  # For a column, a merged cell's text and its last row.
    width = 0
    for number, cells in enumerate(sheet.iter_rows(min_row=rows_above + 1), rows_above + 1):
        texts = [_NOT_COMPUTED if _lacks_result(cell, uncomputed) else _shown(cell) for cell in cells]
        width = width or len(texts)
        texts += [""] * (width - len(texts))  # A workbook need not store a row's last cells if they are empty.
        for column, (text, last_row) in spreading.items():
            if number <= last_row:
                texts[column] = text
        if number > rows_above + 1:
            spreading |= {column: (texts[column], last) for column, last in merged.pop(number, ()) if column < width}
        yield f"{name}, row {number}", texts


def _scan(sheet: Any) -> tuple[dict[int, list[tuple[int, int]]], set[str]]:
    """What openpyxl does not tell when it streams.

    First the merged cells: for the row in which they begin, their column and their last row. Then the formulas that
    have no result, as when a script wrote them.
    """
    merged, uncomputed = defaultdict(list), set()
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                first_column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                merged[first_row].append((first_column - 1, last_row))
            elif tag == "c" and element.get("t") != "str" and len(element) and element[0].tag.endswith("}f"):
                if not element.findtext("{*}v"):
                    uncomputed.add(element.attrib.get("r", ""))
            elif tag == "row":
                element.clear()
    return merged, uncomputed


def _lacks_result(cell: Any, uncomputed: set[str]) -> bool:
    return cell.value is None and getattr(cell, "coordinate", None) in uncomputed


def _shown(cell: Any) -> str:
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
        return number_formats.show_moment(value, cell.number_format) if cell.number_format != "General" else str(value)
    return unescape(value).replace("\r\n", "\n")
