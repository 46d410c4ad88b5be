"""Standard streams that may be closed, full, or a terminal that has hung up."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import IO, Any, TextIO

from nibbletune.io.errors import OutputLost


class _Guarded:
    """A stream that hands its write errors to a function. It covers what libraries print, too."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None]) -> None:
        self._stream = stream
        self._on_error = on_error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._on_error(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._on_error(error)


@contextmanager
def guarded() -> Iterator[None]:
    """Guard the streams for a block.

    A message that cannot be written is dropped, since it is not worth a run. A result raises `OutputLost`.
    """
    with ExitStack() as restore:
        for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
            if getattr(sys, name) is None:
                restore.callback(setattr, sys, name, None)
                setattr(sys, name, _stand_in(mode))
        if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal that knows only ASCII must not end a run.
            restore.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)
            sys.stdout.reconfigure(errors="backslashreplace")
        restore.callback(_discard_if_stuck, sys.stdout)
        restore.callback(_discard_if_stuck, sys.stderr)
        stdout: Any = _Guarded(sys.stdout, _raise_output_lost)
        stderr: Any = _Guarded(sys.stderr, lambda error: None)
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield


def _stand_in(mode: str) -> IO[Any]:
    """A stream in place of a closed one. Writes to it fail, and no file of ours gets the closed descriptor."""
    descriptor = os.open(os.devnull, os.O_RDONLY)
    return open(descriptor, mode, closefd=False)


def _raise_output_lost(error: OSError) -> None:
    raise OutputLost(f"cannot write to standard output: {error.strerror}.") from error


def _discard_if_stuck(stream: TextIO) -> None:
    """Drop what cannot be flushed. Python would try again as it exits, and fail with a status of its own."""
    try:
        stream.flush()
    except OSError:
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
            stream.flush()
