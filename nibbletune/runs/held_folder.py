"""A run folder, locked and held open, so that the run's files still reach it if it is renamed or deleted."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from nibbletune.io import console, files
from nibbletune.io.errors import UsageError

_LOCK = ".lock"


class HeldFolder(ExitStack):
    """Makes the folder if need be, and holds it and its lock until the `with` block ends.

    `handle` is a path for writing into it. On Linux, it leads to the folder under any name.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        with ExitStack() as undo:
            if not path.exists():
                undo.callback(_remove_if_empty, path)  # A job that never began leaves no folder behind.
            self._path = path
            self._descriptor = _make_and_open(path)
            undo.callback(os.close, self._descriptor)
            link = Path(f"/proc/self/fd/{self._descriptor}")
            self.handle = link if link.exists() else path
            self._lock = undo.enter_context(ExitStack())
            self._lock.enter_context(files.exclusive(path, self.handle / _LOCK))
            self.push(undo.pop_all())

    def locate(self) -> Path:
        """The folder's present path. If it has been renamed, the user is told."""
        if self._is_renamed():
            old = self._path
            self._path = self.handle.resolve()
            console.notice(
                f"{old} has become {self._path}. The run goes on there; to resume it, give that --output_dir."
            )
        return self._path

    def handle_remade_if_deleted(self) -> Path:
        """`handle`, for a job that has written nothing yet, and so loses nothing if the folder was deleted."""
        self.remake_if_deleted()
        return self.handle

    def remake_if_deleted(self) -> bool:
        """Make and lock a new folder under the same `handle`, if the old one is gone. Returns whether it was."""
        if not self._is_deleted():
            return False
        console.notice(f"{self._path} is gone, with its checkpoints. The run goes on in a new folder of that name.")
        self._lock.close()
        descriptor = _make_and_open(self._path)
        os.dup2(descriptor, self._descriptor, inheritable=False)
        os.close(descriptor)
        self._lock.enter_context(files.exclusive(self._path, self.handle / _LOCK))
        return True

    def _is_renamed(self) -> bool:
        if self._is_deleted():
            return False
        return not (self._path.exists() and self._path.samefile(self.handle))

    def _is_deleted(self) -> bool:
        return not os.path.exists(os.path.realpath(self.handle))


def _make_and_open(path: Path) -> int:
    """Returns the folder's file descriptor."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error.strerror}. Choose another --output_dir.") from None


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()
