"""Users' files as text, however they were compressed and encoded."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from nibbletune import console
from nibbletune.errors import BadRow, UsageError, brief

MAX_ROW_CHARACTERS = 32_000_000
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it"

Located = tuple[str, dict[str, Any] | BadRow]  # Where a row is, and the row or what is wrong with it.

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_bytes(path: Path) -> IO[bytes] | gzip.GzipFile:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if compressed else path.open("rb")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open with every kind of line ending read as a newline."""
    try:
        with io.TextIOWrapper(open_bytes(path), encoding=_encoding(path)) as file:
            yield file
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or brief(error)
        raise UsageError(f"cannot read {path}: {cause}. Check the path, and that the file is whole text.") from None


def lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{path}, line {number}: {TOO_LONG}.")
        yield line


def text_or_file(value: str | None) -> str | None:
    """An option's text, or the content of the file that it names as @file."""
    if not value or not value.startswith("@"):
        return value
    with open_text(Path(value[1:]).expanduser()) as file:
        return file.read().removesuffix("\n")


def _encoding(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    if head.count(0) > len(head) // 8:
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > 8 * min(even, odd):
            return "utf-16-be" if even > odd else "utf-16-le"
    if 0 in head:
        raise UsageError(f"{path} is not a text file. Save it as JSON Lines, CSV or Parquet.")

    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    line, first_bad_line, valid, invalid = 1, 0, 0, 0
    with open_bytes(path) as file:
        while True:
            text = decoder.decode(chunk := file.read(1 << 20), final=not chunk)
            if not text.isascii():
                clean = text.encode(errors="ignore").decode()
                valid += len(clean) - len(clean.encode("ascii", "ignore"))
                invalid += len(text) - len(clean)
                if invalid and not first_bad_line:
                    first_bad_line = line + next(i for i, part in enumerate(text.split("\n")) if _has_bad_bytes(part))
            line += text.count("\n")
            if not chunk:
                break
    if not invalid:
        return "utf-8"
    if valid * 20 > invalid:  # Windows-1252 makes valid UTF-8 sequences only by rare accident.
        raise UsageError(f"{path}, line {first_bad_line}: the file is UTF-8, but this line is not. Mend or remove it.")
    console.notice(f"{path} is not UTF-8 (line {first_bad_line}), so it is read as Windows-1252.")
    return "cp1252"


def _has_bad_bytes(text: str) -> bool:
    return len(text.encode(errors="ignore").decode()) < len(text)
