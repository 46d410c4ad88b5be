"""The scripts' functions take rows where their flags take a path."""

import datetime
import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from nibbletune.config import config_file
from nibbletune.io import arrow_rows, files
from nibbletune.io.errors import UsageError, brief

_DATA = (*config_file.DATA_OPTIONS, "prompts_file", "imatrix")


def with_rows_as_files(keywords: dict[str, Any]) -> dict[str, Any]:
    """In the cache, under a name from their content. So the same call resumes a run, and its record stays true."""
    rows = {name: value for name, value in keywords.items() if name in _DATA and not _is_location(name, value)}
    return keywords | {name: _saved(name, value, keywords.get("cache_dir")) for name, value in rows.items()}


def _is_location(name: str, value: Any) -> bool:
    """A list of texts names data sets, except as prompts."""
    is_a_list = name in config_file.DATA_OPTIONS and isinstance(value, list | tuple) and len(value) > 0
    return isinstance(value, str | Path | None) or (is_a_list and all(isinstance(item, str | Path) for item in value))


def _saved(name: str, data: Any, cache_dir: str | None) -> Path:
    home, splits = files.cache_folder(cache_dir), data if isinstance(data, Mapping) else {"rows": data}
    if not all(isinstance(rows, Iterable) for rows in splits.values()):
        raise UsageError(f"{name} takes a path, a Dataset or a list of rows, not this {type(data).__name__}.")
    with files.reporting_full_disk(home), tempfile.TemporaryDirectory(dir=home) as scratch:
        for split, rows in splits.items():
            _write(Path(scratch, f"{Path(str(split)).name}.jsonl"), rows, name)
        written = sorted(Path(scratch).iterdir())
        folder = home / files.digest([(path.name, files.checksum(path)) for path in written]) / "rows"
        folder.mkdir(parents=True, exist_ok=True)
        for path in written:
            shutil.move(path, folder / path.name)
    return folder


def _write(path: Path, rows: Iterable[Any], name: str) -> None:
    is_arrow = hasattr(rows, "features")
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            row = {"prompt": row} if name == "prompts_file" and isinstance(row, str) else row
            if not isinstance(row, Mapping):
                raise UsageError(f"row {number} of {name} is a {type(row).__name__}. Give a dict for each row.")
            try:
                print(json.dumps(arrow_rows.as_written(row) if is_arrow else dict(row), default=_as_text), file=file)
            except (TypeError, ValueError) as error:
                raise UsageError(
                    f"row {number} of {name} is not text, numbers, lists and dicts: {brief(error)}."
                ) from None


def _as_text(value: Any) -> str:
    if not isinstance(value, datetime.date | datetime.time | Decimal):
        raise TypeError(f"it holds a {type(value).__name__}")
    return str(value)
