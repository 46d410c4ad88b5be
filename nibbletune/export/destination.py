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

_SMALL_FILES_BYTES = 32 << 20  # Room for the tokenizer, the configs and the documents.


class Destination:
    """The folder that an export goes to. Creating one refuses a folder that is not safe to replace."""

    def __init__(self, options: ExportOptions, adapter_folder: Path, base_name: str) -> None:
        self.output_dir = options.output_dir or _default_output_dir(options, adapter_folder)  # As messages show it.
        self.folder = Path(os.path.realpath(Path(self.output_dir).expanduser()))
        self.overwrites = options.overwrite_output_dir
        for role, path in (("base", Path(base_name)), ("adapter", adapter_folder)):
            if path.exists() and path.resolve().is_relative_to(self.folder):
                raise UsageError(f"--output_dir {self.output_dir} would overwrite the {role}. Choose another.")
        if os.path.ismount(self.folder):
            raise UsageError(f"{self.output_dir} is a mount point, which cannot be replaced. Name a folder inside it.")
        self._check_content()

    def final_path(self, file_name: str) -> str:
        """Where the user finds a file, once the export has taken its place."""
        return str(Path(self.output_dir, file_name))

    @contextmanager
    def staged(self, weight_bytes: float) -> Iterator[Path]:
        """An empty folder, which takes the destination's place on success."""
        self._check_disk_space(weight_bytes + _SMALL_FILES_BYTES)
        with files.exclusive(self.folder), files.staged(self.folder) as staging:
            self._check_content()  # Another job may have finished meanwhile.
            staging.mkdir()
            yield staging

    def _check_disk_space(self, needed: float) -> None:
        existing_parents = [path for path in self.folder.parents if path.exists()]
        free = shutil.disk_usage(existing_parents[0]).free
        if needed > free:
            raise UsageError(
                f"the export needs {console.size(needed)} of disk, and {console.size(free)} is free. "
                "Make room, or choose an --output_dir on another disk."
            )

    def _check_content(self) -> None:
        """Refuse to replace anything but an empty folder, or an earlier export with --overwrite_output_dir."""
        folder = self.folder
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return
        earlier = read_export_record(folder)
        if not earlier:
            raise UsageError(f"{self.output_dir} exists and is no export. Choose another --output_dir.")
        if not self.overwrites:
            raise UsageError(
                f"{self.output_dir} holds an export. Choose another --output_dir, or pass --overwrite_output_dir."
            )
        added = {path.name for path in folder.iterdir()} - {*earlier.files, runs.EXPORT}
        if added:
            raise UsageError(f"{self.output_dir} holds {min(added)}, which no export wrote. Move it away first.")


def _default_output_dir(options: ExportOptions, adapter_folder: Path) -> str:
    """exports/RUN, or exports/RUN.checkpoint-N. An adapter from the hub goes by its name there."""
    is_local = Path(options.lora_weights or ".").exists()
    run = Path(os.path.abspath(adapter_folder if is_local else str(options.lora_weights)))
    name = f"{run.parent.name}.{run.name}" if run.name.startswith("checkpoint-") else run.name
    return str(Path("exports", name))
