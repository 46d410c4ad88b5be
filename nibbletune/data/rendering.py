"""A conversation as alternating pieces of prompt and answer, under any chat template.

The template never sees an answer. It renders a stand-in, and the answer takes the stand-in's place. So the trained
span is known without searching for markers, and no template can trim an answer or drop its reasoning. The text before
the last answer is the template's own generation prompt.
"""

import os
import re
from typing import Any, NamedTuple

from nibbletune.data import templates
from nibbletune.data.messages import Conversation, Message
from nibbletune.errors import BadRow, UsageError, brief

_STAND_IN = "\ue000answer\ue001"
_QUESTION: Message = {"role": "user", "content": "\ue000question\ue001"}
_EMPTY_REASONING = re.compile(r"\s*(<think>)?\s*</think>\s*")
_OPEN_REASONING = re.compile(r"<think>\s*$")


class Piece(NamedTuple):
    text: str
    is_answer: bool


class Renderer:
    def __init__(self, tokenizer: Any, template: str, system_prompt: str | None, reads_input: bool) -> None:
        self.tokenizer, self.reads_input = tokenizer, reads_input
        self.template = template
        try:
            self.lead, self.stop, self.closing = self._learn_answer_frame()
        except BadRow as fault:
            raise UsageError(f"{fault}. Mend --chat_template, or choose a --prompt_type such as alpaca.") from None
        self.folds_system = not self._shows([{"role": "system", "content": _STAND_IN}, _QUESTION], _STAND_IN)
        if self.folds_system:
            self.template = templates.SYSTEM_IN_FIRST_TURN + self.template
        system = templates.default_system(system_prompt) if system_prompt else ""
        self.template_without_tools = system + self.template
        self.tools_as_text = not self._has_tools()
        self.template = system + (templates.TOOLS_AS_TEXT if self.tools_as_text else "") + self.template

    def prompt(self, row: Conversation) -> list[Piece]:
        """The pieces that ask for the next answer."""
        messages = [self._with_input(turn) for turn in row.messages]
        answers = [turn for turn in messages if turn["role"] == "assistant"]
        hidden = [
            {"role": "assistant", "content": _STAND_IN} if turn["role"] == "assistant" else turn for turn in messages
        ]
        between = self._render(hidden, row.tools, ask=True).split(_STAND_IN)
        if len(between) != len(answers) + 1:
            raise BadRow("the chat template leaves out or repeats one of its answers")
        pieces = []
        for before, after, answer in zip(between, between[1:], answers, strict=False):
            lead = self.lead if before.endswith(self.lead) else ""
            stop = self.stop if after.startswith(self.stop) else ""
            pieces.append(Piece(before.removesuffix(lead), False))
            pieces.append(Piece(lead + self._answer_text(answer, row.tools) + stop, _is_trained(answer)))
        pieces.append(Piece(between[-1], False))
        for index in range(2, len(pieces), 2):  # Each stop went with its answer.
            pieces[index] = Piece(pieces[index].text.removeprefix(self.stop), False)
        return pieces

    def example(self, row: Conversation) -> list[Piece]:
        """The pieces of a conversation that ends in an answer."""
        pieces = self.prompt(Conversation(row.messages[:-1], row.tools))
        answer = self._answer_text(row.messages[-1], row.tools)
        opened = _OPEN_REASONING.search(pieces[-1].text)
        if opened and answer.startswith("<think>"):  # The prompt has already written the answer's first words.
            answer = answer.removeprefix("<think>").removeprefix(opened[0].removeprefix("<think>"))
        return [*pieces, Piece(self.lead + answer + self.stop + self.closing, _is_trained(row.messages[-1]))]

    def _render(self, messages: list[Message], tools: list[Any] | None = None, ask: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self.template, add_generation_prompt=ask, tokenize=False
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadRow(f"the chat template failed: {brief(error).rstrip('.')}") from None

    def _with_input(self, turn: Message) -> Message:
        if "input" in turn and not self.reads_input:
            return {"role": turn["role"], "content": f"{turn['content']}\n\n{turn['input']}"}
        return turn

    def _after_question(self, answer: Message, tools: list[Any] | None = None) -> str:
        """What the template writes for an answer, from where its generation prompt ends."""
        asked, whole = self._render([_QUESTION], tools, ask=True), self._render([_QUESTION, answer], tools)
        shared = os.path.commonprefix([asked, whole])  # noqa: RUF071 - these are texts, not paths.
        if shared != asked and shared.rfind("<") > shared.rfind(">"):  # They part in the middle of a tag.
            shared = shared[: shared.rfind("<")]
        written = whole[len(shared) :]
        empty = _EMPTY_REASONING.match(written)
        return written[empty.end() :] if empty else written

    def _learn_answer_frame(self) -> tuple[str, str, str]:
        """The text before an answer, the text that ends it, and an EOS if that text is no token to stop at."""
        lead, found, tail = self._after_question({"role": "assistant", "content": _STAND_IN}).partition(_STAND_IN)
        if not found or _QUESTION["content"] in lead:
            raise BadRow("the chat template does not write a question and then its answer")
        marker = re.match(r"\s*\S*", tail)[0].rstrip()  # type: ignore[index]
        tokens = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in marker]
        if not tokens:
            return lead, marker, self.tokenizer.eos_token
        first = min(tokens, key=lambda token: (marker.index(token), -len(token)))
        return lead, marker[: marker.index(first) + len(first)], ""

    def _answer_text(self, answer: Message, tools: list[Any] | None) -> str:
        if "tool_calls" not in answer:
            return answer["content"]
        calls = self._after_question(answer | {"content": ""}, tools).removeprefix(self.lead)
        calls = calls[: calls.rindex(self.stop)] if self.stop and self.stop in calls else calls
        return f"{answer['content']}\n{calls}" if answer["content"] else calls

    def _shows(self, messages: list[Message], text: str) -> bool:
        try:
            return text in self._render(messages, ask=True)
        except BadRow:
            return False

    def _has_tools(self) -> bool:
        """Whether the template writes tools, calls and results, and our pieces add up to exactly what it writes."""
        parameters = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}}
        tools = [
            {"type": "function", "function": {"name": "look", "description": "\ue000tool", "parameters": parameters}}
        ]
        call = {"type": "function", "function": {"name": "look", "arguments": {"place": "\ue000argument"}}}
        messages = [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "\ue000result"},
        ]
        try:
            own = self._render(messages, tools, ask=True)
            ours = "".join(piece.text for piece in self.prompt(Conversation(messages, tools)))
        except BadRow:
            return False
        return own == ours and all(f"\ue000{word}" in own for word in ("tool", "argument", "result"))


def _is_trained(answer: Message) -> bool:
    return answer.get("weight") != 0
