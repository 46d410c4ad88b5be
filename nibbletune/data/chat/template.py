"""A chat template, with the preambles that it needs. What it can do is found by trying it, not by its family's name."""

import datetime
from functools import partial
from typing import Any

from nibbletune.data.chat import generation_prompt, preambles, reasoning
from nibbletune.data.messages import Message
from nibbletune.io.errors import BadRow, brief
from nibbletune.pictures import marks as picture_marks
from nibbletune.pictures.gallery import Gallery

# Stand-ins, which no template has in its own text.
QUESTION, ANSWER, REASONING, SYSTEM, TOOL, ARGUMENT, RESULT = (f"\ue000{number}\ue001" for number in range(7))
USER_TURN: Message = {"role": "user", "content": QUESTION}
ANSWER_TURN: Message = {"role": "assistant", "content": ANSWER}
REASONED_TURN: Message = ANSWER_TURN | {"reasoning_content": REASONING}
CALL_TURN: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {"place": ARGUMENT}}}],
}
RESULT_TURN: Message = {"role": "tool", "name": "look", "content": RESULT}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": TOOL, "parameters": _PARAMETERS}}]

_NO_LIST = "the template writes calls but no list of tools, so that is added to the system text."
_TOOL_PREAMBLES = {  # The least change first, each with what the user is told.
    "": "",
    preambles.ARGUMENTS_AS_TEXT: "",
    preambles.TOOL_LIST_AS_TEXT: _NO_LIST,
    preambles.TOOL_LIST_AS_TEXT + preambles.ARGUMENTS_AS_TEXT: _NO_LIST,
    preambles.CALLS_AS_TEXT + preambles.TOOL_LIST_AS_TEXT: (
        "the template has no place for tool calls, so tools, calls and results are written as tagged text."
    ),
}

Variables = dict[str, Any]


class ChatTemplate:
    """A Jinja template, completed where it lacks something, and what it can do.

    `source` is the template as it was given, and `text` the one that is rendered.
    """

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        defaults: str,
        day: datetime.date,
        needs_tools: bool = False,
        gallery: Gallery | None = None,
    ) -> None:
        """`defaults` is a preamble that goes before all others. A template that `needs_tools` always gets some."""
        self.tokenizer = tokenizer
        self.source = source
        self.gallery = gallery
        self.trial_tools = TOOLS if needs_tools else None
        self.has_date = "strftime_now" in source
        self._clock = preambles.fixed_date(day) if self.has_date else ""

        # Give it what it lacks: content as plain text, a system role, a generation prompt, and tools.
        if not self._shows(defaults + source, [USER_TURN], QUESTION):
            source = preambles.CONTENT_AS_PARTS + source
        with_system = [{"role": "system", "content": SYSTEM}, USER_TURN]
        self.folds_system = not self._shows(defaults + source, with_system, SYSTEM)
        if self.folds_system:
            source = preambles.SYSTEM_IN_FIRST_TURN + source
        render = partial(self._tried, defaults + source, variables={})
        self.added_heading = generation_prompt.missing(render, USER_TURN, ANSWER_TURN)
        source = generation_prompt.added(source, self.added_heading)
        self.text_without_tools = defaults + source
        tool_preamble = self._find_tool_preamble(defaults, source)
        self.text = defaults + tool_preamble + source
        self.tools_notice = _TOOL_PREAMBLES[tool_preamble]

        # Find out what it does with reasoning.
        self._switch = self._find_switch()
        self.marks = reasoning.GEMMA if "<channel|>" in source else reasoning.THINK
        self.has_marks = any(mark.strip() in source for mark in self.marks)
        self.writes_reasoning = REASONING in self._answered(REASONED_TURN)
        before, has_reasoning, _ = self._answered(reasoning.inline(REASONED_TURN)).partition(REASONING)
        is_one_block = bool(has_reasoning) and before.count(self.marks.opening.strip()) == 1
        self.takes_reasoning_inline = is_one_block and not self.writes_reasoning

    def render(self, messages: list[Message], tools: list[Any] | None, variables: Variables, ask: bool = False) -> str:
        """The chat as text. With `ask`, it ends in the generation prompt."""
        if "tool_responses" in self.source:
            messages = _with_results_in_calls(messages)
        text = self._render(self.text, messages, tools or self.trial_tools, variables, ask)
        pictures = picture_marks.in_turns(messages)
        if not pictures or not self.gallery:
            return text
        # The chat is sound as text, so if it fails in parts, the template has no place for those.
        in_parts = [turn | {"content": picture_marks.as_parts(turn["content"])} for turn in messages]
        return self.gallery.with_marks(self._tried(self.text, in_parts, variables, tools, ask), pictures)

    def switch(self, thinks: bool) -> Variables:
        """What turns thinking on or off, if the template has a switch."""
        return self._switch[thinks]

    def _render(self, text: str, messages: list[Message], tools: Any, variables: Variables, ask: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools,
                chat_template=self._clock + text,
                add_generation_prompt=ask,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadRow(f"the chat template failed: {brief(error).rstrip('.')}") from None

    def _tried(
        self, text: str, messages: list[Message], variables: Variables, tools: Any = None, ask: bool | None = None
    ) -> str:
        """The rendered chat, or "" if the template fails. By default it asks for an answer unless it ends in one."""
        if ask is None:
            ask = messages[-1]["role"] != "assistant"
        try:
            return self._render(text, messages, tools or self.trial_tools, variables, ask)
        except BadRow:
            return ""

    def _shows(self, text: str, messages: list[Message], *stand_ins: str, tools: Any = None) -> bool:
        """Whether the template `text` writes all these stand-ins."""
        rendered = self._tried(text, messages, {}, tools)
        return all(stand_in in rendered for stand_in in stand_ins)

    def _answered(self, answer: Message) -> str:
        """What follows the question in a chat with this answer, with thinking on."""
        return self._tried(self.text, [USER_TURN, answer], self.switch(True)).partition(QUESTION)[2]

    def _find_tool_preamble(self, defaults: str, source: str) -> str:
        """The first with which the template writes a tool, a call and its result, or else the last."""
        turns = [USER_TURN, CALL_TURN, RESULT_TURN]
        for preamble in _TOOL_PREAMBLES:
            if self._shows(defaults + preamble + source, turns, TOOL, ARGUMENT, RESULT, tools=TOOLS):
                break
        return preamble

    def _find_switch(self) -> tuple[Variables, Variables]:
        """The variables that turn thinking off, and those that turn it on. Both are empty if there is no switch."""
        candidates: list[tuple[str, Any, Any]] = [("enable_thinking", False, True), ("thinking", False, True)]
        if "reasoning_effort = 'none'" in self.text:  # Mistral's. Elsewhere it only says how long to think.
            candidates.append(("reasoning_effort", "none", "high"))
        for name, off, on in candidates:
            prompts = {self._tried(self.text, [USER_TURN], {name: value}) for value in (off, on)}
            if len(prompts - {""}) == 2:  # Both render, and they differ.
                return {name: off}, {name: on}
        return {}, {}


def _with_results_in_calls(messages: list[Message]) -> list[Message]:
    """Results that came as Gemma's `tool_responses` go back there, where its template writes them as objects."""
    folded: list[Message] = []
    for turn in messages:
        if "response" in turn and folded and "tool_calls" in folded[-1]:
            folded[-1] = folded[-1] | {"tool_responses": [*folded[-1].get("tool_responses", []), turn]}
        else:
            folded.append(turn)
    return folded
