"""Every way of writing a conversation, brought to the one form that chat templates expect."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nibbletune.data import parts, tool_use
from nibbletune.data.json_text import decoded
from nibbletune.data.parts import as_text, has_media
from nibbletune.io.errors import BadRow
from nibbletune.pictures import marks

Message = dict[str, Any]

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_CONTENT = ("content", "value", "text", "parts")
_CONTENT_OR_CALLS = {*_CONTENT, "tool_calls", "function_call", "tool_responses"}
_PAIRS = (("human", "assistant"), ("user", "assistant"), ("human", "gpt"), ("input", "output"))
# Other tools' ways to mark an answer as context only: the first when false or 0, the second when true.
TRAINED_MARKS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "label"),
)
_MASKED_MARKS = ("mask", "masked")
TURN_MARKS = frozenset((*TRAINED_MARKS, *_MASKED_MARKS))
TRANSCRIPTS_PROMPT = re.compile(r"\s*(### )?Human:.*?Assistant:", re.DOTALL)
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_SHAREGPT_ANSWER = re.compile(r'\s*\{\s*"from":\s*"gpt",\s*"value":')
# As pandas prints one into a cell.
_PRINTED_TURN = re.compile(r"\[?\{'(role|from|content)': .*'(content|value|role)': ", re.DOTALL | re.IGNORECASE)


@dataclass
class Conversation:
    """A row, ready to render: turns, or a text that is trained whole."""

    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    text: str | None = None
    context: str = ""  # Earlier text, which is not trained.
    prompt_type: str | None = None  # Overrides the flag.
    variables: dict[str, Any] = field(default_factory=dict)  # For the template.
    has_plain_prompt: bool = False  # It was one text in a column, and not turns.
    is_verbatim: bool = False  # Its text has its own control tokens, which stay as written.
    is_bad_answer: bool = False
    awaits_answer: bool = False  # The model is to write one, with the template's thinking switch left as it is.
    answer_turns: int = 0  # How many of the last turns came from an answer's own column.
    label: str | None = None  # The verdict on its answer, as the row spells it.
    rejected: "Conversation | None" = None  # The other side of a preference pair.

    @property
    def has_pictures(self) -> bool:
        return any(marks.are_in(turn["content"]) for turn in self.messages)

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(turn["role"] == "tool" or "tool_calls" in turn for turn in self.messages)


class UnknownRole(BadRow):
    """A turn's role is none that we know. Whoever catches it knows the flag that would say which it is."""

    def __init__(self, turn_number: int, spelling: str | None) -> None:
        super().__init__(f"in turn {turn_number}, the role is {spelling!r}")
        self.spelling = spelling

    def with_advice(self, columns_flag: str) -> str:
        return (
            f"{self}; use system, user, assistant or tool, or say which it is, as in "
            f"{columns_flag} user_role={self.spelling or 'NAME,role_key=KEY'}"
        )


def is_turns(value: Any) -> bool:
    """Whether it is a list of turns. A structured answer may have a `role` too, so a turn also needs some content."""
    if not isinstance(value, list) or not value:
        return False
    return all(_role_of(item) and _fields(item).keys() & _CONTENT_OR_CALLS for item in value)


def stored_turns(cell: Any) -> list[Any] | None:
    """A cell's turns, also if they are stored as text. None if it holds anything else."""
    if isinstance(cell, str) and _PRINTED_TURN.match(cell):
        cell = decoded(cell if cell.startswith("[") else f"[{cell}]", "a cell of turns")
    elif isinstance(cell, str) and _LIST_OF_OBJECTS.match(cell):
        with suppress(BadRow):
            cell = decoded(cell, "a cell")
    elif isinstance(cell, str) and _SHAREGPT_ANSWER.match(cell):
        with suppress(BadRow):
            cell = [decoded(cell, "a cell")]
    return cell if is_turns(cell) and all(_role_of(turn) in _ROLE_OF for turn in cell) else None


def turns(value: Any) -> list[Message]:
    """A list of turns in any tool's spelling, or its JSON, as chat templates expect it."""
    value = decoded(value, "the conversation")
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise BadRow('the conversation must be a list of turns, such as {"role": "user", "content": "..."}')
    messages: list[Message] = []
    for number, raw in enumerate(value, 1):
        new_turns = _turns_of_entry(raw, number)
        # ms-swift gives each call a turn of its own, after the text that goes with it.
        if _role_of(raw) == "tool_call" and messages and messages[-1]["role"] == "assistant":
            last = messages[-1]
            call = new_turns.pop()
            messages[-1] = call | last | {"tool_calls": last.get("tool_calls", []) + call["tool_calls"]}
        messages += new_turns
    return _with_results_in_order(messages)


def after_last_question(messages: list[Message]) -> int:
    """Where the last answer begins, with any calls and results that lead up to it."""
    return max((index + 1 for index, turn in enumerate(messages) if turn["role"] == "user"), default=0)


def speaker_of(turn: dict[str, Any]) -> str:
    """The name that a turn gives its speaker, as a row has it. A tool's name says only which call it answers."""
    is_spoken = _ROLE_OF.get(_role_of(turn) or "", "tool") != "tool"
    return as_text(_fields(turn).get("name")) if is_spoken else ""


def is_empty(turn: Message) -> bool:
    return not (turn["content"].strip() or "tool_calls" in turn or "reasoning_content" in turn)


def is_context_only(turn: Message) -> bool:
    """Whether it is an answer that is marked as not to be trained."""
    return turn.get("weight") == 0


