"""How a script starts and ends: its exit status, and the command that runs it."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nibbletune.io import console, streams
from nibbletune.io.errors import Failure


def run(script: Callable[[Sequence[str]], object], argv: Sequence[str] | None) -> int:
    """Return the script's exit status, with the streams as the caller had them."""
    with streams.guarded():
        return _status_of(script, sys.argv[1:] if argv is None else argv)


@contextmanager
def environment_restored() -> Iterator[None]:
    values = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - values.keys():
            del os.environ[name]
        os.environ.update(values)


def _status_of(script: Callable[[Sequence[str]], object], argv: Sequence[str]) -> int:
    try:
        script(argv)
    except Failure as failure:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # If this node's first rank has the same message, the launcher ends us before we say it.
        if not isinstance(failure.__cause__, BrokenPipeError):  # The reader, such as `head`, has seen enough.
            console.error(str(failure))
        return failure.status
    except KeyboardInterrupt:
        console.say("Interrupted.")
        return 130
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG):
            raise
        console.error(f"cannot use {error.filename}: {error.strerror}. Check the path and its permissions.")
        return 2
    return 0


def command(script: str, ranks: int = 1) -> str:
    """How to start one of the scripts, given how this one was started."""
    folder = Path(sys.argv[0]).parent
    is_clone = (folder / f"{script}.py").is_file() and not (folder / "__init__.py").exists()
    if ranks > 1:
        return f"torchrun --nproc_per_node={ranks} {f'{folder / script}.py' if is_clone else f'-m nibbletune.{script}'}"
    return f"python {folder / script}.py" if is_clone else f"nibbletune-{script.split('_')[0]}"
