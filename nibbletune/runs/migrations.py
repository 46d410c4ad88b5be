"""Stored JSON, brought to today's format as it is read. No other code looks at a format's version.

Version 1 has two forms. The earlier one lacks `template_date` and much else.
"""

import datetime
from dataclasses import fields
from pathlib import Path
from typing import Any

from nibbletune.io import files
from nibbletune.runs.record import FORMAT_VERSION, Conventions

Json = dict[str, Any]

# Version 1 turned rows with these features into other tokens. `train/misread_rows.py` finds them in a run's data.
_MISREAD = (
    *("quotes_tokens", "verbatim", "ends_in_stop", "empty_turns", "further_columns", "reasoning", "tools"),
    *("workbook", "read_with_notices", "added_heading_or_tokens"),
)
_MISREAD_BY_THE_EARLIER_FORM = (
    *("elaborate_template", "trimmed", "rewritten", "completed"),
    *("untrained_turns", "bad_answer", "too_long"),
)


def run_record(stored: Json, folder: Path) -> Json:
    """A run's or a checkpoint's run.json."""
    record = stored if stored["format_version"] == FORMAT_VERSION else _from_version_1(stored, folder)
    if "picture_rows" in record:
        return record
    return record | {"conventions": record.get("conventions", {}) | {"reads_pictures": False}}


def _from_version_1(stored: Json, folder: Path) -> Json:
    record: Json = {"quantizes_experts": False, "thinking_rows": 1, "reasoning_rows": 0}
    if any(key.startswith("text_config.") for key in stored.get("base_config", ())):
        record["auto_class"] = "AutoModelForImageTextToText"
    record |= _with_prompt_format(stored, folder)

    options = stored["options"]
    if options.get("lora_weights"):  # The options do not name the tokens that came with that adapter.
        record["added_tokens"] = _unframed_tokens(folder)
    else:
        record["added_tokens"] = options.get("special_tokens", [])

    is_earlier_form = "template_date" not in stored
    record["misread_features"] = [*_MISREAD, *_MISREAD_BY_THE_EARLIER_FORM] if is_earlier_form else _MISREAD
    return record


def export_record(stored: Json, folder: Path) -> Json:
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    return _with_prompt_format(stored, folder) | {"added_tokens": _unframed_tokens(folder)}


def checkpoint_state(stored: Json, batch_size: int) -> Json:
    """state.json, which has no version of its own. At first it held the steps' lines too, and counted no examples."""
    state = {"timed_examples": (stored["step"] - 1) * batch_size} | stored
    state["history"] = [line for line in stored["history"] if "loss" not in line]
    state["logged_steps"] = [line for line in stored["history"] if "loss" in line]
    return state


def start_time(folder: Path) -> float:
    """When the run of this folder or checkpoint began, which is when it wrote its tokenizer."""
    tokenizers = [home / "tokenizer_config.json" for home in (folder, folder.parent)]
    return min((path.stat().st_mtime for path in tokenizers if path.exists()), default=0.0)


def _with_prompt_format(stored: Json, folder: Path) -> Json:
    first_day = datetime.date.fromtimestamp(start_time(folder))
    record = {"template_variables": {}, "template_date": str(first_day)} | stored
    record["format_version"] = FORMAT_VERSION
    record["conventions"] = {item.name: False for item in fields(Conventions) if item.type is bool}
    return record


def _unframed_tokens(folder: Path) -> list[str]:
    """The special tokens that neither the template nor the tokenizer's settings use, and so may be the user's own."""
    if not (folder / "tokenizer.json").is_file() or not (folder / "tokenizer_config.json").is_file():
        return []
    settings = files.read_json(folder / "tokenizer_config.json")
    uses = [str(value) for key, value in settings.items() if key.endswith(("_token", "chat_template"))]
    uses += [path.read_text(encoding="utf-8") for path in folder.glob("*.jinja")]
    added = files.read_json(folder / "tokenizer.json")["added_tokens"]
    special = [token["content"] for token in added if token["special"]]
    return [token for token in special if not any(token in use for use in uses)]
