"""The rows of one file, by its format."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from nibbletune.data.readers import json_rows, tables
from nibbletune.data.readers.text import Reading, RowWithPlace, lines, open_bytes, open_text
from nibbletune.io import arrow_rows
from nibbletune.io.errors import UsageError, brief
from nibbletune.pictures.references import names_a_picture

WORKBOOKS = (".xlsx", ".xlsm")
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", *WORKBOOKS)
_BEGINS_AS_JSON = re.compile(r'[\s\[]*\{\s*"[^"]*"\s*:')
_FILE_NAMES = {"file_name", "file_names"}
ARROW_BATCH_ROWS = 128  # Rows may hold pictures.

TextReader = Callable[[TextIO, Path, Reading], Iterator[RowWithPlace]]


def suffix_of(path: Path) -> str:
    """The suffix that names the format, in lower case and without any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read(path: Path, reading: Reading, sheets: Sequence[str] = ()) -> Iterator[RowWithPlace]:
    """The file's rows. `sheets` limits a workbook to those."""
    rows = _read(path, reading, sheets)
    if path.name.lower().startswith("metadata.") and _FILE_NAMES.isdisjoint(reading.known_columns):
        return ((place, _with_image_column(row) if isinstance(row, dict) else row) for place, row in rows)
    return rows


def _with_image_column(row: dict[str, Any]) -> dict[str, Any]:
    """An image folder's metadata names each row's pictures in `file_name` or `file_names`."""
    for column in row.keys() & _FILE_NAMES:
        if names_a_picture(row[column]):
            return {"images" if name == column else name: cell for name, cell in row.items()}
    return row


def _read(path: Path, reading: Reading, sheets: Sequence[str]) -> Iterator[RowWithPlace]:
    suffix = suffix_of(path)
    if suffix not in FORMATS:
        raise UsageError(f"cannot tell the format of {path}. Save it as one of {', '.join(FORMATS)}.")
    if suffix in (".parquet", *WORKBOOKS) and reading.encoding:
        reading.notice(f"--encoding has no effect on {suffix} files.")

    # `datasets` reads these formats too, but names no row's line and wants one type for each column.
    if suffix == ".parquet":
        yield from _read_parquet(path, reading)
    elif suffix in WORKBOOKS:
        from nibbletune.data.readers import workbooks

        yield from workbooks.read(path, reading, sheets)
    else:
        with open_text(path, reading) as file:
            read_rows = _reader_for(file, suffix, reading)
            yield from read_rows(file, path, reading)


def is_plain_text(path: Path, reading: Reading) -> bool:
    """Whether it is a .txt file that holds neither a table nor JSON."""
    if suffix_of(path) != ".txt":
        return False
    with open_text(path, reading) as file:
        return _reader_for_txt(file, reading) is _read_documents


def from_arrow(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[RowWithPlace]:
    """An Arrow table's rows, each with its number."""
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", arrow_rows.as_written(row)


def _reader_for(file: TextIO, suffix: str, reading: Reading) -> TextReader:
    if suffix == ".txt":
        return _reader_for_txt(file, reading)
    if suffix in (".csv", ".tsv"):
        return tables.read
    return json_rows.read


def _reader_for_txt(file: TextIO, reading: Reading) -> TextReader:
    """The reader that suits the content. Spreadsheets save tables as .txt, and editors save anything so."""
    head = tables.first_lines(file)
    if _BEGINS_AS_JSON.match("\n".join(head)):
        return json_rows.read
    if reading.wants_lines and not tables.has_column(head[0], "text"):
        return _read_documents
    if tables.is_table(head, reading.known_columns):
        return tables.read
    return _read_documents


def _read_documents(file: TextIO, path: Path, reading: Reading) -> Iterator[RowWithPlace]:
    reading.notice(f"each line of {path.name} is one document. For longer ones, use JSON Lines with a text column.")
    for number, line in enumerate(lines(file, path), 1):
        if line.strip():
            yield f"{path}, line {number}", {"text": line.removesuffix("\n")}


def _read_parquet(path: Path, reading: Reading) -> Iterator[RowWithPlace]:
    import pyarrow.parquet

    try:
        with open_bytes(path, reading) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=ARROW_BATCH_ROWS)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from from_arrow(str(path), rows)
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise UsageError(f"cannot read {path} as Parquet: {brief(error)} Check that the file is whole.") from None
