"""The rows in a file that is one JSON object: a list under some key, or a table as pandas writes it."""

from pathlib import Path
from typing import Any

from nibbletune.data.messages import is_turns
from nibbletune.data.readers.text import Reading
from nibbletune.io.console import counted
from nibbletune.io.errors import BadRow, UsageError

_SHARED_COLUMNS = ("system", "system_prompt", "tools")


def as_row(value: Any) -> dict[str, Any] | BadRow:
    """A JSON value as a row, or why it is none. A bare list of objects is a conversation."""
    if _is_list_of_objects(value):
        return {"messages": value}
    if isinstance(value, dict):
        return value
    return BadRow('a row must be an object, such as {"question": "...", "answer": "..."}')


def rows_in(content: dict[str, Any], path: Path, reading: Reading) -> list[Any] | None:
    """The rows that the object holds, or None if it is a row itself."""
    if any(map(is_turns, content.values())):
        return None
    known = _known_cells(content, reading)
    list_keys = [key for key, value in content.items() if key not in known and _begins_with_object(value)]
    if list_keys and _is_wrapper(known, content[list_keys[0]][0], reading):
        if len(list_keys) > 1:
            raise UsageError(f"{path} holds a second list of rows, {list_keys[1]!r}. Give each its own file.")
        return _unwrapped(content, list_keys[0], path, reading)

    try:
        rows = _table_rows(content, known)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is laid out as a table whose columns differ in length ({error}). Mend it.") from None
    if rows is not None:
        reading.notice(f"{path.name} is one JSON object, which is read as a table of {counted(len(rows), 'row')}.")
    return rows


def _is_wrapper(known: dict[str, Any], first_item: dict[str, Any], reading: Reading) -> bool:
    """Whether an object only wraps its list: the items are whole rows, or its own known cells are too few for one."""
    if len(_known_cells(first_item, reading)) > 1:
        return True
    return len(known) < 2 and not any(isinstance(value, list | dict) for value in known.values())


def _unwrapped(content: dict[str, Any], key: str, path: Path, reading: Reading) -> list[Any]:
    """The rows under `key`. They share what stands beside them only where that cannot displace a column of theirs."""
    rows = content[key]
    needs_instruction = _known_cells(rows[0], reading).keys() <= {"input", "output"}
    shared = {}
    for name, value in _known_cells(content, reading).items():
        if name in _SHARED_COLUMNS or (name == "instruction" and needs_instruction):
            shared[name] = value
        else:
            reading.notice(f"{path.name}: {name!r} stands outside the list of rows, and is left out.")
    return [shared | row if isinstance(row, dict) else row for row in rows]


def _table_rows(content: dict[str, Any], known: dict[str, Any]) -> list[Any] | None:
    """The rows of a table in one of pandas' layouts, or None. pandas itself has to be told which layout it is."""
    if isinstance(content.get("columns"), list) and "data" in content:  # orient="split"
        names = [str(name) for name in content["columns"]]
        return [dict(zip(names, cells, strict=True)) for cells in content["data"]]

    values = list(content.values())
    if _are_objects_with_same_keys(values):
        inner_keys = list(values[0])
        if all(key.isdigit() for key in inner_keys) or (known and len(inner_keys) > 1):  # orient="columns"
            return [{name: column[key] for name, column in content.items()} for key in inner_keys]
        return None if known else values  # orient="index"

    columns = {name: value for name, value in content.items() if isinstance(value, list)}
    has_text = any(isinstance(cell, str | list) for column in columns.values() for cell in column)
    if has_text and all(isinstance(value, list) for value in (known or content).values()):  # orient="list"
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return None


def _known_cells(content: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """The values under column names that we know, by those names in lower case."""
    return {name: value for key, value in content.items() if (name := key.strip().lower()) in reading.known_columns}


def _are_objects_with_same_keys(values: list[Any]) -> bool:
    return _is_list_of_objects(values) and all(value and value.keys() == values[0].keys() for value in values)


def _begins_with_object(value: Any) -> bool:
    return isinstance(value, list) and _is_list_of_objects(value[:1])


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
