"""Reading what a folder says of itself: its record, even if that is damaged, and its checkpoints."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from nibbletune import runs
from nibbletune.io.errors import UsageError, brief
from nibbletune.runs import migrations
from nibbletune.runs.migrations import Json
from nibbletune.runs.record import FORMAT_VERSION, ExportRecord, Record, RunRecord, Status

AnyRecord = TypeVar("AnyRecord", bound=Record)


class StoredRun(NamedTuple):
    """A run folder or a checkpoint, as it was found."""

    status: Status
    record: RunRecord | None  # In place of a damaged one, a checkpoint's copy, if there is any.
    damage: str | None = None  # What is wrong with its own run.json.


class _Damaged(Exception):
    """A record cannot be read. The text is a sentence that names the file."""


def read_run(folder: Path) -> StoredRun | None:
    """None if nibbletune did not make the folder."""
    try:
        record = _read(folder / runs.RUN, RunRecord, migrations.run_record)
    except _Damaged as error:
        return _salvage(folder, str(error))
    if record is None:
        return _salvage(folder, f"{folder / runs.RUN} is missing or empty.")
    return StoredRun(record.status, record)


def read_record(folder: Path) -> RunRecord | None:
    run = read_run(folder)
    return run.record if run else None


def read_finished_record(folder: Path) -> RunRecord | None:
    run = read_run(folder)
    return run.record if run and run.status == "finished" else None


def read_status(folder: Path) -> Status | None:
    run = read_run(folder)
    return run.status if run else None


def read_export_record(folder: Path) -> ExportRecord | None:
    try:
        return _read(folder / runs.EXPORT, ExportRecord, migrations.export_record)
    except _Damaged as error:
        raise UsageError(f"{error} Delete the folder, and export again.") from None


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """The checkpoint folders by step, oldest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def _read(path: Path, kind: type[AnyRecord], migrate: Callable[[Json, Path], Json]) -> AnyRecord | None:
    """None if there is no such file, or if another program wrote it."""
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if not isinstance(version, int):
            return None
        if version > FORMAT_VERSION:
            raise UsageError(f"{path.parent} has format version {version}. Upgrade nibbletune to open it.")
        return msgspec.convert(migrate(stored, path.parent), kind)
    except KeyError as key:
        raise _Damaged(f"{path} is damaged: it lacks {key}.") from None
    except (msgspec.ValidationError, ValueError, TypeError, AttributeError) as error:
        raise _Damaged(f"{path} is damaged: {brief(error)}.") from None


def _salvage(folder: Path, damage: str) -> StoredRun | None:
    """What the folder's other files tell of a run whose run.json cannot be read."""
    is_finished = (folder / runs.ADAPTER_WEIGHTS).exists() and (folder / runs.PROBE).exists()
    status: Status = "finished" if is_finished else "unfinished"
    for checkpoint in reversed(list_checkpoints(folder).values()):
        with suppress(_Damaged):
            copy = _read(checkpoint / runs.RUN, RunRecord, migrations.run_record)
            if copy:
                return StoredRun(status, copy, damage)
    if (folder / runs.RUN).is_file() and (is_finished or _begins_as_ours(folder / runs.RUN)):
        return StoredRun(status, None, damage)
    return None


def _begins_as_ours(path: Path) -> bool:
    text = path.read_bytes().rstrip(b"\0")
    return b'"format_version"' in text or b'{\n  "format_version"'.startswith(text)
