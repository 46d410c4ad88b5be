"""Calls in a model's answer, read in the layout that its chat template writes them in, and their scores."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nibbletune.config.metrics import METRICS
from nibbletune.data.chat.template import TOOLS, USER_TURN
from nibbletune.data.messages import Conversation
from nibbletune.io import commas
from nibbletune.io.errors import BadRow
from nibbletune.scoring.scores import Answer, Metric, Score

# The template is given calls with these, and its layout is what it writes around them.
_FIRST = "first_tool"
_SECOND = "second_tool"
_ARGUMENTS = {"place": "\ue000\ue001"}
_ONLY_SPACE = r"\s*"

AnswerWriter = Callable[[Conversation], str]  # Gives a conversation's last answer as the model would write it.


class Call(NamedTuple):
    """A tool's name, and its arguments: a dict if the template writes JSON, and otherwise the words of each."""

    name: str
    arguments: Any


class _Layout(NamedTuple):
    """The text that a template writes around a call's name and its arguments."""

    before_name: str
    after_name: str
    after_arguments: str
    is_json: bool  # Otherwise the arguments are tags or a syntax of the family's own, which is compared as text.


class ToolCalls(Metric):
    """Finds the calls in an answer, and scores them. It learns their layout by having the template write some."""

    name = "tool_calls"

    def __init__(self, write_answer: AnswerWriter) -> None:
        layout = _layout_of_each_call(write_answer)
        self.is_json = layout.is_json
        self._between_arguments = _argument_separator(write_answer)
        self._opening = re.compile(rf"{_loosely(layout.before_name)}([\w.-]+){_loosely(layout.after_name)}")
        self._closing = re.compile(_loosely(layout.after_arguments))
        before_json = layout.before_name.partition("{")[0]
        self._mark = re.compile(_loosely(before_json or layout.before_name))  # What shows that a call has begun.

    def read(self, answer: str) -> list[Call] | None:
        """The calls after any reasoning. None if a call is begun and is not well formed."""
        calls = []
        rest = _after_reasoning(answer)
        while opening := self._opening.search(rest):
            parsed = self._read_arguments(rest[opening.end() :])
            if parsed is None:
                return None
            arguments, rest = parsed
            calls.append(Call(opening[1], arguments))
        is_another_begun = self._mark.pattern != _ONLY_SPACE and self._mark.search(rest)
        return None if is_another_begun else calls

    def __call__(self, answers: Sequence[Answer]) -> list[Score]:
        """Shares of the answers that should be calls. Each share needs the one after it."""
        judged = [answer for answer in answers if self.read(answer.case.reference or "")]
        verdicts = [self._judge(answer) for answer in judged]
        return [
            score
            for place, name in enumerate(METRICS[self.name])
            for score in Score.of(name, judged, [verdict[place] for verdict in verdicts])
        ]

    def _judge(self, answer: Answer) -> tuple[bool, bool, bool]:
        """Whether it has the right arguments, the right tools, and well-formed calls."""
        made = self.read(answer.text) or []
        wanted = self.read(answer.case.reference or "") or []
        return made == wanted, [call.name for call in made] == [call.name for call in wanted], bool(made)

    def _read_arguments(self, text: str) -> tuple[Any, str] | None:
        """The arguments that `text` begins with, and the text after their call. None if they are not well formed."""
        return self._read_json_arguments(text) if self.is_json else self._read_text_arguments(text)

    def _read_json_arguments(self, text: str) -> tuple[Any, str] | None:
        try:
            arguments, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return None
        closing = self._closing.match(text, end)
        if not closing or not isinstance(arguments, dict):
            return None
        return arguments, text[closing.end() :]

    def _read_text_arguments(self, text: str) -> tuple[Any, str] | None:
        """Neither the order of the arguments nor their white space counts."""
        closing = self._closing.search(text)
        if not closing:
            return None
        arguments = self._split(text[: closing.start()].lstrip("({"))
        return sorted(argument.split() for argument in arguments), text[closing.end() :]

    def _split(self, arguments: str) -> list[str]:
        if self._between_arguments == ",":
            return commas.split(arguments)
        if self._between_arguments.startswith(">"):  # It takes the closing bracket of every argument but the last.
            arguments = arguments.rstrip().removesuffix(">")
        return arguments.split(self._between_arguments)


def _write_calls(write_answer: AnswerWriter, *names: str, arguments: dict[str, str] = _ARGUMENTS) -> str:
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name in names]
    answer = {"role": "assistant", "content": "", "tool_calls": calls}
    return write_answer(Conversation([USER_TURN, answer], TOOLS))


def _layout_of_a_lone_call(write_answer: AnswerWriter) -> _Layout:
    before_name, _, rest = _write_calls(write_answer, _FIRST).partition(_FIRST)
    before_name = _after_reasoning(before_name)
    after_name, as_json, after_arguments = rest.partition(json.dumps(_ARGUMENTS, ensure_ascii=False))
    if as_json:
        return _Layout(before_name, after_name, after_arguments, is_json=True)
    rest_with_no_arguments = _write_calls(write_answer, _FIRST, arguments={}).partition(_FIRST)[2]
    return _Layout(before_name, "", _common_end(rest, rest_with_no_arguments), is_json=False)


def _layout_of_each_call(write_answer: AnswerWriter) -> _Layout:
    """A lone call's layout, without the marks that some templates write around all the calls as well as each."""
    lone = _layout_of_a_lone_call(write_answer)
    try:
        rest_of_two = _write_calls(write_answer, _FIRST, _SECOND).partition(_FIRST)[2]
    except BadRow:  # The template takes one call at a time.
        return lone
    up_to_second, second_name, _ = rest_of_two.partition(_SECOND)
    before_each = _common_end(lone.before_name, up_to_second)
    if not second_name or not before_each.strip():  # A list with no mark for each call is read as one call.
        return lone
    rest_of_one = _write_calls(write_answer, _FIRST).partition(_FIRST)[2]
    first_arguments = rest_of_one.removesuffix(lone.after_arguments)
    after_each = _common_start(lone.after_arguments, rest_of_two.removeprefix(first_arguments))
    return lone._replace(before_name=before_each, after_arguments=after_each)


def _argument_separator(write_answer: AnswerWriter) -> str:
    """What the template writes before every argument, or else a comma."""
    call = _write_calls(write_answer, _FIRST, arguments={"key_a": "1", "key_b": "2"})
    before_first, _, rest = call.partition("key_a")
    before_second = rest.partition("key_b")[0]
    return _common_end(before_first, before_second).strip() or ","


def _after_reasoning(answer: str) -> str:
    return answer.rpartition("</think>")[2]


def _loosely(text: str) -> str:
    """A pattern for the text with any white space around its words and marks, as servers allow."""
    words_and_marks = re.findall(r"\w+|\S", text)
    return _ONLY_SPACE + "".join(re.escape(word) + _ONLY_SPACE for word in words_and_marks)


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 - these are texts, not paths.


def _common_end(first: str, second: str) -> str:
    return _common_start(first[::-1], second[::-1])[::-1]
