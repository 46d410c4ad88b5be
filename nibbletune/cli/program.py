"""How a script starts and ends: its exit status, and the command that runs it."""

import errno
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nibbletune.io import console, streams
from nibbletune.io.errors import Failure, UsageError

_BAD_PATH = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)
_WAIT_FOR_FIRST_RANK_SECONDS = 3


def run(script: Callable[[Sequence[str]], object], argv: Sequence[str] | None) -> int:
    """Return the script's exit status, with the streams as the caller had them."""
    with streams.guarded():
        return _status_of(script, sys.argv[1:] if argv is None else argv)


@contextmanager
def environment_restored() -> Iterator[None]:
    """Put os.environ back afterwards. mock.patch.dict would empty it for a moment, under any thread that reads it."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _status_of(script: Callable[[Sequence[str]], object], argv: Sequence[str]) -> int:
    try:
        script(argv)
    except Failure as failure:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # If this node's first rank has the same message, the launcher ends us before we say it.
            time.sleep(_WAIT_FOR_FIRST_RANK_SECONDS)
        if not isinstance(failure.__cause__, BrokenPipeError):  # The reader, such as `head`, has seen enough.
            console.error(str(failure))
        return failure.status
    except KeyboardInterrupt:
        console.say("Interrupted.")
        return 128 + signal.SIGINT
    except OSError as error:
        if error.errno not in _BAD_PATH:
            raise
        console.error(f"cannot use {error.filename}: {error.strerror}. Check the path and its permissions.")
        return UsageError.status
    return 0


def as_started(help_text: str | None) -> str:
    """A script's docstring, with its examples in the form that works where it is installed."""
    text = re.sub(r"python (\w+)\.py", lambda match: command(match[1]), help_text or "")
    return re.sub(r"torchrun --nproc_per_node (\d+) (\w+)\.py", lambda match: command(match[2], int(match[1])), text)


def command(script: str, ranks: int = 1) -> str:
    """How to start one of the scripts, given how this one was started."""
    folder = Path(sys.argv[0]).parent
    path = folder / f"{script}.py"
    is_clone = path.is_file() and not (folder / "__init__.py").exists()
    if ranks > 1:
        target = path if is_clone else f"-m nibbletune.{script}"
        return f"torchrun --nproc_per_node={ranks} {target}"
    if is_clone:
        return f"python {path}"
    first_word = script.partition("_")[0]  # export_hf_checkpoint.py is installed as nibbletune-export.
    return f"nibbletune-{first_word}"
