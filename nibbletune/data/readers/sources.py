"""Where rows come from: files, folders, globs, saved data sets and the hub."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub.constants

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
_PART = re.compile(r"(\w+)\[(\d{1,18}%?|):(\d{1,18}%?|)\]")


@dataclass(frozen=True)
class Source:
    """One split of a data set."""

    name: str
    paths: list[Path]  # The files that hold it.
    selection: Any  # With their content, this decides the rows.
    read: Callable[[Reading], Iterator[RowWithPlace]]
    copies: Mapping[Path, Path] = field(default_factory=dict)  # To read in their place.

    def rows(self, reading: Reading) -> Iterator[RowWithPlace]:
        return self.read(replace(reading, copies=self.copies))

    def fingerprint(self) -> str:
        return files.digest(self.selection, [files.checksum(self.copies.get(path, path)) for path in self.paths])

    def holds(self, name: str) -> bool:
        """Whether this is one of its files, under whichever link."""
        return (path := Path(name).expanduser()).exists() and any(map(path.samefile, self.paths))


class ListedRow(dict[str, Any]):
    """A row of one of several data sets, each of which has its own columns and layout."""

    def __init__(self, row: dict[str, Any], entry: data_list.Entry) -> None:
        super().__init__(row)
        self.entry = entry


def find_splits(
    location: str, hub: HubOptions, config: str | None = None, chosen: str | None = None, asks: bool = True
) -> dict[str, Source]:
    """`chosen` is a split that the user has named. With `asks` off, a name that leaves a doubt is guessed at."""
    if data_list.is_list(location):
        if config:
            raise UsageError("--dataset_config is for one data set. Give each entry of the list a config of its own.")
        return {"train": _from_list(data_list.parse(location), hub, asks)}
    path = Path(location).expanduser()
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return _from_datasets(str(path), lambda datasets: datasets.load_from_disk(str(path)))
    is_like_the_hubs = path.is_dir() and bool(config or _declares_configs(path))
    paths = [] if is_like_the_hubs else [path] if path.is_file() else folders.data_files(path, Reading(columns.KNOWN))
    if not paths:
        if not (path.is_dir() or _could_be_hub_name(location)):
            raise UsageError(f"there is no data file at {location}. Check the path.")
        name = str(path) if path.is_dir() else SHORT_NAMES.get(location, location)
        return _from_datasets(name, lambda datasets: _load_dataset(datasets, name, config, hub))
    if config:
        raise UsageError(f"--dataset_config is for hub data sets, and {location} is local. Leave it out.")
    if (chosen or "").partition("[")[0] == splits.EVERY_SPLIT:
        return {splits.EVERY_SPLIT: _from_files([Member(file) for file in paths])}
    members = [member for file in paths for member in _members_of(file)]
    if len(members) == 1:
        return {"train": _from_files(members)}
    grouped = splits.by_split(members, bool(chosen)) if asks else splits.by_last_word(members)
    return {split: _from_files(own) for split, own in grouped.items()}


def pick(splits: dict[str, Source], location: str, *wanted: str) -> Source:
    """The first of the wanted splits that exists."""
    for name in wanted:
        if name in splits:
            return splits[name]
        if (part := _PART.fullmatch(name)) and part[1] in splits:
            return _part_of(splits[part[1]], part[2], part[3])
    raise UsageError(f"{location} has no {wanted[0]} split, only {', '.join(splits)}. Name one with --dataset_split.")


def pick_noting_others(found: dict[str, Source], location: str, *wanted: str) -> Source:
    source = pick(found, location, *wanted)
    sliced = wanted[0].partition("[")[0]
    if others := [name for name, other in found.items() if other is not source and name != sliced]:
        console.notice(f"splits of {location} that are not used: {', '.join(others)}.")
    return source


def _part_of(source: Source, start: str, end: str) -> Source:
    """As in train[:1000] or train[10%:20%]."""

    def rows(reading: Reading) -> Iterator[RowWithPlace]:
        count = sum(1 for _ in source.read(replace(reading, notices=[]))) if "%" in start + end else 0
        bounds = (
            round(int(bound[:-1]) * count / 100) if "%" in bound else int(bound) if bound else None
            for bound in (start, end)
        )
        return itertools.islice(source.read(reading), *bounds)

    return Source(f"{source.name} [{start}:{end}]", source.paths, [source.selection, start, end], rows)


def _from_list(entries: list[data_list.Entry], hub: HubOptions, asks: bool) -> Source:
    members = []
    for entry in entries:
        found = find_splits(entry.path, hub, entry.config, entry.split, asks)
        members.append(
            (entry, pick_noting_others(found, entry.path, *([entry.split] if entry.split else ["train", *found])))
        )

    def rows(reading: Reading) -> Iterator[RowWithPlace]:
        for entry, source in members:
            named = {pair.partition("=")[2].strip().lower() for pair in entry.columns}
            for where, row in source.read(replace(reading, known_columns={*reading.known_columns, *named})):
                yield where, ListedRow(row, entry) if isinstance(row, dict) else row

    return Source(
        name=" + ".join(source.name for _, source in members),
        paths=[path for _, source in members for path in source.paths],
        selection=[(source.selection, entry.columns, entry.prompt_type) for entry, source in members],
        read=rows,
    )


def _declares_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def _could_be_hub_name(location: str) -> bool:
    is_file_name = file_rows.suffix_of(Path(location)) in file_rows.FORMATS
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", location)) and not is_file_name


def _members_of(file: Path) -> list[Member]:
    """A workbook's sheets are taken apart only if their names may say splits."""
    reading = Reading(columns.KNOWN)
    if not any(map(splits.may_name_a_split, file_rows.sheets_of(file, reading))):
        return [Member(file)]
    from nibbletune.data.readers import workbooks

    return [Member(file, sheet) for sheet in workbooks.sheets_with_rows(file, reading)] or [Member(file)]


def _from_files(members: list[Member]) -> Source:
    return Source(
        name=splits.listed(members),
        paths=list(dict.fromkeys(member.file for member in members)),
        selection=list(map(str, members)),  # The cache keeps each row's place, which has its file's name.
        read=lambda reading: (row for file, sheet in members for row in file_rows.read(file, reading, sheet)),
    )


def _load_dataset(datasets: Any, name: str, config: str | None, hub: HubOptions) -> Any:
    """`datasets` asks the hub whatever its own local_files_only says, unless both libraries are set to be offline."""
    with ExitStack() as restore:
        for settings in (datasets.config, huggingface_hub.constants) if hub.local_files_only else ():
            restore.callback(setattr, settings, "HF_HUB_OFFLINE", settings.HF_HUB_OFFLINE)
            settings.HF_HUB_OFFLINE = True
        return datasets.load_dataset(name, config, cache_dir=hub.cache_dir)


def _from_datasets(name: str, load: Callable[[Any], Any]) -> dict[str, Source]:
    import datasets

    try:
        loaded = load(datasets)
    except Exception as error:  # `datasets` raises a dozen unrelated types for a name that it cannot resolve.
        raise UsageError(
            f"{name} is neither a data file nor a data set that could be loaded: {brief(error)} "
            "Check the name and --dataset_config; a private data set needs `hf auth login`."
        ) from None

    def source(split: str, table: Any) -> Source:
        label = f"{name} ({split})"
        arrow_files = [Path(entry["filename"]) for entry in table.cache_files]
        selection = None if arrow_files else table._fingerprint
        return Source(label, arrow_files, selection, lambda reading: file_rows.numbered(label, table))

    return {
        split: source(split, table)
        for split, table in (loaded if isinstance(loaded, dict) else {"train": loaded}).items()
    }
