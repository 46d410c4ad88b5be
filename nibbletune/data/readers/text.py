"""Users' files as text, however they were compressed and encoded."""

import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TextIO

import chardet

from nibbletune.io import console
from nibbletune.io.errors import BadRow, UsageError, brief

MAX_ROW_CHARACTERS = 32_000_000
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it"
_GZIP_MAGIC = b"\x1f\x8b"
BYTE_ORDER_MARK = "\ufeff"
BAD_BYTE = re.compile("[\udc80-\udcff]")  # What a byte becomes that the encoding has no character for.
_BAD_ISO_BYTE = re.compile("[\x80-\x9f\udc80-\udcff]")  # ISO 8859 has control codes where Windows has quotes.

RowWithPlace = tuple[str, dict[str, Any] | BadRow]  # Where a row is, and the row or what is wrong with it.


@dataclass(frozen=True)
class Reading:
    """How to read a source, and what there was to say about it."""

    known_columns: Collection[str] = ()  # They tell a header from a title, and a row from what is around it.
    encoding: str | None = None
    wants_lines: bool = False  # A .txt file is one document a line, even if it looks like a table.
    notices: list[str] = field(default_factory=list)
    copies: Mapping[Path, Path] = field(default_factory=dict)  # For each file, a copy to read in its place.

    def notice(self, text: str) -> None:
        """Say it once, and keep it for the runs that will find the rows in the cache."""
        if text not in self.notices:
            self.notices.append(text)
            console.notice(text)


def open_bytes(path: Path, reading: Reading) -> IO[bytes] | gzip.GzipFile:
    """Open the file or its copy, and unpack gzip. fsspec would tell that by the name, which a copy lacks."""
    path = reading.copies.get(path, path)
    with path.open("rb") as file:
        is_compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    return gzip.open(path) if is_compressed else path.open("rb")


@contextmanager
def open_text(path: Path, reading: Reading) -> Iterator[TextIO]:
    """Open with every kind of line ending read as a newline."""
    try:
        encoding = reading.encoding or _detect_encoding(path, reading)
        if not encoding.startswith("utf-8"):
            advice = "" if reading.encoding else " If it comes out garbled, give --encoding or save it as UTF-8."
            reading.notice(f"{path.name} is read as {encoding}, not as UTF-8.{advice}")
        with io.TextIOWrapper(open_bytes(path, reading), encoding, "surrogateescape") as file:
            yield file
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or brief(error)
        raise UsageError(f"cannot read {path}: {cause}. Check the path, and that the file is whole text.") from None


def lines(file: TextIO, path: Path) -> Iterator[str]:
    """The checked lines, without byte-order marks, which files that were joined have in the middle too."""
    bad_byte = _BAD_ISO_BYTE if file.encoding.startswith("iso8859") else BAD_BYTE
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):  # Iterating over the file would read a line of any length.
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{path}, line {number}: {TOO_LONG}.")
        if not line.isascii() and bad_byte.search(line):
            raise UsageError(f"{path}, line {number}: this is not {file.encoding}. Mend the line, or give --encoding.")
        yield line.removeprefix(BYTE_ORDER_MARK)


def text_or_file(value: str | None) -> str | None:
    """An option's text, or the content of the file that it names as @file."""
    if not value or not value.startswith("@"):
        return value
    path = Path(value[1:]).expanduser()
    with open_text(path, Reading()) as file:
        return "".join(lines(file, path)).removesuffix("\n")


def _detect_encoding(path: Path, reading: Reading) -> str:
    with open_bytes(path, reading) as file:
        head = file.read(chardet.DEFAULT_MAX_BYTES)
    encoding = chardet.detect(head, compat_names=False)["encoding"]
    return "utf-8" if encoding in ("ascii", None) else str(encoding)
