"""Every way of writing a conversation, brought to the one form that chat templates expect."""

import json
from dataclasses import dataclass, field
from typing import Any

from nibbletune.data import json_rows
from nibbletune.errors import BadRow

Message = dict[str, Any]

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt", "function_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}


@dataclass
class Conversation:
    """A row, ready to render: turns, or a text that is trained whole."""

    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    text: str | None = None
    context: str = ""  # Goes verbatim before everything.
    prompt_type: str | None = None  # Overrides the flag.

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(turn["role"] == "tool" or "tool_calls" in turn for turn in self.messages)


def as_text(value: Any) -> str:
    """A cell as the text that it was written as."""
    if isinstance(value, bytes):
        raise BadRow("a cell holds binary data, and only text can be trained")
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value != value else str(value)  # Tables write a missing value as NaN.


def is_turns(value: Any) -> bool:
    """A structured answer may have a `role` too, so a turn also needs something to say."""
    said = {"content", "value", "text", "tool_calls", "function_call"}
    return isinstance(value, list) and bool(value) and all(_role_of(t) and _fields(t).keys() & said for t in value)


def turns(value: Any) -> list[Message]:
    value = _decoded(value, "the conversation")
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise BadRow('the conversation must be a list of turns, such as {"role": "user", "content": "..."}')
    return [_turn(turn, number) for number, turn in enumerate(value, 1)]


def tool_schemas(value: Any) -> list[Any] | None:
    value = _decoded(value, "the list of tools") if value else []
    schemas = [_decoded(tool, "a tool") for tool in (value if isinstance(value, list) else [value])]
    if not all(isinstance(schema, dict) for schema in schemas):
        raise BadRow("each tool must be a JSON object")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in schemas] or None


def _decoded(value: Any, what: str) -> Any:
    try:
        return json_rows.parse(value) if isinstance(value, str) else value
    except BadRow as fault:
        raise BadRow(f"{what} is text that holds {fault}") from None


def _fields(turn: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in turn.items() if value is not None}


def _role_of(turn: Any) -> str | None:
    fields = _fields(turn) if isinstance(turn, dict) else {}
    role = fields.get("role", fields.get("from"))
    return None if role is None else str(role).strip().lower()


def _turn(raw: dict[str, Any], number: int) -> Message:
    fields, spelling = _fields(raw), _role_of(raw)
    if spelling not in _ROLE_OF:
        raise BadRow(f"turn {number} has the role {spelling!r}; use system, user, assistant or tool")
    content = next((fields[key] for key in ("content", "value", "text") if key in fields), None)
    calls = fields.get("tool_calls") or fields.get("function_call")
    if spelling == "function_call":
        content, calls = "", content
    if content is None and not calls:
        raise BadRow(f"turn {number} has no content")

    turn: Message = {"role": _ROLE_OF[spelling], "content": _content(content, number)}
    if reasoning := fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking"):
        turn["content"] = f"<think>\n{as_text(reasoning)}\n</think>\n\n{turn['content']}"
    if calls:
        calls = _decoded(calls, f"the call in turn {number}")
        turn["tool_calls"] = [_call(call, number) for call in (calls if isinstance(calls, list) else [calls])]
    if fields.get("weight") == 0:  # OpenAI's mark for an answer that is context only.
        turn["weight"] = 0
    return turn | {key: fields[key] for key in ("name", "tool_call_id") if key in fields}


def _content(content: Any, number: int) -> str:
    def is_part(part: Any) -> bool:
        return isinstance(part, dict) and ("type" in part or part.keys() == {"text"})

    if not (isinstance(content, list) and all(map(is_part, content))):
        return as_text(content)
    if other := [part["type"] for part in content if "text" not in part]:
        raise BadRow(f"turn {number} has a part of type {other[0]!r}, and only text can be trained")
    return "".join(as_text(part["text"]) for part in content)


def _call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call in turn {number} has no name")
    # Templates encode the arguments themselves; left as a string, they would be encoded twice.
    arguments = _decoded(function.get("arguments") or {}, f"the arguments of the call in turn {number}")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
