"""Which files of a folder or a glob hold data."""

import glob
import re
from pathlib import Path

from nibbletune.data.readers import file_rows
from nibbletune.data.readers.splits import listed
from nibbletune.data.readers.text import Reading
from nibbletune.io import console
from nibbletune.pictures.references import names_a_picture

# Formats that we cannot read. They count as data, so that the user hears of it.
_OTHER_DATA = (".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".feather", ".xml", ".zst", ".bz2", ".xz")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.txt|\.md)?|dataset_infos?\.json|~\$.*", re.IGNORECASE)


def data_files(path: Path, reading: Reading) -> list[Path]:
    """The data files in a folder or a glob. There are none unless we can read at least one."""
    candidates = [file for file in _files_in(path) if not _ABOUT_THE_DATA.fullmatch(file.name)]
    if not any(file_rows.suffix_of(file) in file_rows.FORMATS for file in candidates):
        return []

    data = [file for file in candidates if _is_data(file)]
    others = [file for file in candidates if not _is_data(file) and not names_a_picture(file.name)]
    if others:
        console.notice(f"left out, as they are in no format for data: {listed(others)}.")

    plain_text = {file for file in data if file_rows.is_plain_text(file, reading)}
    if 0 < len(plain_text) < len(data):
        console.notice(f"left out, as plain text beside tables or JSON: {listed(sorted(plain_text))}.")
        return [file for file in data if file not in plain_text]
    return data


def _files_in(path: Path) -> list[Path]:
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    matches = map(Path, glob.glob(pattern, recursive=True))  # Path.glob would take hidden files too.
    return sorted(match for match in matches if match.is_file())


def _is_data(file: Path) -> bool:
    return file_rows.suffix_of(file) in (*file_rows.FORMATS, *_OTHER_DATA)
