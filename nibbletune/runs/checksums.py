"""checksums.json, which shows a file that was damaged after it was saved, as by a copy that did not finish."""

from collections.abc import Iterable
from pathlib import Path

from nibbletune import runs
from nibbletune.io import files
from nibbletune.io.errors import UsageError


def write(folder: Path, names: Iterable[str]) -> None:
    files.write_json(folder / runs.CHECKSUMS, {name: files.checksum(folder / name) for name in sorted(names)})


def refuse_if_changed(path: Path) -> None:
    """Refuse a file that differs from its checksum. One that has none, such as another tool's, passes."""
    listing = path.with_name(runs.CHECKSUMS)
    saved = files.read_json(listing).get(path.name) if listing.is_file() else None
    if saved and saved != files.checksum(path):
        raise UsageError(
            f"{path} has changed since it was saved. Copy it again from where it was trained, or use another "
            f"checkpoint. If you changed it on purpose, delete the {listing.name} beside it."
        )
