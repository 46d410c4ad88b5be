"""What a chat template writes between the parts of a conversation, learnt by rendering stand-ins for those parts."""

import itertools
import json
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.chat.template import CALL_TURN, TOOLS, USER_TURN, Variables
from nibbletune.data.messages import Conversation, Message


class Part(StrEnum):
    """The letters spell the samples. A call is its name, and then its arguments."""

    QUESTION, THOUGHT, ANSWER, CALL, ARGUMENTS, RESULT, START, END = "QTACJR^$"


class Spelling(NamedTuple):
    """One way in which templates write a value, and the same in Go."""

    python: Callable[[Any], str]
    go: str


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _as_tags(arguments: dict[str, Any]) -> str:
    return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())


TAGGED_ARGUMENTS = Spelling(
    _as_tags,
    "{{ range $key, $value := .Function.Arguments }}<parameter={{ $key }}>\n"
    '{{ if eq (printf "%T" $value) "string" }}{{ $value }}{{ else }}{{ template "json" (json $value) }}{{ end }}'
    "\n</parameter>\n{{ end }}",
)
_SPELLINGS = {
    Part.QUESTION: [Spelling(str, "{{ .Content }}")],
    Part.THOUGHT: [Spelling(str, "{{ .Thinking }}")],
    Part.ANSWER: [Spelling(str, "{{ .Content }}")],
    Part.CALL: [Spelling(str, "{{ .Function.Name }}")],
    Part.ARGUMENTS: [Spelling(_json, '{{ template "json" (json .Function.Arguments) }}'), TAGGED_ARGUMENTS],
    Part.RESULT: [Spelling(_json, '{{ template "json" (json .Content) }}'), Spelling(str, "{{ .Content }}")],
}
_TOOL_SPELLINGS = [
    Spelling(_json, '{{ template "json" $tool }}'),
    Spelling(lambda tool: _json(tool, 4), '{{ template "indented json" $tool }}'),
    Spelling(lambda tool: _json(tool["function"]), '{{ template "json" $function }}'),
]
SYSTEM, TOOL_NAME = "\ue000system\ue001", "\ue000tool\ue001"
_SCHEMA = {
    "type": "object",
    "properties": {"place": {"type": "string", "description": "Where."}},
    "required": ["place"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": _SCHEMA}}
    for name in ("first_tool", "second_tool")
]


class Untranslatable(Exception):
    pass


class Step(NamedTuple):
    """The text that leads from one part to the next."""

    before: Part
    text: str
    part: Part
    spelling: Spelling | None
    is_latest: bool  # It follows the last question. Templates may write earlier turns otherwise.


def steps(chat: ChatFormat, sample: str, variables: Variables, system: bool, tools: bool) -> Iterator[Step]:
    """Of the prompt for a conversation such as QCR: a question, a call and its result."""
    parts = [Part(letter) for letter in sample.replace(Part.CALL, Part.CALL + Part.ARGUMENTS)]
    values = [{"place": _stand_in(i)} if part == Part.ARGUMENTS else _stand_in(i) for i, part in enumerate(parts)]
    messages = [{"role": "system", "content": SYSTEM}] * system + _messages(parts, values)
    row = Conversation(messages, _TOOLS if tools else None, variables=variables)
    rest = chat.prompt_text(row).removeprefix(chat.bos)
    before, last_question = Part.START, "".join(parts).rindex(Part.QUESTION)
    for index, (part, value) in enumerate(zip(parts, values, strict=True)):
        if spelling := next((own for own in _SPELLINGS[part] if own.python(value) in rest), None):
            text, rest = rest.split(spelling.python(value), 1)
            yield Step(before, text, part, spelling, index > last_question)
            before = part
        elif part != Part.THOUGHT:  # Most templates drop earlier thoughts.
            raise Untranslatable(f"we cannot tell how it writes the {part.name.lower()}")
    yield Step(before, rest, Part.END, None, True)


def call_mark(chat: ChatFormat) -> str:
    """What the model writes before a call. Llama 3 writes nothing but its JSON."""
    renderer = chat.renderer(has_tools=True)
    *_, written = renderer.example(Conversation([USER_TURN, CALL_TURN], TOOLS), set())
    before_name = written.text.partition(CALL_TURN["tool_calls"][0]["function"]["name"])[0]
    return before_name.rpartition(renderer.template.marks.closing.strip())[2].partition("{")[0].strip() or "{"


class ToolList(NamedTuple):
    before: str
    spelling: Spelling
    separator: str
    after: str

    @classmethod
    def within(cls, opening: str) -> "ToolList":
        for spelling in _TOOL_SPELLINGS:
            before, _, rest = opening.partition(spelling.python(_TOOLS[0]))
            separator, found, after = rest.partition(spelling.python(_TOOLS[1]))
            if found:
                return cls(before, spelling, separator, after)
        raise Untranslatable("it does not list tools as JSON")


def _stand_in(index: int) -> str:
    return f"\ue000{index}\ue001"


def _messages(parts: list[Part], values: list[Any]) -> list[Message]:
    roles = {Part.QUESTION: "user", Part.RESULT: "tool"}
    messages: list[Message] = []
    for role, run in itertools.groupby(zip(parts, values, strict=True), lambda pair: roles.get(pair[0])):
        if role:
            messages += [
                {"role": role, "content": value} | ({"name": TOOL_NAME} if role == "tool" else {}) for _, value in run
            ]
            continue
        messages.append(turn := dict[str, Any](role="assistant", content=""))
        for part, value in run:
            if part == Part.CALL:
                turn.setdefault("tool_calls", []).append({"type": "function", "function": {"name": value}})
            elif part == Part.ARGUMENTS:
                turn["tool_calls"][-1]["function"]["arguments"] = value
            else:
                turn["reasoning_content" if part == Part.THOUGHT else "content"] = value
    return messages
