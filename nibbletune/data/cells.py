"""A row's cells, by the part of an example that each is. Parts that take several columns are put together here."""

import re
from typing import Any

from nibbletune.data import choices, columns
from nibbletune.data.json_text import decoded
from nibbletune.data.messages import is_turns, stored_turns, turns
from nibbletune.data.parts import NO_MEDIA, Unreadable, as_text, has_media, pictures_in
from nibbletune.data.schema import Schema
from nibbletune.io.errors import BadRow, UnclearColumn
from nibbletune.pictures import marks

Cells = dict[str, Any]

_PARTS_WITH_TURNS = {"messages", "prompt", "response", "rejected", "history", "context"}


def gather(row: dict[str, Any], schema: Schema, asks: bool) -> Cells:
    """The row's cells, by part.

    Beside the schema's own parts, `attached` lists further texts for the prompt, `choices` is their lines, and
    `pictures` has the references in its columns of those.
    """
    _refuse_non_text(row, schema)
    _refuse_lists_of_answers(row, schema)
    cells = {part: row[column] for part, column in schema.columns.items()}
    if schema.asked.roles:
        cells = _in_our_roles(cells, schema)
    context_turns = stored_turns(cells.get("context"))
    if context_turns:
        del cells["context"]
        has_prompt = cells.keys() & {"messages", "prompt", "input"}
        cells.setdefault("history" if has_prompt else "prompt", context_turns)
    if "messages" in cells:
        cells = _with_last_turns(cells, schema)

    choice_lines = choices.read({column: row[column] for column in schema.choices})
    if "response" in cells:
        answer = _answer(cells, choice_lines, schema, asks)
        cells["response"] = _with_solution(answer, cells.get("solution"))
    cells["attached"] = [as_passage(row[column]) for column in schema.inputs]
    cells["choices"] = "\n".join(choice_lines)
    cells["pictures"] = [picture for column in schema.pictures for picture in pictures_in(row[column])]
    if cells["pictures"] and not schema.has_prompt and "text" not in cells:
        _refuse_as_caption(cells.get("response"))
        cells["prompt"] = marks.TAG * len(cells["pictures"])
    return cells


def _refuse_as_caption(cell: Any) -> None:
    if isinstance(cell, list) and any(isinstance(item, str) for item in cell):
        raise BadRow("it has a list of captions. Give each a row of its own")
    if isinstance(cell, str) and marks.TAG in cell:
        raise BadRow(
            f"its one text has {marks.TAG}, so it is no caption. Give the question and the answer a column each"
        )


def as_passage(cell: Any) -> str:
    """The cell as text. A list of texts becomes paragraphs."""
    is_list_of_texts = isinstance(cell, list) and all(isinstance(item, str) for item in cell)
    return "\n\n".join(cell) if is_list_of_texts else as_text(cell)


def is_within(text: str, other: str) -> bool:
    """Whether `other` holds the text as whole words and whole numbers: 5 is not within 2.5."""
    text = text.strip()
    return text in other and bool(re.search(rf"(?<!\w)(?<!\d[.,]){re.escape(text)}(?!\w|[.,]\d)", other))


def _refuse_non_text(row: dict[str, Any], schema: Schema) -> None:
    for column in schema.sound_or_video:
        if has_media(row[column]):
            raise BadRow(f"it has {column}, {NO_MEDIA}. If the text stands alone, pass {schema.asked.flag} media=")
    for column in (*schema.columns.values(), *schema.inputs, *schema.choices):
        if isinstance(row[column], Unreadable):
            raise BadRow(f"its {column} holds {row[column]}")


def _refuse_lists_of_answers(row: dict[str, Any], schema: Schema) -> None:
    """Each side of a preference pair must be one answer."""
    for part in ("response", "rejected"):
        column = schema.columns.get(part)
        if not column:
            continue
        is_side = "rejected" in schema.columns or column.strip().lower() in columns.CHOSEN
        if is_side and isinstance(row[column], list) and any(isinstance(item, str) for item in row[column]):
            side = "rejected" if column == schema.columns.get("rejected") else "chosen"
            raise BadRow(f"it has a list of {side} answers. Give each a row of its own")


