"""Rows as conversations, whatever their layout."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from nibbletune.config.data_list import Entry
from nibbletune.config.options import NUMBERED_PROMPT_TYPES
from nibbletune.data import parts, vendors
from nibbletune.data.cells import Cells, as_passage, gather, is_within
from nibbletune.data.chat.layouts import LAYOUTS
from nibbletune.data.json_text import decoded
from nibbletune.data.messages import (
    TRANSCRIPTS_PROMPT,
    Conversation,
    Message,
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

_SETTLING_PARTS = ("input", "reasoning", "solution", "answer_index", "answer_number", "label")


class RowParser:
    """With `answered` off, a row needs only its prompt. With `compares` on, its rejected answer is read too.

    With `asks` off, an answer that may be a choice's number is taken as it stands.
    """

    def __init__(
        self,
        columns: Sequence[str],
        encoding: str | None = None,
        answered: bool = True,
        compares: bool = False,
        asks: bool = True,
    ) -> None:
        self.answered, self.columns, self.asks = answered, tuple(columns), asks and answered
        self._schemas = cache(partial(SchemaFinder, answered=answered, compares=compares))
        finder = self._schemas(self.columns)
        self.reading = Reading(finder.known_columns, encoding, wants_lines=finder.asked.named.get("text") == "text")

    def read(self, source: Source) -> Iterator[RowWithPlace]:
        return vendors.with_instances_apart(source.rows(self.reading), self.reading.known_columns)

    def fits(self, source: Source) -> bool:
        """Whether the source's first row has every column that is named."""
        _, first = next(self.read(source), ("", {}))
        present = {column.strip().lower() for column in first} if isinstance(first, dict) else set()
        return present.issuperset(self._schemas(self.columns).asked.required)

    def parse(self, row: dict[str, Any] | BadRow) -> tuple[Schema, Conversation]:
        if isinstance(row, BadRow):
            raise row
        entry = row.entry if isinstance(row, ListedRow) else None
        row = vendors.flattened(row)
        schema = self._schemas(self._columns_of(entry, row)).of(row)
        cells = gather(row, schema, self.asks)
        if entry and entry.prompt_type:
            cells.setdefault("prompt_type", entry.prompt_type)
        conversation = self._conversation(cells)
        asked_in = schema.columns.get("prompt", "instruction")  # Only h2ogpt's rows may leave it empty.
        if conversation.text and asked_in.strip().lower() != "instruction" and "input" not in schema.columns:
            raise BadRow(f"its {asked_in} is empty")
        label = as_text(cells.get("label")).strip().lower()
        conversation.is_bad_answer = is_false(label) if schema.label_is_verdict else label == "false"
        conversation.label = label if "label" in cells else None
        if "rejected" in cells and (as_text(cells["rejected"]) or not label):
            conversation.rejected = self._rejected(cells, conversation)
        return schema, conversation

    def _columns_of(self, entry: Entry | None, row: dict[str, Any]) -> tuple[str, ...]:
        """A listed data set may have its own. The flag can still settle what those leave open."""
        if not entry or not entry.columns:
            return self.columns
        present = {"", *(column.strip().lower() for column in row)}
        pairs = list(entry.columns)
        for pair in self.columns:
            part, _, column = pair.lower().partition("=")
            if pair not in pairs and (part == "unused" or (part in _SETTLING_PARTS and column in present)):
                pairs.append(pair)
        return tuple(pairs)

    def _rejected(self, cells: Cells, chosen: Conversation) -> Conversation:
        answer, asked = cells["rejected"], chosen.messages[: after_last_question(chosen.messages)]
        if not as_text(answer):
            return replace(chosen, messages=[*asked, {"role": "assistant", "content": ""}])
        row = self._conversation({part: cell for part, cell in cells.items() if part != "text"} | {"response": answer})
        # ms-swift's `messages` end in the chosen answer, and the rejected one takes its place.
        if "response" not in cells and row.answer_turns:
            row.messages = asked + row.messages[-row.answer_turns :]
        return row

    def _conversation(self, cells: Cells) -> Conversation:
        prompt, response, extra = _asked_and_answered(cells)
        has_turns = "messages" in cells or is_turns(prompt)
        context = as_passage(cells.get("context"))
        # Beside a question, as in Dolly and SQuAD, it is the passage that is asked about.
        is_passage = "prompt" in cells and not has_turns and not cells.keys() & {"prompt_type", "input"}
        attached = [text for text in cells["attached"] if not is_within(text, as_text(prompt))]
        extra = "\n\n".join(filter(None, [*attached, extra, context if is_passage else "", cells["choices"]]))
        row = Conversation(
            messages=_with_input(turns(prompt), extra) if has_turns else _question(as_text(prompt), extra),
            tools=tool_schemas(cells.get("tools")),
            context="" if is_passage else context,
            prompt_type=_prompt_type(cells.get("prompt_type")),
            variables=template_variables(cells.get("chat_template_kwargs")),
            has_plain_prompt=not has_turns,
        )

        if is_turns(response) or is_turns([response]):
            _add_answer_turns(row, turns(response if isinstance(response, list) else [response]), extra)
        elif not row.messages or (self.answered and extra and not as_text(prompt) and not as_text(response)):
            return replace(row, messages=[], text=as_text(cells.get("text")) or extra or as_text(response))
        elif response is not None:
            if TRANSCRIPTS_PROMPT.match(row.messages[0]["content"]) and len(row.messages) == 1:
                row.prompt_type = row.prompt_type or "raw"
            row.messages.append({"role": "assistant", "content": as_text(response)})
            row.answer_turns = 1
        elif self.answered and "messages" not in cells:
            raise BadRow("the answer is null")

        reasoning = as_passage(cells.get("reasoning"))
        if reasoning.strip() and row.messages[-1]["role"] == "assistant":
            row.messages[-1] = {"reasoning_content": reasoning} | row.messages[-1]
        row.messages = _history(cells.get("history")) + row.messages
        if (system := parts.read(cells.get("system")).text) and row.messages[0]["role"] != "system":
            row.messages.insert(0, {"role": "system", "content": system})
        return row


