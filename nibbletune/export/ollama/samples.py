"""What a chat template writes between the parts of a conversation, learnt by rendering stand-ins for those parts."""

import json
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.chat.template import CALL_TURN, TOOLS, USER_TURN, Variables
from nibbletune.data.messages import Conversation, Message


class Part(StrEnum):
    """A part of a conversation. The letters spell sample conversations: QCR is a question, a call and its result."""

    QUESTION = "Q"
    THOUGHT = "T"
    ANSWER = "A"
    CALL = "C"  # Only the tool's name. Its arguments always follow, so samples leave their letter out.
    ARGUMENTS = "J"
    RESULT = "R"
    START = "^"
    END = "$"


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
# Stand-ins are set between characters for private use, which no template writes.
SYSTEM = "\ue000system\ue001"
TOOL_NAME = "\ue000tool\ue001"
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
    """The chat template does something that our Go template cannot. The text says what."""


class Step(NamedTuple):
    """The text that leads from one part to the next."""

    previous: Part
    text: str
    part: Part
    spelling: Spelling | None  # How the template writes `part`. The end has none.
    is_latest: bool  # It follows the last question. Templates may write earlier turns otherwise.


def steps(chat: ChatFormat, sample: str, variables: Variables, has_system: bool, has_tools: bool) -> Iterator[Step]:
    """Render the prompt for a sample such as QCR, and cut it up at its parts."""
    parts = [Part(letter) for letter in sample.replace(Part.CALL, Part.CALL + Part.ARGUMENTS)]
    values = [_stand_in(part, index) for index, part in enumerate(parts)]
    messages = _messages(parts, values)
    if has_system:
        messages.insert(0, {"role": "system", "content": SYSTEM})
    conversation = Conversation(messages, _TOOLS if has_tools else None, variables=variables)
    rest = chat.prompt_text(conversation).removeprefix(chat.bos)

    last_question = "".join(parts).rindex(Part.QUESTION)
    previous = Part.START
    for index, (part, value) in enumerate(zip(parts, values, strict=True)):
        spelling = _spelling_in(rest, part, value)
        if spelling:
            text, rest = rest.split(spelling.python(value), 1)
            yield Step(previous, text, part, spelling, is_latest=index > last_question)
            previous = part
        elif part != Part.THOUGHT:  # Most templates drop earlier thoughts.
            raise Untranslatable(f"we cannot tell how it writes the {part.name.lower()}")
    yield Step(previous, rest, Part.END, spelling=None, is_latest=True)


def call_mark(chat: ChatFormat) -> str:
    """What the model writes before a call."""
    renderer = chat.renderer(has_tools=True)
    *_, answer = renderer.example(Conversation([USER_TURN, CALL_TURN], TOOLS), set())
    tool_name = CALL_TURN["tool_calls"][0]["function"]["name"]
    before_name = answer.text.partition(tool_name)[0]
    after_thought = before_name.rpartition(renderer.template.marks.closing.strip())[2]
    before_json = after_thought.partition("{")[0].strip()
    return before_json or "{"  # Llama 3 writes nothing but its JSON.


class ToolList(NamedTuple):
    """The opening of a prompt, cut up at the tools that it lists."""

    before: str
    spelling: Spelling
    separator: str
    after: str

    @classmethod
    def within(cls, opening: str) -> "ToolList":
        first_tool, second_tool = _TOOLS
        for spelling in _TOOL_SPELLINGS:
            before, _, rest = opening.partition(spelling.python(first_tool))
            separator, second_listed, after = rest.partition(spelling.python(second_tool))
            if second_listed:
                return cls(before, spelling, separator, after)
        raise Untranslatable("it does not list tools as JSON")


def _stand_in(part: Part, index: int) -> Any:
    """A value for a sample's part that can be found again in the prompt."""
    text = f"\ue000{index}\ue001"
    return {"place": text} if part == Part.ARGUMENTS else text


def _spelling_in(prompt: str, part: Part, value: Any) -> Spelling | None:
    """The way in which the prompt writes this value, or None if it has it in no way that we know."""
    for spelling in _SPELLINGS[part]:
        if spelling.python(value) in prompt:
            return spelling
    return None


def _messages(parts: list[Part], values: list[Any]) -> list[Message]:
    """A message for each question and each result, and one for all that the assistant writes in between."""
    messages: list[Message] = []
    for part, value in zip(parts, values, strict=True):
        if part == Part.QUESTION:
            messages.append({"role": "user", "content": value})
        elif part == Part.RESULT:
            messages.append({"role": "tool", "content": value, "name": TOOL_NAME})
        else:
            if messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _add_to_answer(messages[-1], part, value)
    return messages


def _add_to_answer(turn: Message, part: Part, value: Any) -> None:
    if part == Part.CALL:
        turn.setdefault("tool_calls", []).append({"type": "function", "function": {"name": value}})
    elif part == Part.ARGUMENTS:
        turn["tool_calls"][-1]["function"]["arguments"] = value
    elif part == Part.THOUGHT:
        turn["reasoning_content"] = value
    else:
        turn["content"] = value
