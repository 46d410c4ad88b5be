"""The rows in a file that is one JSON object: a list under some key, or a table as pandas writes it."""

from pathlib import Path
from typing import Any

from nibbletune.data.messages import is_turns
from nibbletune.data.readers.text import Reading
from nibbletune.io.errors import BadRow, UsageError

_SHARED_COLUMNS = ("system", "system_prompt", "tools")


def as_row(value: Any) -> dict[str, Any] | BadRow:
    if _is_list_of_objects(value):
        return {"messages": value}
    if isinstance(value, dict):
        return value
    return BadRow('a row must be an object, such as {"question": "...", "answer": "..."}')


def rows_in(content: dict[str, Any], path: Path, reading: Reading) -> list[Any] | None:
    """None if the object is a row itself."""
    if any(map(is_turns, content.values())):
        return None
    known = _known(content, reading)
    lists = [key for key, value in content.items() if isinstance(value, list) and _is_list_of_objects(value[:1])]
    if wrapped := [key for key in lists if key not in known]:
        has_whole_rows = len(_known(content[wrapped[0]][0], reading)) > 1
        if has_whole_rows or (len(known) < 2 and not any(isinstance(value, list | dict) for value in known.values())):
            if len(wrapped) > 1:
                raise UsageError(f"{path} holds a second list of rows, {wrapped[1]!r}. Give each its own file.")
            return _unwrapped(content, wrapped[0], path, reading)
    try:
        rows = _table(content, known)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is laid out as a table whose columns differ in length ({error}). Mend it.") from None
    if rows is not None:
        reading.notice(f"{path.name} is one JSON object, which is read as a table of {len(rows):,} rows.")
    return rows


def _unwrapped(content: dict[str, Any], key: str, path: Path, reading: Reading) -> list[Any]:
    """The rows share what stands beside them only where that cannot displace a column of their own."""
    needs_instruction = _known(content[key][0], reading).keys() <= {"input", "output"}
    shared = {}
    for name, value in _known(content, reading).items():
        if name in _SHARED_COLUMNS or (name == "instruction" and needs_instruction):
            shared[name] = value
        else:
            reading.notice(f"{path.name}: {name!r} stands outside the list of rows, and is left out.")
    return [shared | row if isinstance(row, dict) else row for row in content[key]]


def _table(content: dict[str, Any], known: dict[str, Any]) -> list[Any] | None:
    if isinstance(content.get("columns"), list) and "data" in content:
        return [dict(zip(map(str, content["columns"]), cells, strict=True)) for cells in content["data"]]
    values = list(content.values())
    if values and all(isinstance(value, dict) and value and value.keys() == values[0].keys() for value in values):
        index = list(values[0])
        if all(key.isdigit() for key in index) or (known and len(index) > 1):
            return [{name: column[key] for name, column in content.items()} for key in index]
        return None if known else values
    columns = {name: value for name, value in content.items() if isinstance(value, list)}
    has_text = any(isinstance(cell, str | list) for column in columns.values() for cell in column)
    if has_text and all(isinstance(value, list) for value in (known or content).values()):
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return None


def _known(content: dict[str, Any], reading: Reading) -> dict[str, Any]:
    return {name: value for key, value in content.items() if (name := key.strip().lower()) in reading.known_columns}


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
