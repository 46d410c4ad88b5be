"""Where rows come from: files, folders, globs, saved data sets and the hub."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub.constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from nibbletune.config import data_list
from nibbletune.config.options import HubOptions
from nibbletune.data import columns
from nibbletune.data.readers import file_rows, folders, splits
from nibbletune.data.readers.splits import Member
from nibbletune.data.readers.text import Reading, RowWithPlace
from nibbletune.io import console, files
from nibbletune.io.errors import UsageError, brief

EXAMPLE = Path(__file__).parents[1] / "example.jsonl"
SHORT_NAMES = {
    "alpaca": "tatsu-lab/alpaca",
    "alpaca-clean": "yahma/alpaca-cleaned",
    "oasst1": "timdettmers/openassistant-guanaco",
    "hh-rlhf": "Anthropic/hh-rlhf",
    "longform": "akoksal/LongForm",
}
_SLICE = re.compile(r"(?P<split>\w+)\[(?P<start>\d{1,18}%?|):(?P<end>\d{1,18}%?|)\]")


@dataclass(frozen=True)
class Source:
    """One split of a data set."""

    name: str
    paths: list[Path]  # The files that hold it.
    selection: Any  # With their content, this decides the rows.
    read: Callable[[Reading], Iterator[RowWithPlace]]
    copies: Mapping[Path, Path] = field(default_factory=dict)  # For each file, a copy to read in its place.

    def rows(self, reading: Reading) -> Iterator[RowWithPlace]:
        return self.read(replace(reading, copies=self.copies))

    def fingerprint(self) -> str:
        checksums = [files.checksum(self.copies.get(path, path)) for path in self.paths]
        return files.digest(self.selection, checksums)

    def folder_of(self, place: str) -> Path:
        """That of the file which a row's place names. A hub's rows have none, and get the current one."""
        named = [path for path in self.paths if place.startswith(str(path))]
        return max(named, key=lambda path: len(str(path))).parent if named else Path()

    def holds(self, name: str) -> bool:
        """Whether this is one of its files, under whichever link."""
        path = Path(name).expanduser()
        return path.exists() and any(map(path.samefile, self.paths))


class ListedRow(dict[str, Any]):
    """A row of one of several data sets, each of which has its own columns and layout."""

    def __init__(self, row: dict[str, Any], entry: data_list.Entry) -> None:
        super().__init__(row)
        self.entry = entry


def find_splits(
    location: str, hub: HubOptions, config: str | None = None, chosen: str | None = None, asks: bool = True
) -> dict[str, Source]:
    """The splits of the data at `location`, by name.

    `chosen` is a split that the user has named. With `asks` off, a name that leaves a doubt is guessed at.
    """
    if data_list.is_list(location):
        if config:
            raise UsageError("--dataset_config is for one data set. Give each entry of the list a config of its own.")
        return {"train": _from_list(data_list.parse(location), hub, asks)}

    path = Path(location).expanduser()
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return _from_datasets(str(path), lambda datasets: datasets.load_from_disk(str(path)))

    paths = _data_files(path, config)
    if paths:
        if config:
            raise UsageError(f"--dataset_config is for hub data sets, and {location} is local. Leave it out.")
        return _splits_of_files(paths, chosen, asks)

    if not (path.is_dir() or _could_be_hub_name(location)):
        raise UsageError(f"there is no data file at {location}. Check the path.")
    name = str(path) if path.is_dir() else SHORT_NAMES.get(location, location)
    return _from_datasets(name, lambda datasets: _load_dataset(datasets, name, config, hub))


def pick(available: dict[str, Source], location: str, *wanted: str) -> Source:
    """The first of the wanted splits that exists."""
    for name in wanted:
        if name in available:
            return available[name]
        sliced = _SLICE.fullmatch(name)
        if sliced and sliced["split"] in available:
            return _slice_of(available[sliced["split"]], sliced["start"], sliced["end"])
    raise UsageError(
        f"{location} has no {wanted[0]} split, only {', '.join(available)}. Name one with --dataset_split."
    )


def pick_noting_others(available: dict[str, Source], location: str, *wanted: str) -> Source:
    """As `pick`, with a notice that names the other splits."""
    source = pick(available, location, *wanted)
    unused = [name for name, other in available.items() if other is not source and name != _without_slice(wanted[0])]
    if unused:
        console.notice(f"splits of {location} that are not used: {', '.join(unused)}.")
    return source


def _without_slice(split: str) -> str:
    return split.partition("[")[0]


def _slice_of(source: Source, start: str, end: str) -> Source:
    """A part of a split, as in train[:1000] or train[10%:20%].

    datasets.ReadInstruction would need the rows counted first, even for bounds that are no percentages.
    """

    def rows(reading: Reading) -> Iterator[RowWithPlace]:
        row_count = 0
        if "%" in start or "%" in end:
            row_count = sum(1 for _ in source.read(replace(reading, notices=[])))
        return itertools.islice(source.read(reading), _row_index(start, row_count), _row_index(end, row_count))

    return Source(f"{source.name} [{start}:{end}]", source.paths, [source.selection, start, end], rows)


def _row_index(bound: str, row_count: int) -> int | None:
    if bound.endswith("%"):
        return round(int(bound.removesuffix("%")) * row_count / 100)
    return int(bound) if bound else None


def _from_list(entries: list[data_list.Entry], hub: HubOptions, asks: bool) -> Source:
    """Several data sets as one."""
    picked = []
    for entry in entries:
        available = find_splits(entry.path, hub, entry.config, entry.split, asks)
        wanted = [entry.split] if entry.split else ["train", *available]
        picked.append((entry, pick_noting_others(available, entry.path, *wanted)))

    def rows(reading: Reading) -> Iterator[RowWithPlace]:
        for entry, source in picked:
            named_columns = {pair.partition("=")[2].strip().lower() for pair in entry.columns}
            entry_reading = replace(reading, known_columns={*reading.known_columns, *named_columns})
            for where, row in source.read(entry_reading):
                yield where, ListedRow(row, entry) if isinstance(row, dict) else row

    return Source(
        name=" + ".join(source.name for _, source in picked),
        paths=[path for _, source in picked for path in source.paths],
        selection=[(source.selection, entry.columns, entry.prompt_type) for entry, source in picked],
        read=rows,
    )


def _data_files(path: Path, config: str | None) -> list[Path]:
    """The files that we read ourselves. A folder in the hub's layout has none, since `datasets` loads it."""
    if path.is_file():
        return [path]
    if path.is_dir() and (config or _declares_configs(path)):
        return []
    return folders.data_files(path, Reading(columns.KNOWN))