def template_variables(value: Any) -> dict[str, Any]:
    variables = decoded(value, "chat_template_kwargs") if as_text(value) else {}
    if not isinstance(variables, dict) or not all(name.isidentifier() for name in variables):
        raise BadRow('chat_template_kwargs must be a JSON object of variables, such as {"enable_thinking": false}')
    return variables


def is_false(value: Any) -> bool:
    """Whether it means false, also as a table spells that."""
    return bool(re.fullmatch(r"false|no|bad|(0|-1)(\.0*)?", as_text(value).strip().lower()))


def _fields(turn: dict[str, Any]) -> dict[str, Any]:
    """A turn's fields that have a value, with their keys in lower case."""
    return {key.strip().lower(): value for key, value in turn.items() if value is not None}


def _role_of(turn: Any) -> str | None:
    fields = _fields(turn) if isinstance(turn, dict) else {}
    role = fields.get("role", fields.get("from"))
    return None if role is None else str(role).strip().lower()


def _turns_of_entry(entry: dict[str, Any], number: int) -> list[Message]:
    """The turns that one entry of a conversation stands for. Usually that is one."""
    messages = []
    for fields in _unpaired(_fields(entry)):
        spelling = _role_of(fields)
        if spelling is None or spelling not in _ROLE_OF:
            raise UnknownRole(number, spelling)
        try:
            messages += _turn_and_results(fields, spelling)
        except BadRow as fault:
            raise BadRow(f"in turn {number}, {fault}") from None
    return messages


def _unpaired(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The fields of each turn in an entry, which may hold both sides of an exchange."""
    pairs = [pair for pair in _PAIRS if fields.keys() >= set(pair)]
    if _role_of(fields) or not pairs:
        yield fields
        return
    question_key, answer_key = pairs[0]
    if fields.get("system"):
        yield {"role": "system", "content": fields["system"]}
    yield {"role": "user", "content": fields[question_key]}
    yield fields | {"role": "assistant", "content": fields[answer_key]}


def _turn_and_results(fields: dict[str, Any], spelling: str) -> list[Message]:
    """One turn, with any tool results that it carries as turns of their own. `spelling` is that of its role."""
    for key, value in fields.items():
        if parts.SOUND_OR_VIDEO.fullmatch(key) and has_media(value):
            raise BadRow(f"it has {key}, {parts.NO_MEDIA}")
    body = parts.first_of(fields, *_CONTENT)
    calls = fields.get("tool_calls") or fields.get("function_call")
    if spelling in ("function_call", "tool_call"):  # The content of such a turn is its call.
        calls = calls or body
        body = None
    calls = decoded(calls or [], "the call")
    results = tool_use.read_results(fields.get("tool_responses"))
    if body is None and not calls and not results:
        raise BadRow("there is no content")

    content = parts.read(body)
    pictures = [
        picture for key in filter(parts.PICTURES.fullmatch, fields) for picture in parts.pictures_in(fields[key])
    ]
    content.text = marks.put_into(content.text, pictures)
    turn = _turn(fields, _ROLE_OF[spelling], body, content, calls if isinstance(calls, list) else [calls])
    if results and "tool_calls" in turn:  # Gemma's turn holds the calls, their results, and then the answer.
        messages = [turn | {"content": ""}, *results]
        if content.text:
            messages.append({key: turn[key] for key in turn if key not in ("tool_calls", "reasoning_content")})
        return messages
    results += content.results
    if results and is_empty(turn):
        return results
    return [*results, turn]


def _turn(fields: dict[str, Any], role: str, body: Any, content: parts.Content, calls: list[Any]) -> Message:
    """The turn with our keys. `content` is what was read from `body`."""
    turn: Message = {"role": role, "content": content.text}
    if role == "assistant":
        reasoning_field = fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking")
        reasoning = as_text(reasoning_field) or content.reasoning
        if reasoning.strip():
            turn["reasoning_content"] = reasoning
        if not _is_trained(fields, body):
            turn["weight"] = 0
    if calls or content.calls:
        turn["tool_calls"] = [tool_use.read_call(call) for call in (*calls, *content.calls)]
    call_id = fields.get("call_id") or fields.get("tool_use_id") or fields.get("id")
    if role == "tool" and call_id:
        turn["tool_call_id"] = call_id
    return turn | {key: fields[key] for key in ("name", "tool_call_id") if key in fields}


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """The turns, with tool results in the order of the calls before them."""
    ordered: list[Message] = []
    for are_results, neighbours in itertools.groupby(messages, lambda turn: turn["role"] == "tool"):
        calls = ordered[-1].get("tool_calls") if are_results and ordered else None
        if calls:
            ordered += tool_use.in_order_of(calls, list(neighbours))
        else:
            ordered += neighbours
    return ordered


def _is_trained(fields: dict[str, Any], body: Any) -> bool:
    """Whether an answer is trained. The turn may be marked otherwise, or all the parts of its content."""
    parts_masked = {_is_masked(part) for part in body} if parts.is_parts(body) else set()
    if len(parts_masked) > 1 or fields.get("train_detail"):
        raise BadRow("only a part of the answer is marked for training; mark it all or not at all")
    return not _is_masked(fields) and True not in parts_masked


def _is_masked(fields: dict[str, Any]) -> bool:
    has_mask = any(key in fields and not is_false(fields[key]) for key in _MASKED_MARKS)
    return has_mask or any(is_false(fields.get(key)) for key in TRAINED_MARKS)
