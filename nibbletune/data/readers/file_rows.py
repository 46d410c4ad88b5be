"""The rows of one file, by its format."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from nibbletune.data.readers import json_rows, tables
from nibbletune.data.readers.text import Reading, RowWithPlace, lines, open_bytes, open_text
from nibbletune.io import arrow_rows
from nibbletune.io.errors import UsageError, brief

WORKBOOKS = (".xlsx", ".xlsm")
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", *WORKBOOKS)
_BEGINS_AS_JSON = re.compile(r'[\s\[]*\{\s*"[^"]*"\s*:')

TextReader = Callable[[TextIO, Path, Reading], Iterator[RowWithPlace]]


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read(path: Path, reading: Reading, sheet: str | None = None) -> Iterator[RowWithPlace]:
    suffix = suffix_of(path)
    if suffix not in FORMATS:
        raise UsageError(f"cannot tell the format of {path}. Save it as one of {', '.join(FORMATS)}.")
    if suffix in (".parquet", *WORKBOOKS) and reading.encoding:
        reading.notice(f"--encoding has no effect on {suffix} files.")
    if suffix == ".parquet":
        yield from _read_parquet(path, reading)
    elif suffix in WORKBOOKS:
        from nibbletune.data.readers import workbooks

        yield from workbooks.read(path, reading, sheet)
    else:
        with open_text(path, reading) as file:
            yield from _reader_for(file, suffix, reading)(file, path, reading)


def sheets_of(path: Path, reading: Reading) -> list[str]:
    if suffix_of(path) not in WORKBOOKS:
        return []
    from nibbletune.data.readers import workbooks

    return workbooks.visible_sheets(path, reading)


def is_plain_text(path: Path, reading: Reading) -> bool:
    if suffix_of(path) != ".txt":
        return False
    with open_text(path, reading) as file:
        return _reader_for(file, ".txt", reading) is _read_documents


def numbered(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[RowWithPlace]:
    """Of an Arrow table."""
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", arrow_rows.as_written(row)


def _reader_for(file: TextIO, suffix: str, reading: Reading) -> TextReader:
    """Spreadsheets save tables as .txt, and editors save anything so."""
    if suffix != ".txt":
        return tables.read if suffix in (".csv", ".tsv") else json_rows.read
    head = tables.first_lines(file)
    if _BEGINS_AS_JSON.match("\n".join(head)):
        return json_rows.read
    if reading.wants_lines and not any(tables.has_column(line, "text") for line in head[:1]):
        return _read_documents
    return tables.read if tables.is_table(head, reading.known_columns) else _read_documents


def _read_documents(file: TextIO, path: Path, reading: Reading) -> Iterator[RowWithPlace]:
    reading.notice(f"each line of {path.name} is one document. For longer ones, use JSON Lines with a text column.")
    for number, line in enumerate(lines(file, path), 1):
        if line.strip():
            yield f"{path}, line {number}", {"text": line.removesuffix("\n")}


def _read_parquet(path: Path, reading: Reading) -> Iterator[RowWithPlace]:
    import pyarrow.parquet

    try:
        with open_bytes(path, reading) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1024)
            yield from numbered(str(path), (row for batch in batches for row in batch.to_pylist()))
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise UsageError(f"cannot read {path} as Parquet: {brief(error)} Check that the file is whole.") from None
