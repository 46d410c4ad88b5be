"""What happened to a source's rows while they were tokenized. It is cached with the tokens; `summary.py` tells it."""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from nibbletune.data import requests
from nibbletune.data.chat import reasoning
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.groups import Group
from nibbletune.data.messages import Conversation
from nibbletune.data.notes import Note
from nibbletune.data.schema import Schema

_MOST_BAD_ROWS = 3
_MOST_SETTINGS = 256
_MOST_COLUMNS = 1000


@dataclass
class RowStats:
    """Counts of one source's rows, and a few samples of them."""

    counts: Counter[str] = field(default_factory=Counter)  # The rows with each `Note`.
    schemas: Counter[str] = field(default_factory=Counter)
    prompt_types: Counter[str] = field(default_factory=Counter)
    variables: Counter[str] = field(default_factory=Counter)  # The template's, as JSON of a name and a value.
    columns: Counter[str] = field(default_factory=Counter)  # Only where functions will ask for them, like the next.
    unused_columns: Counter[str] = field(default_factory=Counter)
    bad_rows: list[str] = field(default_factory=list)  # The first few.
    notices: list[str] = field(default_factory=list)  # From reading the files.
    largest_id: int = 0
    requests: list[dict[str, Any]] = field(default_factory=list)  # A few rows' prompts.

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "RowStats":
        counters: dict[str, Any] = {name: Counter(value) for name, value in saved.items() if isinstance(value, dict)}
        return cls(**saved | counters)

    def count_row(self, row: Conversation, schema: Schema, notes: set[str], chat: ChatFormat) -> None:
        self.counts.update(notes)
        if Note.NO_ANSWER in notes or Note.BAD_ANSWER in notes:
            return
        is_text = row.text is not None
        is_whole = is_text or row.is_verbatim
        self.schemas[f"{schema.description}, trained whole" if is_text else schema.description] += 1
        self.prompt_types[_prompt_type(row, chat)] += 1
        self.counts[Note.WHOLE] += is_whole
        self.counts[Note.VERBATIM] += row.is_verbatim
        self.counts[Note.FURTHER_COLUMNS] += bool(schema.inputs or schema.choices or "solution" in schema.columns)
        self.counts[Note.PICTURES] += row.has_pictures
        self.counts[Note.TOOLS] += row.uses_tools
        self.counts[Note.UNUSUAL_TOOLS] += requests.has_unusual_tools(row)
        self.counts[Note.REASONING] += reasoning.is_in(row.messages)
        self.counts[Note.SYSTEM] += any(turn["role"] == "system" for turn in row.messages)
        if not is_whole:
            self._count_variables(chat.renderer_of(row).variables_of(row))

    def count_columns(self, names: Collection[str], schema: Schema) -> None:
        if len(self.columns) < _MOST_COLUMNS:
            self.columns.update(list(names))
            self.unused_columns.update(name for name in names if name in schema.unused)

    def count_bad_row(self, description: str) -> None:
        self.counts[Note.BAD] += 1
        if len(self.bad_rows) < _MOST_BAD_ROWS:
            self.bad_rows.append(description)

    def sample_request(self, row: Conversation, number: int, group: Group, notes: set[str], chat: ChatFormat) -> None:
        """Keep the row's prompt for the export to try, if it is short and of a kind that is still wanted."""
        is_short = Note.CUT not in notes and group.token_count <= requests.MOST_TOKENS
        if is_short and requests.is_wanted(row, self.requests):
            variables = chat.renderer_of(row).variables_of(row)
            self.requests.append(asdict(requests.Request.of(row, variables, f"row {number + 1}")))

    def why_empty(self, cutoff_len: int | None, columns_flag: str) -> str:
        """Why the source gave no example, and what to do about it."""
        if self.counts[Note.TOO_LONG]:
            remedy = "Raise --cutoff_len and any other length limit"
            if self.counts[Note.PICTURES]:
                remedy += ", or lower --max_pixels"
            return f"no row's answer fits into {cutoff_len} tokens. {remedy}"
        if self.bad_rows:
            return f"no row could be used. The first: {self.bad_rows[0]}"
        if self.counts[Note.BAD_ANSWER]:
            return "its answers are all labelled as bad. Add good ones"
        if self.counts[Note.EQUAL]:
            return f"each row's chosen and rejected answers are equal. Check {columns_flag}"
        if self.counts[Note.READ]:
            return f"no row has an answer. Check {columns_flag}"
        return "it has no rows. Check the file"

    def _count_variables(self, variables: dict[str, Any]) -> None:
        for name, value in variables.items():
            setting = json.dumps([name, None if isinstance(value, list | dict) else value])
            if setting in self.variables or len(self.variables) < _MOST_SETTINGS:
                self.variables[setting] += 1


def _prompt_type(row: Conversation, chat: ChatFormat) -> str:
    """How a model that has learnt this row is to be prompted."""
    if row.is_verbatim:
        text = row.text or "".join(turn["content"] for turn in row.messages[:2])
        if chat.framing.is_chat(text):
            return chat.settings.prompt_type
    if row.text is not None:
        return "raw"
    return row.prompt_type or chat.settings.prompt_type
