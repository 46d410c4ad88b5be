"""What the user sees: results on stdout, everything else on stderr, and only from the first rank."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from nibbletune.io.errors import OutputLost

# C0 and C1 controls but tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NAME_WIDTH = 14
_noticed: ContextVar[set[str] | None] = ContextVar("noticed", default=None)


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on instead of showing."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str = "") -> None:
    """Show progress, on stderr."""
    if is_first_rank():
        print(printable(text), file=sys.stderr, flush=True)


def notice(text: str) -> None:
    said = _noticed.get()
    if said is None or text not in said:
        say(f"note: {text}")
    if said is not None:
        said.add(text)


@contextmanager
def each_notice_once() -> Iterator[None]:
    """Within this block, a notice is not repeated."""
    token = _noticed.set(set())
    try:
        yield
    finally:
        _noticed.reset(token)


def result(text: str) -> None:
    """Show what was asked for, on stdout."""
    if is_first_rank():
        print(printable(text), flush=True)


def summary(text: str) -> None:
    """Show the result of work that is safe on disk, and so has succeeded even if this cannot be shown."""
    try:
        result(text)
    except OutputLost as error:
        notice(f"{error}\n{text}")


def error(text: str) -> None:
    """Show an error, from any rank."""
    print(printable(f"error: {text}"), file=sys.stderr, flush=True)


def table(rows: dict[str, str]) -> str:
    """A line for each name and its value."""
    width = max([_NAME_WIDTH, *map(len, rows)])
    return "\n".join(f"{name:<{width}} {value}" for name, value in rows.items())


def columns(rows: list[list[str]]) -> str:
    """The rows in aligned columns. rich's Table would wrap or cut them to the terminal's width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def size(count: float) -> str:
    """A number of bytes, in GiB or MiB. rich.filesize has only the decimal units."""
    if count >= 2**30:
        return f"{count / 2**30:.2f} GiB"
    return f"{count / 2**20:.0f} MiB"


def counted(count: int, noun: str) -> str:
    """The count and its noun, as in "1 row" or "2,000 rows"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"