def _question(prompt: str, extra: str) -> list[Message]:
    if prompt and extra:
        return [{"role": "user", "content": prompt, "input": extra}]
    return [{"role": "user", "content": prompt or extra}] if prompt or extra else []


def _with_input(messages: list[Message], extra: str) -> list[Message]:
    """It goes with the last question, unless the turns have it already."""
    last = after_last_question(messages) - 1
    if extra and last >= 0 and not any(extra.strip() in turn["content"] for turn in messages):
        messages[last] = messages[last] | {"input": extra}
    return messages


def _add_answer_turns(row: Conversation, answer: list[Message], extra: str) -> None:
    if answer[0]["role"] in ("system", "user"):  # Preference data often repeats the prompt there.
        system_turns = [turn for turn in row.messages[:1] if turn["role"] == "system" and answer[0]["role"] == "user"]
        row.messages = system_turns + _with_input(answer, extra)
    else:
        row.messages += answer
        row.answer_turns = len(answer)


def _asked_and_answered(cells: Cells) -> tuple[Any, Any, str]:
    """The prompt, the response and the input. Turns that are stored as text, as in a table's cell, are turns again."""
    prompt, response, extra = cells.get("messages", cells.get("prompt")), cells.get("response"), cells.get("input")
    if prompt is None and stored_turns(extra):
        prompt, extra = extra, None
    if parts.is_prompt_in_parts(prompt) and not is_turns(prompt):
        prompt, response = parts.read(prompt).text, response and parts.read(response).text
    # A conversation may also be what the model is asked about, or asked to write. Then it stays text.
    asked, answered = stored_turns(prompt), stored_turns(response)
    if asked and (answered or turns(asked)[-1]["role"] != "assistant"):
        prompt = asked
    if answered:
        first = next((turn for turn in turns(answered) if turn["role"] != "system"), {})
        repeats_prompt = any(turn["role"] == "user" and turn["content"] == prompt for turn in turns(answered))
        if asked or not as_text(prompt) or first.get("role") == "assistant" or repeats_prompt:
            response = answered
    return prompt, response, as_text(extra)


def _history(value: Any) -> list[Message]:
    if not (value := decoded(value, "the history") if as_text(value) else None):
        return []
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = [{"user": as_text(question), "assistant": as_text(answer)} for question, answer in value]
    return turns(value)


def _prompt_type(value: Any) -> str | None:
    name = as_text(value).strip().lower()
    name = NUMBERED_PROMPT_TYPES.get(name, name)
    if name and name != "chat" and name not in LAYOUTS:
        raise BadRow(f"its prompt_type is {name!r}; the known ones are chat, {', '.join(LAYOUTS)}")
    return name or None
