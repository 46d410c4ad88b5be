"""What a row's columns mean, told from their names or from --columns."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nibbletune.data.messages import Conversation, Message, as_text, is_turns, tool_schemas, turns
from nibbletune.data.templates import LAYOUTS
from nibbletune.errors import BadRow, UsageError
from nibbletune.options import NUMBERED_PROMPT_TYPES

# Each part of an example, and the column names that hold it, in order of preference.
_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "query", "problem"),
    "input": ("input",),
    "response": ("chosen", "output", "response", "completion", "answer", "solution"),
    "text": ("text",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "context": ("context",),
    "prompt_type": ("prompt_type",),
}
_PART_OF = {name: part for part, names in _NAMES.items() for name in names}
_WHOLE = ["text", "input", "response"]  # Alone in a row, any of these is a text to train whole.
_MODIFIERS = ("system", "history", "tools", "context", "prompt_type")
_BOOKKEEPING = re.compile(
    r"(.*[_ ])?(id|idx|index|url|source|title|date|timestamp|meta|metadata|lang|language)|unnamed.*"
)
_TRANSCRIPT = re.compile(r"\s*(### )?Human:.*Assistant:", re.DOTALL)


@dataclass(frozen=True)
class Schema:
    columns: dict[str, str]  # Part -> column.
    unused: tuple[str, ...]

    def __str__(self) -> str:
        chosen = ", ".join(f"{part}={column}" for part, column in self.columns.items())
        return chosen + (f" (unused: {', '.join(self.unused)})" if self.unused else "")


class RowParser:
    """Turns rows into conversations. With `answered` off, a row needs only its prompt."""

    def __init__(self, columns: Sequence[str], answered: bool = True) -> None:
        self.answered = answered
        self.named: dict[str, str] = {}  # Part -> column, from --columns.
        for pair in columns:
            part, _, column = (word.strip().lower() for word in pair.partition("="))
            if _PART_OF.get(part, part) not in _NAMES or "=" not in pair:
                raise UsageError(f"--columns takes PART=COLUMN pairs, not {pair!r}. The parts: {', '.join(_NAMES)}.")
            self.named[_PART_OF.get(part, part)] = column
        self.known_columns = {*_PART_OF, *self.named.values()}
        self._detected: dict[tuple[str, ...], Schema] = {}

    def parse(self, row: dict[str, Any] | BadRow) -> tuple[Schema, Conversation]:
        if isinstance(row, BadRow):
            raise row
        columns = tuple(row)
        if columns not in self._detected:
            self._detected[columns] = self._detect(columns)
        schema = self._detected[columns]
        if row.get("label") is False and schema.columns.get("response") == "completion" and not self.named:
            raise BadRow("its label is false, which in unpaired preference data marks an answer not to learn")
        conversation = self._conversation({part: row[column] for part, column in schema.columns.items()})
        asked_in = schema.columns.get("prompt", "instruction")  # Only h2ogpt's rows may leave it empty.
        if conversation.text and asked_in.strip().lower() != "instruction" and "input" not in schema.columns:
            raise BadRow(f"its {asked_in} is empty")
        return schema, conversation

    def _detect(self, columns: tuple[str, ...]) -> Schema:
        spelling = {column.strip().lower(): column for column in columns}
        listed = ", ".join(columns[:20]) or "none"
        if missing := [name for name in self.named.values() if name and name not in spelling]:
            raise BadRow(f"--columns names {missing[0]!r}, and the columns are: {listed}")
        unnamed = [name for name in spelling if name not in self.named.values()]
        found = {
            part: name for part, names in _NAMES.items() for name in reversed(names) if name in unnamed
        } | self.named
        found = {part: name for part, name in found.items() if name}  # As in `system=`, which turns a part off.

        if self.named.keys() & {"prompt", "response", "text"} and "messages" not in self.named:
            found.pop("messages", None)
        asks = found.keys() & {"prompt", "input"}
        if "messages" in found:
            has_response = found.get("response") == "chosen" or "response" in self.named
            parts = ["messages", "response"] if has_response else ["messages"]
        elif "text" in self.named:
            parts = ["text"]
        elif asks and ("response" in found or not self.answered):
            parts = ["prompt", "input", "response"]
        else:
            parts = [part for part in _WHOLE if part in found][:1]
            explained = {"rejected", *(found.get(part) for part in (*parts, *_MODIFIERS))}
            others = [name for name in spelling if name not in explained and not _BOOKKEEPING.fullmatch(name)]
            is_lone_answer = parts == ["response"] and (others or found["response"] not in ("output", "chosen"))
            if not parts or is_lone_answer or (others and self.answered):
                raise BadRow(f"cannot tell what to train on. The columns are: {listed}. {_advice(spelling, found)}")
        chosen = {part: spelling[found[part]] for part in (*parts, *_MODIFIERS) if part in found}
        return Schema(chosen, tuple(column for column in columns if column not in chosen.values()))

    def _conversation(self, parts: dict[str, Any]) -> Conversation:
        row = Conversation(tools=tool_schemas(parts.get("tools")), prompt_type=_prompt_type(parts.get("prompt_type")))
        prompt, response = parts.get("messages", parts.get("prompt")), parts.get("response")
        extra, context = as_text(parts.get("input")), as_text(parts.get("context"))
        if context and "prompt_type" not in parts and "prompt" in parts and "input" not in parts:
            extra = context  # Beside a question, as in Dolly and SQuAD, it is the passage that is asked about.
        else:
            row.context = context

        if "messages" in parts or is_turns(prompt):
            row.messages = turns(prompt)
        elif as_text(prompt) and extra:
            row.messages = [{"role": "user", "content": as_text(prompt), "input": extra}]
        elif as_text(prompt) or extra:
            row.messages = [{"role": "user", "content": as_text(prompt) or extra}]

        if is_turns(response) or is_turns([response]):
            answer = turns(response if isinstance(response, list) else [response])
            if answer[0]["role"] in ("system", "user"):  # Preference data often repeats the prompt there.
                system_turns = [turn for turn in row.messages[:1] if turn["role"] == "system"]
                row.messages = system_turns if answer[0]["role"] == "user" else []
            row.messages += answer
        elif not row.messages or (self.answered and extra and not as_text(prompt) and not as_text(response)):
            row.text = as_text(parts.get("text")) or extra or as_text(response)
            row.messages = []
            return row
        elif response is not None:
            if _TRANSCRIPT.match(row.messages[0]["content"]) and len(row.messages) == 1:
                row.prompt_type = row.prompt_type or "raw"
            row.messages.append({"role": "assistant", "content": as_text(response)})
        elif self.answered and "messages" not in parts:
            raise BadRow("the answer is null")

        row.messages = _history(parts.get("history")) + row.messages
        if (system := as_text(parts.get("system"))) and row.messages[0]["role"] != "system":
            row.messages.insert(0, {"role": "system", "content": system})
        return row


def _history(value: Any) -> list[Message]:
    if not value:
        return []
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        roles = ("user", "assistant")
        return [
            {"role": role, "content": as_text(text)} for pair in value for role, text in zip(roles, pair, strict=True)
        ]
    return turns(value)


def _prompt_type(value: Any) -> str | None:
    name = as_text(value).strip().lower()
    name = NUMBERED_PROMPT_TYPES.get(name, name)
    if name and name != "chat" and name not in LAYOUTS:
        raise BadRow(f"its prompt_type is {name!r}; the known ones are chat, {', '.join(LAYOUTS)}")
    return name or None


def _advice(spelling: dict[str, str], found: dict[str, str]) -> str:
    names = [name for name in spelling if not _BOOKKEEPING.fullmatch(name)]
    prompt = next(
        (found[part] for part in ("prompt", "input", "text") if part in found), names[0] if names else "COLUMN"
    )
    response = next((name for name in names if name != prompt), "COLUMN")
    pair, whole = shlex.quote(f"prompt={prompt},response={response}"), shlex.quote(f"text={prompt}")
    return f"Say which is which, as in --columns {pair}, or train on one column whole with --columns {whole}"
