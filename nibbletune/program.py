"""What the three scripts share: exit statuses, and quiet libraries that fetch no code and report nothing home."""

import errno
import io
import logging
import os
import platform
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from nibbletune import console
from nibbletune.errors import Failure
from nibbletune.options import HubOptions


def run(recipe: Callable[[], None]) -> int:
    """Run a script's recipe and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal that knows only ASCII must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        recipe()
    except Failure as failure:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # If this node's first rank has the same message, the launcher ends us before we repeat it.
        console.error(str(failure))
        return failure.status
    except KeyboardInterrupt:
        console.say("Interrupted.")
        return 130
    except BrokenPipeError:  # The reader of our output, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG):
            raise
        console.error(f"cannot use {error.filename}: {error.strerror}. Check the path and its permissions.")
        return 2
    return 0


def prepare_libraries(options: HubOptions) -> None:
    """Call before the first import of torch and transformers, which read these settings once."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    # Packs differ in length at every step. WSL's driver cannot map memory as expandable segments need.
    if "microsoft" not in platform.release().lower() and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # On a CPU, a new large tensor then costs far fewer page faults.
    if not (sys.stderr.isatty() and console.is_first_rank()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if not options.verbose:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
    if "bitsandbytes" not in sys.modules and "kernels" not in sys.modules:
        # On some CPUs, importing bitsandbytes downloads and runs a kernel from the hub if it can import `kernels`.
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            import bitsandbytes  # noqa: F401
        finally:
            del sys.modules["kernels"]


def command(script: str) -> str:
    """How to start one of the scripts, given how this one was started."""
    folder = Path(sys.argv[0]).parent
    if (folder / f"{script}.py").is_file() and not (folder / "__init__.py").exists():
        return f"python {folder / script}.py"
    return f"nibbletune-{script.split('_')[0]}"
