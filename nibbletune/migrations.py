"""Stored records, brought to today's format as they are read. No other code knows that there were other formats.

Version 1 has two forms. The earlier one, of commit 1d09c7d, lacks `template_date` and much else.
"""

import datetime
from pathlib import Path
from typing import Any

from nibbletune import files

FORMAT_VERSION = 2

Record = dict[str, Any]

# Rows with these features were turned into other tokens. `Data.features` has the names.
_MISREAD = (
    *("quotes_tokens", "verbatim", "ends_in_stop", "empty_turns", "further_columns", "reasoning", "tools"),
    *("workbook", "read_with_notices", "added_heading_or_tokens"),
)
_MISREAD_AT_FIRST = (
    *("elaborate_template", "trimmed", "rewritten", "completed"),
    *("untrained_turns", "bad_answer", "too_long"),
)
_CONVENTIONS = ("follows_tokenizer_json", "splits_by_prompt", "limits_by_sample", "asks_about_rows")


def run_record(record: Record, folder: Path) -> Record:
    """A run's or a checkpoint's run.json."""
    if record["format_version"] == FORMAT_VERSION:
        return record
    options = record["options"]
    is_first_form = "template_date" not in record
    lacking: Record = {"quantizes_experts": False, "thinking_rows": 1, "reasoning_rows": 0}
    if any(key.startswith("text_config.") for key in record.get("base_config", ())):
        lacking["auto_class"] = "AutoModelForImageTextToText"
    return (
        lacking
        | _common(record, folder)
        | {
            # The options do not name the tokens that came with the adapter that the run started from.
            "added_tokens": _unframed_tokens(folder)
            if options.get("lora_weights")
            else options.get("special_tokens", []),
            "misread_features": [*_MISREAD, *(_MISREAD_AT_FIRST if is_first_form else ())],
        }
    )


def export_record(record: Record, folder: Path) -> Record:
    if record["format_version"] == FORMAT_VERSION:
        return record
    return _common(record, folder) | {"added_tokens": _unframed_tokens(folder)}


def checkpoint_state(state: Record, record: Record) -> Record:
    """state.json, which has no version of its own. At first it held the steps' lines, and counted no examples."""
    lacking = {"timed_examples": (state["step"] - 1) * record["options"]["batch_size"]}
    steps = [line for line in state["history"] if "loss" in line]
    scores = [line for line in state["history"] if "loss" not in line]
    return lacking | state | {"history": scores, "logged_steps": steps}


def _common(record: Record, folder: Path) -> Record:
    tokenizers = [path for home in (folder, folder.parent) if (path := home / "tokenizer_config.json").exists()]
    began = min((path.stat().st_mtime for path in tokenizers), default=0)
    lacking = {"template_variables": {}, "template_date": str(datetime.date.fromtimestamp(began))}
    return lacking | record | {"format_version": FORMAT_VERSION, "conventions": dict.fromkeys(_CONVENTIONS, False)}


def _unframed_tokens(folder: Path) -> list[str]:
    """The special tokens that neither the template nor the tokenizer's settings use, and so may be the user's own."""
    if not (folder / "tokenizer.json").is_file() or not (folder / "tokenizer_config.json").is_file():
        return []
    settings = files.read_json(folder / "tokenizer_config.json")
    uses = [str(value) for key, value in settings.items() if key.endswith(("_token", "chat_template"))]
    uses += [path.read_text(encoding="utf-8") for path in folder.glob("*.jinja")]
    tokens = [
        token["content"] for token in files.read_json(folder / "tokenizer.json")["added_tokens"] if token["special"]
    ]
    return [token for token in tokens if not any(token in use for use in uses)]
