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
_JSON_OPTION = "chat_template_kwargs"
_PAIRS = ("columns", "data_mix_in_columns")  # Their mappings become NAME=VALUE.
_MAPPINGS = (*_PAIRS, "sweep", "special_tokens", "gradient_checkpointing")
DATA_OPTIONS = ("data_path", "valid_path", "data_mix_in_path")
_PLAIN = re.compile(r"[\w.+/@-]+")
_QUOTE_IT = "Put quotes around a text that holds a colon, or begins with one of { [ @ * & ! % `"


def read(path: Path, options: Collection[str], problems: Problems) -> list[tuple[str, list[str]]]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CHARACTERS + 1)
        # BaseLoader leaves every value as typed.
        if len(raw) > MAX_CHARACTERS or not _is_small(content := yaml.load(raw, yaml.BaseLoader) or {}):
            raise UsageError(
                f"--config {path} holds, or its aliases expand to, more than the limit of {MAX_CHARACTERS:,} "
                "characters. Shorten it; a long system prompt can be given as '@file'."
            )
        if not isinstance(content, dict):
            raise UsageError(f"--config {path} must hold `name: value` lines, one for each option.")
        if not _without_nulls(content):
            console.notice(f"--config {path} is empty or has no values, so it sets no option.")
        keys = [key.value for key, _ in root.value] if (root := yaml.compose(raw, yaml.BaseLoader)) else []
        for key in (key for key, count in Counter(keys).items() if count > 1):
            console.notice(f"--config {path} has {key} more than once, and only the last is used.")
        if isinstance(content.get(_JSON_OPTION), dict):  # There, false is no text.
            content[_JSON_OPTION] = json.dumps(yaml.safe_load(raw)[_JSON_OPTION], default=str)
        if isinstance(sweep := content.get("sweep"), dict) and _JSON_OPTION in sweep:
            sweep[_JSON_OPTION] = yaml.safe_load(raw)["sweep"][_JSON_OPTION]
    except OSError as error:
        raise UsageError(f"cannot read --config {path}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, RecursionError, ValueError, TypeError) as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        cause = getattr(error, "problem", None) or brief(error)
        raise UsageError(f"cannot read --config {path}{line}: {cause}. Mend the YAML. {_QUOTE_IT}.") from None
    flags = []
    for key, value in _without_nulls(content).items():
        if (name := key.replace("-", "_")) in options and not _suits(name, value):
            problems.messages.append(f"in --config {path}, YAML reads {key} as a list or a mapping. {_QUOTE_IT}.")
        else:
            flags.append((name, _words(name, value)))
    return flags


def from_keywords(keywords: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
    return [(name, _words(name, value)) for name, value in keywords.items() if value is not None]


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, dict) and name == "sweep":
        return [f"{key}={_swept(values)}" for key, values in value.items()]
    if isinstance(value, dict) and name in _PAIRS:
        return [f"{key}={','.join(_words(key, item))}" for key, item in value.items()]
    is_list = isinstance(value, list | tuple)
    is_nested = isinstance(value, dict) or (
        is_list and (name in DATA_OPTIONS or any(isinstance(item, dict) for item in value))
    )
    if is_nested:
        return [json.dumps(value, default=str)]
    return [str(item) for item in value] if is_list else [str(value)]


def _swept(values: Any) -> str:
    """As --sweep takes them: in JSON, where a value could hold a comma."""
    if isinstance(values, str):
        return values
    values = values if isinstance(values, list | tuple) else [values]
    return ",".join(str(each) if _PLAIN.fullmatch(str(each)) else json.dumps(each, default=str) for each in values)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item not in ("", "null", "~", [], {})}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _is_small(content: Any) -> bool:
    """Aliases share what they name, so the size is counted without expanding them."""
    waiting, room = [content], MAX_CHARACTERS
    while waiting and room >= 0:
        item = waiting.pop()
        room -= len(item)
        if not isinstance(item, str):
            waiting += [*item, *item.values()] if isinstance(item, dict) else item
    return room >= 0


def _suits(name: str, value: Any) -> bool:
    if isinstance(value, dict):
        return name in _MAPPINGS
    if isinstance(value, str) or name in DATA_OPTIONS:
        return True
    return name not in ("prompt", "system_prompt") and all(isinstance(item, str) for item in value)
