"""Writes that appear whole or not at all, whenever the process is killed."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from nibbletune.io import console
from nibbletune.io.errors import Failure, UsageError, brief

PARTIAL = ".partial"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DIGEST_LENGTH = 24


@contextmanager
def reporting_full_disk(path: Path) -> Iterator[None]:
    """Turn a full disk, in any library's error, into a message."""
    try:
        yield
    except Exception as error:
        if not _is_disk_full(error):
            raise
        raise Failure(
            f"the disk is full: cannot write {os.path.realpath(path)} ({brief(error)}). "
            "What was saved before is intact. Free some space and run the same command again."
        ) from error


def _is_disk_full(error: Exception) -> bool:
    if getattr(error, "errno", None) in _DISK_FULL:
        return True
    # safetensors and tokenizers pass the error number on only as text.
    return any(f"os error {code})" in str(error) for code in _DISK_FULL)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path beside `target` to make a file or a folder at; it takes `target`'s place on success."""
    # Fixed names, unlike tempfile's, let the next write clear away what a killed one left.
    staging = target.with_name(f".{target.name}{PARTIAL}")
    displaced = target.with_name(f".{target.name}.old{PARTIAL}")
    try:
        with reporting_full_disk(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            remove(staging)
            remove(displaced)
            yield staging
            for path in [*staging.rglob("*"), staging]:
                if path.is_file():  # safetensors makes its files private, whatever the umask.
                    path.chmod(0o666 & ~_umask())
                flush(path)
            if staging.is_dir() and target.is_dir():  # A rename cannot replace a folder that holds anything.
                target.rename(displaced)
            staging.replace(target)
            flush(target.parent)
    finally:
        remove(staging)
    remove(displaced)


@contextmanager
def exclusive(folder: Path, lock_path: Path | None = None) -> Iterator[None]:
    """Keep other jobs out of a folder. The system releases the lock when this process ends, however it ends."""
    lock_path = lock_path or folder.with_name(f".{folder.name}.lock")
    lock = FileLock(lock_path, blocking=False, fallback_to_soft=False)  # A soft lock would outlive a killed job.
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(f"another job is writing to {folder}. Wait for it, or choose another --output_dir.") from None
    except OSError as error:
        if error.filename:  # It came from making the file, and not from locking it.
            raise UsageError(f"cannot write to {folder}: {error.strerror}. Choose another --output_dir.") from None
        console.notice(f"{folder} cannot be locked ({error.strerror}), so take care that only one job writes to it.")
    try:
        yield
    finally:
        lock_path.unlink(missing_ok=True)  # filelock leaves it behind.
        lock.release()


@contextmanager
def written_whole(path: Path) -> Iterator[TextIO]:
    """A new file, which replaces the one that `path` leads to once it is whole. A pipe is just written to."""
    if is_stream(path):
        with path.open("a") as file:
            yield file
    else:
        with staged(path.resolve()) as staging, staging.open("a") as file:
            yield file


def cache_folder(cache_dir: str | None) -> Path:
    """Our folder in the cache, made if need be. It holds users' text, so only they may read it."""
    root = cache_dir or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(root, "nibbletune").expanduser()
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    return folder


def _umask() -> int:
    mask = os.umask(0o077)  # It can be read only by setting it.
    os.umask(mask)
    return mask


def flush(path: Path) -> None:
    """Wait until a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device. /dev/stdout is one even where it leads to a file."""
    if str(path.parent) in ("/dev", "/dev/fd", "/proc/self/fd"):
        return True
    return path.exists() and not path.is_file()


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def write_text(path: Path, text: str) -> None:
    with staged(path) as staging:
        staging.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path, needs: Iterable[str] = ()) -> dict[str, Any]:
    """The object in a JSON file, which must have a value for each key in `needs`."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {brief(error)}. Restore the file from a copy.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold a JSON object. Restore the file from a copy.")
    for key in needs:
        if content.get(key) is None:
            raise UsageError(f"{path} lacks {key}. Restore the file from a copy.")
    return content


def checksum(path: Path, algorithm: Any = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def digest(*values: Any) -> str:
    """A short hash of the values, which is the same in every process."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]
