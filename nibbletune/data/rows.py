"""Rows as conversations, whatever their layout."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from nibbletune.config.data_list import Entry
from nibbletune.config.options import NUMBERED_PROMPT_TYPES
from nibbletune.data import parts, pictures, vendors
from nibbletune.data.cells import Cells, as_passage, gather, is_within
from nibbletune.data.chat.layouts import LAYOUTS
from nibbletune.data.columns import COLUMNS_FLAG
from nibbletune.data.groups import RowKind
from nibbletune.data.json_text import decoded
from nibbletune.data.messages import (
    TRANSCRIPTS_PROMPT,
    Conversation,
    Message,
    UnknownRole,
    after_last_question,
    is_false,
    is_turns,
    stored_turns,
    template_variables,
    turns,
)
from nibbletune.data.parts import as_text
from nibbletune.data.readers.sources import ListedRow, Source
from nibbletune.data.readers.text import Reading, RowWithPlace
from nibbletune.data.schema import Schema, SchemaFinder
from nibbletune.data.tool_use import tool_schemas
from nibbletune.io.errors import BadRow

# What a message about an unclear column may ask the user to name, beside `unused`.
_SETTLING_PARTS = ("input", "reasoning", "solution", "answer_index", "answer_number", "label")


class RowParser:
    """Reads a source's rows, and makes a `Conversation` of each.

    `kind` says what a row must have. With None, any row will do that can be asked.
    With `asks` off, an answer that may be a choice's number is taken as it stands.
    `flag` is the one that gave `columns`, for messages.
    """

    def __init__(
        self,
        columns: Sequence[str],
        encoding: str | None = None,
        kind: RowKind | None = RowKind.ANSWER,
        asks: bool = True,
        flag: str = COLUMNS_FLAG,
    ) -> None:
        self.columns = tuple(columns)
        self.holds_prompts = kind is not None and kind.is_prompt
        self.answered = kind is not None and not kind.is_prompt
        self.asks = asks and self.answered
        self.flag = flag
        # Each of several listed data sets may have its own --columns, and so its own finder.
        self._finder_for = cache(partial(SchemaFinder, kind=kind, flag=flag))
        finder = self._finder_for(self.columns)
        self.reading = Reading(finder.known_columns, encoding, wants_lines=finder.asked.named.get("text") == "text")

    def read(self, source: Source) -> Iterator[RowWithPlace]:
        return vendors.with_instances_apart(source.rows(self.reading), self.reading.known_columns)

    def fits(self, source: Source) -> bool:
        """Whether the source's first row has every column that is named."""
        _, first = next(self.read(source), ("", {}))
        present = {column.strip().lower() for column in first} if isinstance(first, dict) else set()
        return present.issuperset(self._finder_for(self.columns).asked.required)

    def parse(self, row: dict[str, Any] | BadRow) -> tuple[Schema, Conversation]:
        """What the row's columns mean, and its conversation. A reader gives a `BadRow` for one that it cannot read."""
        if isinstance(row, BadRow):
            raise row
        entry = row.entry if isinstance(row, ListedRow) else None
        row = vendors.flattened(row)
        schema = self._finder_for(self._columns_of(entry, row)).of(row)
        try:
            cells = gather(row, schema, self.asks)
            if entry and entry.prompt_type:
                cells.setdefault("prompt_type", entry.prompt_type)
            return schema, self._labelled_conversation(cells, schema)
        except UnknownRole as fault:
            raise BadRow(fault.with_advice(self.flag)) from None

    def _columns_of(self, entry: Entry | None, row: dict[str, Any]) -> tuple[str, ...]:
        """The --columns pairs for a row. A listed data set may have its own; the flag settles what those leave open."""
        if not entry or not entry.columns:
            return self.columns
        present = {"", *(column.strip().lower() for column in row)}
        pairs = list(entry.columns)
        for pair in self.columns:
            part, _, column = pair.lower().partition("=")
            settles_a_doubt = part == "unused" or (part in _SETTLING_PARTS and column in present)
            if settles_a_doubt and pair not in pairs:
                pairs.append(pair)
        return tuple(pairs)

    def _labelled_conversation(self, cells: Cells, schema: Schema) -> Conversation:
        """The conversation, with its label and its rejected side if it has them."""
        row = self._conversation(cells)
        prompt_column = schema.columns.get("prompt", "instruction")  # Only h2ogpt's rows may leave it empty.
        if row.text and prompt_column.strip().lower() != "instruction" and "input" not in schema.columns:
            raise BadRow(f"its {prompt_column} is empty")
        row = pictures.placed(row, cells["pictures"])
        label = as_text(cells.get("label")).strip().lower()
        row.is_bad_answer = is_false(label) if schema.label_is_verdict else label == "false"
        row.label = label if "label" in cells else None
        if "rejected" in cells and (as_text(cells["rejected"]) or not label):
            row.rejected = self._rejected(cells, row)
        return row

    def _rejected(self, cells: Cells, chosen: Conversation) -> Conversation:
        """The conversation with the rejected answer in place of the chosen one."""
        answer = cells["rejected"]
        prompt_turns = chosen.messages[: after_last_question(chosen.messages)]
        if not as_text(answer):
            return replace(chosen, messages=[*prompt_turns, {"role": "assistant", "content": ""}])
        row = self._conversation({part: cell for part, cell in cells.items() if part != "text"} | {"response": answer})
        row = pictures.placed(row, cells["pictures"])
        # ms-swift's `messages` end in the chosen answer, and the rejected one takes its place.
        if "response" not in cells and row.answer_turns:
            row.messages = prompt_turns + row.messages[-row.answer_turns :]
        return row

    def _conversation(self, cells: Cells) -> Conversation:
        prompt, response, input_text = _prompt_response_and_input(cells)
        has_turns = "messages" in cells or is_turns(prompt)
        context = as_passage(cells.get("context"))
        passage = ""
        # Beside a question, as in Dolly and SQuAD, the context is the passage that is asked about.
        if "prompt" in cells and not has_turns and not cells.keys() & {"prompt_type", "input"}:
            passage = context
            context = ""
        attached = [text for text in cells["attached"] if not is_within(text, as_text(prompt))]
        input_text = "\n\n".join(text for text in (*attached, input_text, passage, cells["choices"]) if text)
        row = Conversation(
            messages=_with_input(turns(prompt), input_text) if has_turns else _question(as_text(prompt), input_text),
            tools=tool_schemas(cells.get("tools")),
            context=context,
            prompt_type=_prompt_type(cells.get("prompt_type")),
            variables=template_variables(cells.get("chat_template_kwargs")),
            has_plain_prompt=not has_turns,
        )

        if self.holds_prompts and "messages" not in cells and row.messages and row.messages[-1]["role"] == "assistant":
            raise BadRow("its prompt ends in an answer, and the model cannot go on from a part of one")
        if is_turns(response) or is_turns([response]):
            _add_answer_turns(row, turns(response if isinstance(response, list) else [response]), input_text)
        elif not row.messages or (self.answered and input_text and not as_text(prompt) and not as_text(response)):
            # It has only one text, which is trained whole.
            return replace(row, messages=[], text=as_text(cells.get("text")) or input_text or as_text(response))
        elif response is not None:
            _add_answer_text(row, response)
        elif self.answered and "messages" not in cells:
            raise BadRow("the answer is null")
        _add_reasoning_history_and_system(row, cells)
        return row


