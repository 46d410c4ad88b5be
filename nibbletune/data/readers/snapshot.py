"""Data as it stood when it was first asked for. A sweep's trials read that, whatever becomes of the files."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from nibbletune.data.readers.sources import Source
from nibbletune.io import files


class Snapshot:
    """Sources that read copies of their files, which are kept in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._copies: dict[Path, Path] = {}
        self._sources: dict[object, dict[str, Source]] = {}

    def sources(self, key: object, find: Callable[[], dict[str, Source]]) -> dict[str, Source]:
        """What `find` gave the first time that this key was used."""
        if key not in self._sources:
            self._sources[key] = {name: self._copied(source) for name, source in find().items()}
        return self._sources[key]

    def _copied(self, source: Source) -> Source:
        for path in source.paths:
            if path not in self._copies:
                self._copies[path] = self._folder / str(len(self._copies))
                with files.reporting_full_disk(self._folder):
                    shutil.copyfile(path, self._copies[path])
        return replace(source, copies=self._copies)


@contextmanager
def temporary_snapshot(cache_dir: str | None) -> Iterator[Snapshot]:
    with TemporaryDirectory(prefix="sweep-", dir=files.cache_folder(cache_dir)) as folder:
        yield Snapshot(Path(folder))
