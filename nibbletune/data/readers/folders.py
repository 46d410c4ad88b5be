"""Which files of a folder or a glob hold data."""

import glob
import re
from pathlib import Path

from nibbletune.data.readers import file_rows
from nibbletune.data.readers.splits import listed
from nibbletune.data.readers.text import Reading
from nibbletune.io import console

# They are listed, so that the user hears that we cannot read them.
_OTHER_DATA = (".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".feather", ".xml", ".zst", ".bz2", ".xz")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.txt|\.md)?|dataset_infos?\.json|~\$.*", re.IGNORECASE)


def data_files(path: Path, reading: Reading) -> list[Path]:
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    found = sorted(filter(Path.is_file, map(Path, glob.glob(pattern, recursive=True))))
    found = [file for file in found if not _ABOUT_THE_DATA.fullmatch(file.name)]
    if not any(file_rows.suffix_of(file) in file_rows.FORMATS for file in found):
        return []
    data = [file for file in found if file_rows.suffix_of(file) in (*file_rows.FORMATS, *_OTHER_DATA)]
    if others := [file for file in found if file not in set(data)]:
        console.notice(f"left out, as they are in no format for data: {listed(others)}.")
    plain = {file for file in data if file_rows.is_plain_text(file, reading)}
    if 0 < len(plain) < len(data):
        console.notice(f"left out, as plain text beside tables or JSON: {listed(sorted(plain))}.")
        return [file for file in data if file not in plain]
    return data
