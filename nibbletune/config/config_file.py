"""A YAML file of options, or a function's keywords, as the flags that they stand for."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from nibbletune.io import console
from nibbletune.io.errors import Problems, UsageError, brief

MAX_CHARACTERS = 1_000_000
DATA_OPTIONS = ("data_path", "valid_path", "data_mix_in_path")
_JSON_OPTION = "chat_template_kwargs"
_TAKE_PAIRS = ("columns", "data_mix_in_columns")  # Their mappings become NAME=VALUE.
_TAKE_MAPPINGS = (*_TAKE_PAIRS, "sweep", "special_tokens", "gradient_checkpointing")
_NULLS: tuple[Any, ...] = ("", "null", "~", [], {})
_PLAIN_WORD = re.compile(r"[\w.+/@-]+")
_QUOTE_IT = "Put quotes around a text that holds a colon, or begins with one of { [ @ * & ! % `"


def read(path: Path, options: Collection[str], problems: Problems) -> list[tuple[str, list[str]]]:
    """The file's flags, each with its words. A value that cannot be its option's is added to `problems`."""
    try:
        content = _load(path)
    except OSError as error:
        raise UsageError(f"cannot read --config {path}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, RecursionError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or brief(error)
        raise UsageError(f"cannot read --config {place}: {cause}. Mend the YAML. {_QUOTE_IT}.") from None

    flags = []
    for key, value in _without_nulls(content).items():
        name = key.replace("-", "_")
        if name in options and not _has_shape_for(name, value):
            problems.messages.append(f"in --config {path}, YAML reads {key} as a list or a mapping. {_QUOTE_IT}.")
        else:
            flags.append((name, _words(name, value)))
    return flags


def from_keywords(keywords: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
    return [(name, _words(name, value)) for name, value in keywords.items() if value is not None]


def _load(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        raw = file.read(MAX_CHARACTERS + 1)
    if len(raw) > MAX_CHARACTERS:
        raise _too_long(path)
    content = yaml.load(raw, yaml.BaseLoader) or {}  # BaseLoader leaves every value as typed.
    if not _is_within_limit(content):
        raise _too_long(path)
    if not isinstance(content, dict):
        raise UsageError(f"--config {path} must hold `name: value` lines, one for each option.")

    if not _without_nulls(content):
        console.notice(f"--config {path} is empty or has no values, so it sets no option.")
    for key in _repeated_keys(raw):
        console.notice(f"--config {path} has {key} more than once, and only the last is used.")

    # A template's variables keep YAML's types: there, false is no text.
    if isinstance(content.get(_JSON_OPTION), dict):
        content[_JSON_OPTION] = json.dumps(yaml.safe_load(raw)[_JSON_OPTION], default=str)
    sweep = content.get("sweep")
    if isinstance(sweep, dict) and _JSON_OPTION in sweep:
        sweep[_JSON_OPTION] = yaml.safe_load(raw)["sweep"][_JSON_OPTION]
    return content


def _too_long(path: Path) -> UsageError:
    return UsageError(
        f"--config {path} holds, or its aliases expand to, more than the limit of {MAX_CHARACTERS:,} characters. "
        "Shorten it; a long system prompt can be given as '@file'."
    )


def _is_within_limit(content: Any) -> bool:
    """Whether it is small enough with its aliases expanded, which PyYAML does not limit.

    Aliases share what they name, so the size is counted without expanding them.
    """
    waiting = [content]
    size = 0
    while waiting and size <= MAX_CHARACTERS:
        item = waiting.pop()
        size += len(item)
        if isinstance(item, dict):
            waiting += [*item.keys(), *item.values()]
        elif isinstance(item, list):
            waiting += item
    return size <= MAX_CHARACTERS


def _repeated_keys(raw: bytes) -> list[str]:
    """The top-level keys that stand more than once. PyYAML keeps the last without a word."""
    root = yaml.compose(raw, yaml.BaseLoader)
    if root is None:
        return []
    counts = Counter(key.value for key, _ in root.value)
    return [key for key, count in counts.items() if count > 1]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item not in _NULLS}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _has_shape_for(name: str, value: Any) -> bool:
    """Whether the option can take it. A text that lacks its quotes may have been read as a list or a mapping."""
    if isinstance(value, dict):
        return name in _TAKE_MAPPINGS
    if isinstance(value, str) or name in DATA_OPTIONS:
        return True
    return name not in ("prompt", "system_prompt") and all(isinstance(item, str) for item in value)


def _words(name: str, value: Any) -> list[str]:
    """The value as it would follow its flag. What is nested becomes JSON."""
    if isinstance(value, dict):
        if name == "sweep":
            return [f"{key}={_sweep_values(values)}" for key, values in value.items()]
        if name in _TAKE_PAIRS:
            return [f"{key}={','.join(_words(key, item))}" for key, item in value.items()]
        return [json.dumps(value, default=str)]
    if isinstance(value, list | tuple):
        if name in DATA_OPTIONS or any(isinstance(item, dict) for item in value):
            return [json.dumps(value, default=str)]
        return [str(item) for item in value]
    return [str(value)]


def _sweep_values(values: Any) -> str:
    """One option's values as --sweep takes them. A value that could hold a comma is in JSON."""
    if isinstance(values, str):
        return values
    if not isinstance(values, list | tuple):
        values = [values]
    words = [str(value) if _PLAIN_WORD.fullmatch(str(value)) else json.dumps(value, default=str) for value in values]
    return ",".join(words)
