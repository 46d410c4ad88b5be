"""The folder that an export goes to, and whether it is safe to write."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nibbletune import runs
from nibbletune.config.options import ExportOptions
from nibbletune.io import console, files
from nibbletune.io.errors import UsageError
from nibbletune.runs.stored import read_export_record


class Destination:
    def __init__(self, options: ExportOptions, adapter_folder: Path, base_name: str) -> None:
        is_local = Path(options.lora_weights or ".").exists()
        run = Path(os.path.abspath(adapter_folder if is_local else str(options.lora_weights)))
        name = f"{run.parent.name}.{run.name}" if run.name.startswith("checkpoint-") else run.name
        self.shown = options.output_dir or str(Path("exports", name))
        self.folder = Path(os.path.realpath(Path(self.shown).expanduser()))
        self.overwrites = options.overwrite_output_dir
        for what, other in (("base", Path(base_name)), ("adapter", adapter_folder)):
            if other.exists() and other.resolve().is_relative_to(self.folder):
                raise UsageError(f"--output_dir {self.shown} would overwrite the {what}. Choose another.")
        if os.path.ismount(self.folder):
            raise UsageError(f"{self.shown} is a mount point, which cannot be replaced. Name a folder inside it.")
        self._check_content()

    @contextmanager
    def staged(self, weight_bytes: float) -> Iterator[Path]:
        """An empty folder, which takes the destination's place on success."""
        needed = weight_bytes + (32 << 20)
        free = shutil.disk_usage(next(path for path in self.folder.parents if path.exists())).free
        if needed > free:
            raise UsageError(
                f"the export needs {console.size(needed)} of disk, and {console.size(free)} is free. "
                "Make room, or choose an --output_dir on another disk."
            )
        with files.exclusive(self.folder), files.staged(self.folder) as staging:
            self._check_content()  # Another job may have finished meanwhile.
            staging.mkdir()
            yield staging

    def _check_content(self) -> None:
        folder = self.folder
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            earlier = read_export_record(folder)
            if not earlier:
                raise UsageError(f"{self.shown} exists and is no export. Choose another --output_dir.")
            if not self.overwrites:
                raise UsageError(
                    f"{self.shown} holds an export. Choose another --output_dir, or pass --overwrite_output_dir."
                )
            if added := sorted({path.name for path in folder.iterdir()} - {*earlier.files, runs.EXPORT}):
                raise UsageError(f"{self.shown} holds {added[0]}, which no export wrote. Move it away first.")