def _in_our_roles(cells: Cells, schema: Schema) -> Cells:
    """The cells, with our names for the speakers and the fields of their turns."""
    cells = dict(cells)
    if isinstance(cells.get("messages"), str):
        cells["messages"] = decoded(cells["messages"], "the conversation")
    for part in cells.keys() & _PARTS_WITH_TURNS:
        renamed = schema.asked.roles.renamed(cells[part])
        if part == "messages" or is_turns(renamed) or is_turns([renamed]):
            cells[part] = renamed
    return cells


def _with_last_turns(cells: Cells, schema: Schema) -> Cells:
    """The cells, with a prompt and a response beside `messages` taken as its next turns, unless they repeat some."""
    if not cells.keys() & {"prompt", "response"}:
        return cells
    cells = dict(cells)
    messages = turns(cells["messages"])
    prompt = cells.pop("prompt", None)
    response = cells.get("response")
    last_role = messages[-1]["role"] if messages else None

    is_new_prompt = isinstance(prompt, str) and not any(prompt.strip() in turn["content"] for turn in messages)
    if is_new_prompt and as_text(response) and last_role in (None, "system", "assistant"):
        return cells | {"messages": [*messages, {"role": "user", "content": prompt}]}
    if last_role != "assistant" or response is None:
        return cells

    answer = turns(response) if is_turns(response) else [{"role": "assistant", "content": response}]
    column = schema.columns["response"].strip().lower()
    is_surely_an_answer = column in (*columns.CHOSEN, *columns.ANSWER_TURNS) or "response" in schema.asked.named
    if response and messages[-1:] == answer:
        cells["messages"] = messages[:-1]
    elif not is_surely_an_answer:
        del cells["response"]  # It may be the gist of the last turn. If it is more, the row is asked about.
    return cells


def _answer(cells: Cells, choice_lines: list[str], schema: Schema, asks: bool) -> Any:
    """What the response stands for: itself, the first of SQuAD's answers, or the choice that it points at."""
    answer = cells["response"]
    column = schema.columns["response"]
    if schema.lists_answers:
        answer = _first_answer(answer)
    if "answer_number" in cells:
        return choices.pointed_at(answer, choice_lines, first=1)
    if "answer_index" in cells:
        return choices.pointed_at(answer, choice_lines, first=0)
    if asks and "response" not in schema.asked.named and choices.may_be_index(answer, choice_lines):
        as_index = schema.asked.flag_with(f"answer_index={column}")
        as_number = schema.asked.flag_with(f"answer_number={column}")
        as_itself = schema.asked.flag_with(f"response={column}")
        raise UnclearColumn(
            f"its {column}, {as_text(answer)}, may be the number of a choice. Pass {as_index} if the first is 0, "
            f"{as_number} if it is 1, or {as_itself} to train the number itself"
        )
    return answer


def _with_solution(answer: Any, solution_cell: Any) -> Any:
    """The worked solution, if there is one, followed by the short answer unless its last line has that."""
    solution = as_passage(solution_cell).strip()
    if not solution:
        return answer
    short_answer = as_text(answer)
    last_line = solution.rpartition("\n")[2]
    if not short_answer or is_within(short_answer, last_line):
        return solution
    return f"{solution}\n\n{short_answer}"


def _first_answer(answers: Any) -> Any:
    """The one answer in a column of several.

    SQuAD lists each annotator's span of the passage. Other lists may be one answer in several parts, and are refused.
    """
    if isinstance(answers, str) and answers.lstrip().startswith(("[", "{")):
        answers = decoded(answers, "its column of answers")
    if isinstance(answers, dict) and isinstance(answers.get("text"), list):
        return answers["text"][0] if answers["text"] else ""
    if not isinstance(answers, list):
        return answers
    if all(isinstance(answer, dict) and answer.keys() >= {"text", "answer_start"} for answer in answers):
        return answers[0]["text"] if answers else ""
    if any(answer != answers[0] for answer in answers):
        raise BadRow("it has a list of answers. Give each a row of its own, or join them into one text")
    return answers[0]