def _prompt_response_and_input(cells: Cells) -> tuple[Any, Any, str]:
    """Those three cells. Turns that are stored as text, as in a table's cell, are turns again."""
    prompt = cells.get("messages", cells.get("prompt"))
    response = cells.get("response")
    input_cell = cells.get("input")
    if prompt is None and stored_turns(input_cell):
        prompt = input_cell
        input_cell = None
    if parts.is_prompt_in_parts(prompt) and not is_turns(prompt):
        prompt = parts.read(prompt).text
        if response:
            response = parts.read(response).text

    # A conversation may also be what the model is asked about, or asked to write. Then it stays text.
    prompt_turns = stored_turns(prompt)
    response_turns = stored_turns(response)
    if prompt_turns and (response_turns or turns(prompt_turns)[-1]["role"] != "assistant"):
        prompt = prompt_turns
    if response_turns:
        is_reply = _replies_to(prompt, turns(response_turns))
        if prompt_turns or not as_text(prompt) or is_reply:
            response = response_turns
    return prompt, response, as_text(input_cell)


def _replies_to(prompt: Any, messages: list[Message]) -> bool:
    """Whether the turns begin with an answer, or repeat the prompt."""
    roles = [turn["role"] for turn in messages if turn["role"] != "system"]
    repeats_prompt = any(turn["role"] == "user" and turn["content"] == prompt for turn in messages)
    return roles[:1] == ["assistant"] or repeats_prompt


def _question(prompt: str, input_text: str) -> list[Message]:
    """A user's turn, or none if both texts are empty."""
    if prompt and input_text:
        return [{"role": "user", "content": prompt, "input": input_text}]
    if prompt or input_text:
        return [{"role": "user", "content": prompt or input_text}]
    return []


def _with_input(messages: list[Message], input_text: str) -> list[Message]:
    """The turns, with the input in the last question, unless they have it already."""
    last = after_last_question(messages) - 1
    if input_text and last >= 0 and not any(input_text.strip() in turn["content"] for turn in messages):
        messages[last] = messages[last] | {"input": input_text}
    return messages


def _add_answer_turns(row: Conversation, answer: list[Message], input_text: str) -> None:
    first_role = answer[0]["role"]
    if first_role in ("system", "user"):  # Preference data often repeats the prompt there.
        system_turns = [turn for turn in row.messages[:1] if turn["role"] == "system" and first_role == "user"]
        row.messages = system_turns + _with_input(answer, input_text)
    else:
        row.messages += answer
        row.answer_turns = len(answer)


def _add_answer_text(row: Conversation, response: Any) -> None:
    if TRANSCRIPTS_PROMPT.match(row.messages[0]["content"]) and len(row.messages) == 1:
        row.prompt_type = row.prompt_type or "raw"  # "Human: ... Assistant:" is laid out already.
    row.messages.append({"role": "assistant", "content": as_text(response)})
    row.answer_turns = 1


def _add_reasoning_history_and_system(row: Conversation, cells: Cells) -> None:
    reasoning = as_passage(cells.get("reasoning"))
    if reasoning.strip() and row.messages[-1]["role"] == "assistant":
        row.messages[-1] = {"reasoning_content": reasoning} | row.messages[-1]
    row.messages = _history(cells.get("history")) + row.messages
    system = parts.read(cells.get("system")).text
    if system and row.messages[0]["role"] != "system":
        row.messages.insert(0, {"role": "system", "content": system})


def _history(cell: Any) -> list[Message]:
    """Earlier turns, which may be written as pairs of a question and its answer."""
    history = decoded(cell, "the history") if as_text(cell) else None
    if not history:
        return []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [{"user": as_text(question), "assistant": as_text(answer)} for question, answer in history]
    return turns(history)


def _prompt_type(value: Any) -> str | None:
    name = as_text(value).strip().lower()
    name = NUMBERED_PROMPT_TYPES.get(name, name)
    if name and name != "chat" and name not in LAYOUTS:
        raise BadRow(f"its prompt_type is {name!r}; the known ones are chat, {', '.join(LAYOUTS)}")
    return name or None
