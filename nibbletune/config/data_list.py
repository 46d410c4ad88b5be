"""Several data sets in one --data_path, as a JSON list. Other tools' lists are translated into it."""

import json
from typing import NamedTuple

from nibbletune.io.errors import UsageError


class Entry(NamedTuple):
    path: str
    config: str | None = None
    split: str | None = None
    columns: tuple[str, ...] = ()
    prompt_type: str | None = None


def is_list(location: str) -> bool:
    return location.lstrip().startswith("[") and location.lstrip(" \n[").startswith(("{", '"'))


def parse(location: str) -> list[Entry]:
    """A lone path is a list of one."""
    if not is_list(location):
        return [Entry(location)]
    try:
        entries = [Entry(item) if isinstance(item, str) else Entry(**item) for item in json.loads(location)]
        texts = (text for entry in entries for text in (*entry[:3], *entry.columns, entry.prompt_type) if text)
        if all(entry.path for entry in entries) and all(isinstance(text, str) for text in texts):
            return entries
    except (ValueError, TypeError, RecursionError):
        pass
    raise UsageError(
        """a list of data sets is JSON, as in '["a.jsonl", {"path": "b.csv", "columns": ["prompt=text"]}]'. """
        f"An entry's keys are {', '.join(Entry._fields)}."
    )


def spell(entries: list[Entry]) -> str:
    return json.dumps([{key: value for key, value in entry._asdict().items() if value} for entry in entries])
