"""A row's cells, by the part of an example that each is. Parts that take several columns are put together here."""

import re
from typing import Any

from nibbletune.data import choices, columns
from nibbletune.data.json_text import decoded
from nibbletune.data.messages import is_turns, stored_turns, turns
from nibbletune.data.parts import NO_MEDIA, Unreadable, as_text, has_media
from nibbletune.data.schema import Schema
from nibbletune.io.errors import BadRow, UnclearColumn

Cells = dict[str, Any]


def gather(row: dict[str, Any], schema: Schema, asks: bool) -> Cells:
    """Beside the schema's own parts, `attached` lists further texts for the prompt, and `choices` is their lines."""
    _refuse_what_is_no_text(row, schema)
    cells = {part: row[column] for part, column in schema.columns.items()}
    if schema.asked.roles:
        cells = _in_our_roles(cells, schema)
    if context := stored_turns(cells.get("context")):
        del cells["context"]
        earlier = "history" if cells.keys() & {"messages", "prompt", "input"} else "prompt"
        cells.setdefault(earlier, context)
    if "messages" in cells:
        cells = _with_last_turns(cells, schema)

    lines = choices.read({column: row[column] for column in schema.choices})
    if "response" in cells:
        cells["response"] = _answer(cells, lines, schema, asks)
    cells["attached"] = [as_passage(row[column]) for column in schema.inputs]
    cells["choices"] = "\n".join(lines)
    return cells


def as_passage(cell: Any) -> str:
    is_several = isinstance(cell, list) and all(isinstance(item, str) for item in cell)
    return "\n\n".join(cell) if is_several else as_text(cell)


def is_within(text: str, other: str) -> bool:
    """As whole words."""
    text = text.strip()
    return text in other and bool(re.search(rf"(?<!\w)(?<!\d[.,]){re.escape(text)}(?!\w|[.,]\d)", other))


def _refuse_what_is_no_text(row: dict[str, Any], schema: Schema) -> None:
    if media := [column for column in schema.media if has_media(row[column])]:
        raise BadRow(f"it has {media[0]}, {NO_MEDIA}. If the text stands alone, pass --columns media=")
    for column in (*schema.columns.values(), *schema.inputs, *schema.choices):
        if isinstance(row[column], Unreadable):
            raise BadRow(f"its {column} holds {row[column]}")
    for column in filter(None, map(schema.columns.get, ("response", "rejected"))):
        is_side = "rejected" in schema.columns or column.strip().lower() in columns.CHOSEN
        if is_side and isinstance(row[column], list) and any(isinstance(item, str) for item in row[column]):
            side = "rejected" if column == schema.columns.get("rejected") else "chosen"
            raise BadRow(f"it has a list of {side} answers. Give each a row of its own")


def _in_our_roles(cells: Cells, schema: Schema) -> Cells:
    if isinstance(cells.get("messages"), str):
        cells = cells | {"messages": decoded(cells["messages"], "the conversation")}
    with_turns = cells.keys() & {"messages", "prompt", "response", "rejected", "history", "context"}
    renamed = {part: schema.asked.roles.renamed(cells[part]) for part in with_turns}
    return cells | {
        part: own for part, own in renamed.items() if part == "messages" or is_turns(own) or is_turns([own])
    }


def _with_last_turns(cells: Cells, schema: Schema) -> Cells:
    """Beside `messages`, a prompt and a response may be the next turns, or only repeat some of them."""
    if not cells.keys() & {"prompt", "response"}:
        return cells
    cells, messages = dict(cells), turns(cells["messages"])
    prompt, response = cells.pop("prompt", None), cells.get("response")
    is_new = isinstance(prompt, str) and not any(prompt.strip() in turn["content"] for turn in messages)
    if is_new and as_text(response) and (not messages or messages[-1]["role"] in ("system", "assistant")):
        return cells | {"messages": [*messages, {"role": "user", "content": prompt}]}
    if not messages or messages[-1]["role"] != "assistant" or response is None:
        return cells

    answer = turns(response) if is_turns(response) else [{"role": "assistant", "content": response}]
    name = schema.columns["response"].strip().lower()
    if response and messages[-1:] == answer:
        cells["messages"] = messages[:-1]
    elif name not in (*columns.CHOSEN, *columns.ANSWER_TURNS) and "response" not in schema.asked.named:
        del cells["response"]  # It may be the gist of the last turn. If it is more, the row is asked about.
    return cells


def _answer(cells: Cells, lines: list[str], schema: Schema, asks: bool) -> Any:
    answer, column = cells["response"], schema.columns["response"]
    if column.strip().lower() == "answers":
        answer = _first_answer(answer)
    if "answer_index" in cells or "answer_number" in cells:
        answer = choices.pointed_at(answer, lines, first=int("answer_number" in cells))
    elif asks and "response" not in schema.asked.named and choices.may_be_index(answer, lines):
        flag = schema.asked.flag_with
        raise UnclearColumn(
            f"its {column}, {as_text(answer)}, may be the number of a choice. Pass {flag(f'answer_index={column}')} if "
            f"the first is 0, {flag(f'answer_number={column}')} if it is 1, or {flag(f'response={column}')} to train "
            "the number itself"
        )
    if solution := as_passage(cells.get("solution")).strip():
        is_stated = is_within(as_text(answer), solution.rpartition("\n")[2])
        return solution if is_stated or not as_text(answer) else f"{solution}\n\n{as_text(answer)}"
    return answer


def _first_answer(answers: Any) -> Any:
    """SQuAD lists each annotator's span of the passage. Other lists may be one answer in several parts."""
    if isinstance(answers, str) and answers.lstrip().startswith(("[", "{")):
        answers = decoded(answers, "its column of answers")
    if isinstance(answers, dict) and isinstance(answers.get("text"), list):
        return next(iter(answers["text"]), "")
    if not isinstance(answers, list):
        return answers
    if all(isinstance(answer, dict) and answer.keys() >= {"text", "answer_start"} for answer in answers):
        return answers[0]["text"] if answers else ""
    if any(answer != answers[0] for answer in answers):
        raise BadRow("it has a list of answers. Give each a row of its own, or join them into one text")
    return answers[0]
