"""An answer's reasoning: in a field of its own, or between marks at the start of its text."""

import re
from typing import NamedTuple

from nibbletune.data.messages import Message

_PROMPTS_END = 64  # Characters: enough for a mark and the white space after it.


class Marks(NamedTuple):
    """The texts that a family of models writes around its reasoning."""

    opening: str
    closing: str

    def opens(self, prompt: str) -> bool:
        """Whether the prompt ends in the opening mark."""
        return prompt[-_PROMPTS_END:].rstrip().endswith(self.opening.strip())

    def closes(self, prompt: str) -> bool:
        """Whether the prompt ends in the closing mark."""
        return prompt[-_PROMPTS_END:].rstrip().endswith(self.closing.strip())

    def block(self, text: str) -> re.Match[str] | None:
        """The reasoning at the start of a text. A mark that is only quoted does not end it."""
        if self.closing.strip() not in text:
            return None
        opening = re.escape(self.opening.strip())
        closing = re.escape(self.closing.strip())
        if re.match(rf"\s*{opening}", text):
            return re.match(rf"(?s)\s*{opening}(.*?)(?!(?<=[`'\"]){closing}[`'\"]){closing}\s*", text)
        if self.opening.strip() in text:
            return None
        # Answers that were collected behind a prompt which opens the block have only its end.
        return re.match(rf"(?s)(.*?)(?:(?m:^){closing}|(?<=[\w.!?]){closing}(?=[\w\n]))\s*", text)


THINK = Marks("<think>\n", "\n</think>\n\n")
GEMMA = Marks("<|channel>thought\n", "\n<channel|>")
_ALL_MARKS = (THINK, GEMMA, Marks("[THINK]", "[/THINK]"))
TAGS = tuple(mark.strip() for marks in _ALL_MARKS for mark in marks)


def apart(turn: Message) -> Message:
    """The turn with its reasoning in `reasoning_content`, if it has any, and the answer alone in `content`."""
    for marks in _ALL_MARKS:
        block = marks.block(turn["content"])
        if block:
            separated = turn | {"content": turn["content"][block.end() :]}
            reasoning = turn.get("reasoning_content") or block[1].strip()
            if reasoning:
                separated["reasoning_content"] = reasoning
            return separated
    return turn


def is_in(messages: list[Message]) -> bool:
    """Whether any answer has reasoning."""
    return any("reasoning_content" in apart(turn) for turn in messages if turn["role"] == "assistant")


def is_unfinished(turn: Message) -> bool:
    """Whether the turn opens its reasoning and never closes it."""
    text = turn["content"].lstrip()
    return any(text.startswith(opening.strip()) and closing.strip() not in text for opening, closing in _ALL_MARKS)


def inline(turn: Message) -> Message:
    """The turn with its reasoning as a <think> block in `content`."""
    if "reasoning_content" not in turn:
        return turn
    return without(turn) | {"content": THINK.opening + turn["reasoning_content"] + THINK.closing + turn["content"]}


def without(turn: Message) -> Message:
    """The turn without its reasoning."""
    return {key: value for key, value in apart(turn).items() if key != "reasoning_content"}
