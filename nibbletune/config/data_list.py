"""Several data sets in one --data_path, as a JSON list. Other tools' lists are translated into it."""

import json
from contextlib import suppress

import msgspec

from nibbletune.io.errors import UsageError


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One data set of a list, with the options that are its own."""

    path: str
    config: str | None = None
    split: str | None = None
    columns: tuple[str, ...] = ()
    prompt_type: str | None = None


def is_list(location: str) -> bool:
    """Whether it is a JSON list, and not a glob that begins with a bracket."""
    return location.lstrip().startswith("[") and location.lstrip(" \n[").startswith(("{", '"'))


def parse(location: str) -> list[Entry]:
    """The entries of a list. A lone path is a list of one."""
    if not is_list(location):
        return [Entry(location)]
    with suppress(ValueError, RecursionError, msgspec.ValidationError):
        items = msgspec.convert(json.loads(location), list[str | Entry])
        entries = [Entry(item) if isinstance(item, str) else item for item in items]
        if all(entry.path for entry in entries):
            return entries
    raise UsageError(
        """a list of data sets is JSON, as in '["a.jsonl", {"path": "b.csv", "columns": ["prompt=text"]}]'. """
        f"An entry's keys are {', '.join(Entry.__struct_fields__)}."
    )


def spell(entries: list[Entry]) -> str:
    """The entries as --data_path takes them, without their empty fields."""
    items = [msgspec.structs.asdict(entry) for entry in entries]
    return json.dumps([{key: value for key, value in item.items() if value} for item in items])
