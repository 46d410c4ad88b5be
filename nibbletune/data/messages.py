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

Message = dict[str, Any]

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_CONTENT = ("content", "value", "text", "parts")
_PAIRS = (("human", "assistant"), ("user", "assistant"), ("human", "gpt"), ("input", "output"))
# Other tools' ways to mark an answer as context only: the first when false or 0, the second when true.
TRAINED_MARKS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "label"),
)
_MASKED_MARKS = ("mask", "masked")
TURN_MARKS = frozenset((*TRAINED_MARKS, *_MASKED_MARKS))
MEDIA = re.compile(r"(image|img|picture|photo|audio|video)(_?(url|path|file|\d+))?s?")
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
    context: str = ""
    prompt_type: str | None = None  # Overrides the flag.
    variables: dict[str, Any] = field(default_factory=dict)  # For the template.
    has_plain_prompt: bool = False  # It was one text in a column, and not turns.
    is_verbatim: bool = False  # Its text has its own control tokens, which stay as written.
    is_bad_answer: bool = False
    answer_turns: int = 0  # How many of the last turns came from an answer's own column.
    label: str | None = None  # The verdict on its answer, as the row spells it.
    rejected: "Conversation | None" = None  # The other side of a preference pair.

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(turn["role"] == "tool" or "tool_calls" in turn for turn in self.messages)


def is_turns(value: Any) -> bool:
    """A structured answer may have a `role` too, so a turn also needs something to say."""
    said = {*_CONTENT, "tool_calls", "function_call", "tool_responses"}
    return isinstance(value, list) and bool(value) and all(_role_of(t) and _fields(t).keys() & said for t in value)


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
    value = decoded(value, "the conversation")
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise BadRow('the conversation must be a list of turns, such as {"role": "user", "content": "..."}')
    messages: list[Message] = []
    for number, raw in enumerate(value, 1):
        try:
            new = [turn for fields in _unpaired(_fields(raw)) for turn in _turns(fields)]
        except BadRow as fault:
            raise BadRow(f"in turn {number}, {fault}") from None
        # ms-swift gives each call a turn of its own, after the text that goes with it.
        if _role_of(raw) == "tool_call" and messages and messages[-1]["role"] == "assistant":
            last, call = messages[-1], new.pop()
            messages[-1] = call | last | {"tool_calls": last.get("tool_calls", []) + call["tool_calls"]}
        messages += new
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


def template_variables(value: Any) -> dict[str, Any]:
    variables = decoded(value, "chat_template_kwargs") if as_text(value) else {}
    if not isinstance(variables, dict) or not all(name.isidentifier() for name in variables):
        raise BadRow('chat_template_kwargs must be a JSON object of variables, such as {"enable_thinking": false}')
    return variables


def is_false(value: Any) -> bool:
    """Also as a table spells it."""
    return bool(re.fullmatch(r"false|no|bad|(0|-1)(\.0*)?", as_text(value).strip().lower()))


def _fields(turn: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in turn.items() if value is not None}


def _role_of(turn: Any) -> str | None:
    fields = _fields(turn) if isinstance(turn, dict) else {}
    role = fields.get("role", fields.get("from"))
    return None if role is None else str(role).strip().lower()


def _unpaired(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One entry may hold both sides of an exchange."""
    pair = next((pair for pair in _PAIRS if fields.keys() >= set(pair)), None)
    if _role_of(fields) or not pair:
        yield fields
        return
    if fields.get("system"):
        yield {"role": "system", "content": fields["system"]}
    yield {"role": "user", "content": fields[pair[0]]}
    yield fields | {"role": "assistant", "content": fields[pair[1]]}


def _turns(fields: dict[str, Any]) -> list[Message]:
    """One turn, with any tool results that it carries as turns of their own."""
    if (spelling := _role_of(fields)) not in _ROLE_OF:
        raise BadRow(
            f"the role is {spelling!r}; use system, user, assistant or tool, or say which it is, as in "
            f"--columns user_role={spelling or 'NAME,role_key=KEY'}"
        )
    if media := [key for key, value in fields.items() if MEDIA.fullmatch(key) and has_media(value)]:
        raise BadRow(f"it has {media[0]}, {parts.NO_MEDIA}")
    body = next((fields[key] for key in _CONTENT if key in fields), None)
    calls = fields.get("tool_calls") or fields.get("function_call")
    if spelling in ("function_call", "tool_call"):
        body, calls = None, calls or body
    calls = decoded(calls or [], "the call")
    results = tool_use.read_results(fields.get("tool_responses"))
    if body is None and not calls and not results:
        raise BadRow("there is no content")

    content = parts.read(body)
    turn: Message = {"role": _ROLE_OF[str(spelling)], "content": content.text}
    if turn["role"] == "assistant":
        reasoning = fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking")
        if (reasoning := as_text(reasoning) or content.reasoning).strip():
            turn["reasoning_content"] = reasoning
        if not _is_trained(fields, body):
            turn["weight"] = 0
    if calls := [*(calls if isinstance(calls, list) else [calls]), *content.calls]:
        turn["tool_calls"] = [tool_use.read_call(call) for call in calls]
    if turn["role"] == "tool" and (call_id := fields.get("call_id") or fields.get("tool_use_id") or fields.get("id")):
        turn["tool_call_id"] = call_id
    turn |= {key: fields[key] for key in ("name", "tool_call_id") if key in fields}
    if results and "tool_calls" in turn:  # Gemma's turn holds the calls, their results, and then the answer.
        answer = {key: value for key, value in turn.items() if key not in ("tool_calls", "reasoning_content")}
        return [turn | {"content": ""}, *results, *([answer] if content.text else [])]
    results += content.results
    return results + ([turn] if not results or not is_empty(turn) else [])


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    ordered: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda turn: turn["role"] == "tool"):
        calls = ordered[-1].get("tool_calls") if are_results and ordered else None
        own = list(run)
        ordered += tool_use.in_order_of(calls, own) if calls else own
    return ordered


def _is_trained(fields: dict[str, Any], body: Any) -> bool:
    def is_marked(item: dict[str, Any]) -> bool:
        masked = any(key in item and not is_false(item[key]) for key in _MASKED_MARKS)
        return masked or any(is_false(item.get(key)) for key in TRAINED_MARKS)

    marks = {is_marked(part) for part in body} if parts.is_parts(body) else set()
    if len(marks) > 1 or fields.get("train_detail"):
        raise BadRow("only a part of the answer is marked for training; mark it all or not at all")
    return not is_marked(fields) and marks != {True}
