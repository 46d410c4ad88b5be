"""Calls in a model's answer, read in the layout that its chat template writes them in, and their scores."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from nibbletune.data.chat.template import TOOLS, USER_TURN
from nibbletune.data.messages import Conversation
from nibbletune.io import commas
from nibbletune.io.errors import BadRow

_FIRST, _SECOND, _ARGUMENTS = "first_tool", "second_tool", {"place": "\ue000\ue001"}


class Call(NamedTuple):
    name: str
    arguments: Any


class CallReader:
    def __init__(self, written: Callable[[Conversation], str]) -> None:
        """`written` gives a conversation's last answer as the model would write it."""

        def text(*names: str, arguments: dict[str, str] = _ARGUMENTS) -> str:
            calls = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name in names]
            return written(Conversation([USER_TURN, {"role": "assistant", "content": "", "tool_calls": calls}], TOOLS))

        before, _, rest = text(_FIRST).partition(_FIRST)
        before = before.rpartition("</think>")[2]
        between, is_json, after = rest.partition(json.dumps(_ARGUMENTS, ensure_ascii=False))
        if not is_json:  # Tags or a syntax of the family's own, which is compared as text.
            between, after = "", _common_end(rest, text(_FIRST, arguments={}).partition(_FIRST)[2])
        with suppress(BadRow):  # The template takes one call at a time.
            both = text(_FIRST, _SECOND).partition(_FIRST)[2]
            # Some write marks around all the calls as well as around each. A list with none is read as one call.
            if _SECOND in both and (before_each := _common_end(before, both.partition(_SECOND)[0])).strip():
                before, after = before_each, _common_start(after, both.removeprefix(rest.removesuffix(after)))
        self.is_json = bool(is_json)
        before_one, _, others = text(_FIRST, arguments={"key_a": "1", "key_b": "2"}).partition("key_a")
        self._between_arguments = _common_end(before_one, others.partition("key_b")[0]).strip() or ","
        self._opening = re.compile(rf"{_loosely(before)}([\w.-]+){_loosely(between)}")
        self._mark, self._closing = (
            re.compile(_loosely(before.partition("{")[0] or before)),
            re.compile(_loosely(after)),
        )

    def read(self, answer: str) -> list[Call] | None:
        """None if a call is begun and is not well formed."""
        calls, rest = [], answer.rpartition("</think>")[2]
        while opening := self._opening.search(rest):
            if not (found := self._arguments(rest[opening.end() :])):
                return None
            calls.append(Call(opening[1], found[0]))
            rest = found[1]
        return None if self._mark.search(rest) and self._mark.pattern != r"\s*" else calls

    def _arguments(self, text: str) -> tuple[Any, str] | None:
        """And the text after the call."""
        if not self.is_json:
            if not (closing := self._closing.search(text)):
                return None
            arguments = self._split(text[: closing.start()].lstrip("({"))
            return sorted(argument.split() for argument in arguments), text[closing.end() :]
        try:
            arguments, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return None
        closing = self._closing.match(text, end)
        return (arguments, text[closing.end() :]) if closing and isinstance(arguments, dict) else None

    def _split(self, arguments: str) -> list[str]:
        if self._between_arguments == ",":
            return commas.split(arguments)
        if self._between_arguments.startswith(">"):  # It takes the closing bracket of every argument but the last.
            arguments = arguments.rstrip().removesuffix(">")
        return arguments.split(self._between_arguments)

    def score(self, answers: list[str], references: list[str]) -> dict[str, float]:
        """Shares of the answers that should be calls. Each share needs the one before it."""
        marks = []
        for made, wanted in zip(map(self.read, answers), map(self.read, references), strict=True):
            has_names = bool(made) and [call.name for call in made or ()] == [call.name for call in wanted or ()]
            marks.append((bool(made), has_names, has_names and made == wanted))
        shares = (sum(column) / len(marks) for column in zip(*marks, strict=True))
        return dict(
            zip(("eval_calls_valid", "eval_calls_right_tool", "eval_calls_right_arguments"), shares, strict=True)
        )


def _loosely(text: str) -> str:
    """A pattern for it with any white space, as servers allow."""
    return r"\s*".join(["", *map(re.escape, re.findall(r"\w+|\S", text)), ""]) if text.strip() else r"\s*"


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 - these are texts, not paths.


def _common_end(first: str, second: str) -> str:
    return _common_start(first[::-1], second[::-1])[::-1]
