"""Rows of Arrow tables, without the nulls that Arrow adds.

It gives every row the nested fields of all rows. Without those, a row renders as it would alone.
"""

from collections.abc import Mapping
from typing import Any


def as_written(row: Mapping[str, Any]) -> dict[str, Any]:
    return {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