def _declares_configs(folder: Path) -> bool:
    """Whether its README lists configs. DatasetCard would raise on a README that is no valid card."""
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def _splits_of_files(paths: list[Path], chosen: str | None, asks: bool) -> dict[str, Source]:
    if chosen and _without_slice(chosen) == splits.EVERY_SPLIT:
        return {splits.EVERY_SPLIT: _from_members([Member(file) for file in paths])}
    members = [member for file in paths for member in _members_of(file)]
    if len(members) == 1:
        return {"train": _from_members(members)}
    grouped = splits.by_split(members, is_chosen=bool(chosen)) if asks else splits.by_last_word(members)
    return {split: _from_members(group) for split, group in grouped.items()}


def _members_of(file: Path) -> list[Member]:
    """The file itself, or a workbook's sheets if their names may say splits."""
    if file_rows.suffix_of(file) not in file_rows.WORKBOOKS:
        return [Member(file)]
    from nibbletune.data.readers import workbooks

    sheets = workbooks.sheets_that_may_be_splits(file, Reading(columns.KNOWN))
    return [Member(file, sheet) for sheet in sheets] or [Member(file)]


def _from_members(members: list[Member]) -> Source:
    def rows(reading: Reading) -> Iterator[RowWithPlace]:
        for file, group in itertools.groupby(members, key=lambda member: member.file):
            sheets = [member.sheet for member in group if member.sheet]
            yield from file_rows.read(file, reading, sheets)

    return Source(
        name=splits.listed(members),
        paths=list(dict.fromkeys(member.file for member in members)),
        selection=list(map(str, members)),  # The cache keeps each row's place, which has its file's name.
        read=rows,
    )


def _could_be_hub_name(location: str) -> bool:
    try:
        validate_repo_id(location)
    except HFValidationError:
        return False
    return file_rows.suffix_of(Path(location)) not in file_rows.FORMATS


def _load_dataset(datasets: Any, name: str, config: str | None, hub: HubOptions) -> Any:
    with ExitStack() as restore:
        if hub.local_files_only:
            # `datasets` asks the hub whatever its own local_files_only says, unless both libraries are offline.
            for settings in (datasets.config, huggingface_hub.constants):
                restore.callback(setattr, settings, "HF_HUB_OFFLINE", settings.HF_HUB_OFFLINE)
                settings.HF_HUB_OFFLINE = True
        return datasets.load_dataset(name, config, cache_dir=hub.cache_dir)


def _from_datasets(name: str, load: Callable[[Any], Any]) -> dict[str, Source]:
    """The splits that `load` returns. It is handed the `datasets` module, which is slow to import."""
    import datasets

    try:
        loaded = load(datasets)
    except Exception as error:  # `datasets` raises a dozen unrelated types for a name that it cannot resolve.
        raise UsageError(
            f"{name} is neither a data file nor a data set that could be loaded: {brief(error)} "
            "Check the name and --dataset_config; a private data set needs `hf auth login`."
        ) from None
    tables = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {split: _from_table(f"{name} ({split})", table) for split, table in tables.items()}


def _from_table(name: str, table: Any) -> Source:
    arrow_files = [Path(cached["filename"]) for cached in table.cache_files]
    selection = None if arrow_files else table._fingerprint
    return Source(name, arrow_files, selection, lambda reading: file_rows.from_arrow(name, _rows_of(table)))


def _rows_of(table: Any) -> Iterator[dict[str, Any]]:
    """With pictures as they are stored. `datasets` would decode them, and name no row for a broken one."""
    if "Image(" not in repr(table.features):
        return iter(table)
    batches = table.with_format("arrow").iter(file_rows.ARROW_BATCH_ROWS)
    return (row for batch in batches for row in batch.to_pylist())
