"""The scripts' functions take rows where their flags take a path, and functions where they take a name."""

import datetime
import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from nibbletune.cli import functions
from nibbletune.config import config_file
from nibbletune.io import arrow_rows, files
from nibbletune.io.errors import UsageError, brief

_TAKE_ROWS = (*config_file.DATA_OPTIONS, "prompts_file", "imatrix", "calibration_data")
_TAKE_FUNCTIONS = ("val_metrics", "reward_funcs")


def as_flags(keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords, with a path in place of any rows, and a name in place of any function.

    The rows are saved in the cache, under a name from their content. So the same call resumes a run, and its record
    stays true.
    """
    replaced = dict(keywords)
    for name, value in keywords.items():
        if name in _TAKE_ROWS and not _is_location(name, value):
            replaced[name] = _save(name, value, keywords.get("cache_dir"))
        elif name in _TAKE_FUNCTIONS:
            replaced[name] = _named(name, value)
    return replaced


def _named(name: str, value: Any) -> Any:
    given = list(value) if isinstance(value, list | tuple) else [value]
    if not any(map(callable, given)):
        return value
    words = [functions.location_of(item) if callable(item) else item for item in given]
    if len(set(words)) < len(set(map(id, given))):
        raise UsageError(f"{name} has two functions of one name, which is also their score's. Rename one.")
    return words


def _is_location(name: str, value: Any) -> bool:
    """Whether the value says where data is. A list of texts names data sets, except as prompts."""
    if isinstance(value, str | Path | None):
        return True
    if name not in config_file.DATA_OPTIONS or not isinstance(value, list | tuple):
        return False
    return len(value) > 0 and all(isinstance(item, str | Path) for item in value)


def _save(name: str, data: Any, cache_dir: str | None) -> Path:
    """Returns a folder with a JSON Lines file for each split."""
    cache = files.cache_folder(cache_dir)
    splits = data if isinstance(data, Mapping) else {"rows": data}
    if not all(isinstance(rows, Iterable) for rows in splits.values()):
        raise UsageError(f"{name} takes a path, a Dataset or a list of rows, not this {type(data).__name__}.")

    with files.reporting_full_disk(cache), tempfile.TemporaryDirectory(dir=cache) as scratch:
        for split, rows in splits.items():
            stem = Path(str(split)).name  # A split's name must not lead out of the folder.
            _write(Path(scratch, f"{stem}.jsonl"), rows, name)
        written = sorted(Path(scratch).iterdir())
        checksums = [(path.name, files.checksum(path)) for path in written]
        folder = cache / files.digest(checksums) / "rows"
        folder.mkdir(parents=True, exist_ok=True)
        for path in written:
            shutil.move(path, folder / path.name)
    return folder


def _write(path: Path, rows: Iterable[Any], name: str) -> None:
    is_arrow = hasattr(rows, "features")
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            if name == "prompts_file" and isinstance(row, str):
                row = {"prompt": row}
            if not isinstance(row, Mapping):
                raise UsageError(f"row {number} of {name} is a {type(row).__name__}. Give a dict for each row.")
            try:
                cells = arrow_rows.as_written(row) if is_arrow else dict(row)
                print(json.dumps(cells, default=_as_text), file=file)
            except (TypeError, ValueError) as error:
                raise UsageError(
                    f"row {number} of {name} is not text, numbers, pictures, lists and dicts: {brief(error)}."
                ) from None


def _as_text(value: Any) -> str:
    from PIL import Image, ImageOps

    from nibbletune.pictures import decoding

    if isinstance(value, Image.Image):
        upright = ImageOps.exif_transpose(value)
        return decoding.data_uri(decoding.encode(upright.convert("RGB") if upright.mode == "CMYK" else upright))
    if isinstance(value, bytes) and decoding.is_picture(value):
        return decoding.data_uri(value)
    if not isinstance(value, Path | datetime.date | datetime.time | Decimal):
        raise TypeError(f"it holds a {type(value).__name__}")
    return str(value)
