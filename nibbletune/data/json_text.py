"""JSON to values and back, with numbers as they were typed."""

import ast
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from nibbletune.io.errors import BadRow

MAX_DEPTH = 64
_LONGEST_LITERAL = 1_000_000  # Python's parser needs far more memory than JSON's.
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels; flatten it"


class Number(float):
    """A float that prints as it was typed, so that an answer of 1.50 stays 1.50."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


_DECODER = json.JSONDecoder(parse_float=Number, strict=False)


def parse(text: str) -> Any:
    with _errors_as_bad_rows():
        return within_depth(_DECODER.decode(text))


def parse_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins there, and where it ends."""
    with _errors_as_bad_rows():
        value, end = _DECODER.raw_decode(text, start)
    return within_depth(value), end


def decoded(value: Any, what: str) -> Any:
    """A list or an object that is stored as text: as JSON, even twice over, or as pandas prints it into a cell."""
    while isinstance(value, str):
        try:
            value = parse(value)
        except BadRow as fault:
            try:
                literal = value[:_LONGEST_LITERAL].replace("}\n {", "}, {")  # NumPy prints no commas.
                return parse(write(ast.literal_eval(literal)))
            except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                raise BadRow(f"{what} is text that holds {fault}") from None
    return value


def write(value: Any) -> str:
    """The value as JSON, with each `Number` as it was typed. json.dumps has no hook for floats."""
    if isinstance(value, dict):
        pairs = (f"{write(str(key))}: {write(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(write, value)) + "]"
    if isinstance(value, Number):
        return value.text
    return json.dumps(value, ensure_ascii=False, default=str)


def within_depth(value: Any) -> Any:
    """The value itself, unless it is nested too deeply."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [child for item in level if isinstance(item, dict | list) for child in _children(item)]
        if not level:
            return value
    raise BadRow(_TOO_DEEP)


def _children(item: dict[str, Any] | list[Any]) -> Collection[Any]:
    return item.values() if isinstance(item, dict) else item


@contextmanager
def _errors_as_bad_rows() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRow(f"invalid JSON ({error.msg}: column {error.colno})") from error
    except ValueError:
        raise BadRow("a number has thousands of digits; put it in quotes") from None
