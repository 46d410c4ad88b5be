"""A conversation as pieces of prompt and answer. The template is the authority on both.

An answer's prompt is the template's generation prompt for the turns before it. Its text is what the template writes
after that prompt when the answer is the last turn. If the next prompt begins with all of this, the sequence goes on.
If the template has rewritten it, another begins.

Rendering every answer with all its history takes quadratic time. So a long chat is rendered in short excerpts, and now
and then whole, to see that the excerpts gave the same text.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from nibbletune.data.chat import reasoning
from nibbletune.data.chat.ending import Ending
from nibbletune.data.chat.template import (
    ANSWER,
    ANSWER_TURN,
    QUESTION,
    REASONED_TURN,
    REASONING,
    USER_TURN,
    ChatTemplate,
    Variables,
)
from nibbletune.data.messages import Conversation, Message
from nibbletune.io.errors import BadRow

_EXCERPT_ANSWERS = 8


class Piece(NamedTuple):
    text: str
    is_answer: bool = False
    opens_sequence: bool = False


class Exchange(NamedTuple):
    """An answer, and the text that leads to it from the answer before."""

    place: int  # Among the turns.
    asked: str
    written: str
    opens_sequence: bool  # Then `asked` is the whole prompt.


class Frame(NamedTuple):
    """What a model writes around its reasoning and its answer, after the generation prompt."""

    before_answer: str  # If it does not reason.
    before_reasoning: str
    after_reasoning: str
    after_answer: str


class Renderer:
    def __init__(self, template: ChatTemplate, variables: Variables, reads_input: bool) -> None:
        self.template, self.variables, self.reads_input = template, variables, reads_input
        self._lead, found, _ = self._trial(ANSWER_TURN, {}).partition(ANSWER)
        if not found or QUESTION in self._lead or QUESTION not in template.render([USER_TURN], None, {}, ask=True):
            raise BadRow("the chat template does not write a question and then its answer")
        self._trial(ANSWER_TURN, variables)  # Raises if the template cannot take them.
        self.ending = Ending.of(template)

    @cached_property
    def frame(self) -> Frame:
        before, found, rest = self._trial(REASONED_TURN, self.template.switch(True)).partition(REASONING)
        return Frame(self._lead, before if found else "", rest.partition(ANSWER)[0], self.ending.before_stop)

    def variables_of(self, row: Conversation) -> Variables:
        """The thinking switch matches the row, unless --chat_template_kwargs or the row itself sets it."""
        return self.template.switch(reasoning.is_in(row.messages)) | self.variables | row.variables

    def switch_of(self, row: Conversation) -> int:
        """1 if the row has the thinking switch on, -1 if off, and 0 if the template has none."""
        variables = self.variables_of(row).items()
        is_on, is_off = (self.template.switch(thinks).items() <= variables for thinks in (True, False))
        return is_on - is_off

    def example(self, row: Conversation, notes: set[str]) -> Iterator[Piece]:
        """For a conversation that ends in an answer. `notes` gets what the user should be told about it."""
        if self.template.writes_reasoning or self.template.has_marks:
            for turn in row.messages:
                if turn["role"] == "assistant" and reasoning.is_unfinished(turn):
                    raise BadRow("an answer's reasoning is never closed, so a server would show no answer")
        return self._pieces([self._arranged(turn) for turn in row.messages], row.tools, self.variables_of(row), notes)

    def prompt(self, row: Conversation) -> list[Piece]:
        """The pieces that ask for the next answer, cut as they would be in training."""
        messages = [*(self._arranged(turn) for turn in row.messages), ANSWER_TURN]
        pieces = list(self._pieces(messages, row.tools, self.variables | row.variables, set()))
        return last_sequence(pieces[:-1])

    def _pieces(self, messages: list[Message], tools: Any, variables: Variables, notes: set[str]) -> Iterator[Piece]:
        for place, asked, written, opens_sequence in self._exchanges(messages, tools, variables, notes):
            turn = messages[place]
            needs_eos = place == len(messages) - 1 and not self.ending.has_stop
            yield Piece(asked, opens_sequence=opens_sequence)
            yield Piece(written + self.template.tokenizer.eos_token * needs_eos, is_answer=turn.get("weight") != 0)

    def _exchanges(
        self, messages: list[Message], tools: Any, variables: Variables, notes: set[str]
    ) -> Iterator[Exchange]:
        """Lazily, in stretches that double, so that rendering each one's end whole adds up to linear time."""
        answers = [place for place, turn in enumerate(messages) if turn["role"] == "assistant"]
        so_far, done, is_steady = "", 0, True
        while done < len(answers):
            end = max(2 * done, _EXCERPT_ANSWERS)
            stretch = None
            if done and is_steady:
                stretch = self._from_excerpts(messages, answers[done - 1 : end], so_far, tools, variables, notes)
                is_steady = stretch is not None
            for exchange in stretch or self._one_by_one(messages, answers[done:end], so_far, tools, variables, notes):
                so_far = "" if exchange.opens_sequence else so_far
                so_far += exchange.asked + exchange.written
                yield exchange
            done = end

    def _one_by_one(
        self,
        messages: list[Message],
        answers: list[int],
        so_far: str,
        tools: Any,
        variables: Variables,
        notes: set[str],
    ) -> Iterator[Exchange]:
        """Each of the answers at these places with all its history. `so_far` is the sequence before the first."""
        for place in answers:
            history, turn = messages[:place], messages[place]
            try:
                asked, written = self._exchange(history, turn, tools, variables, notes)
            except BadRow:
                if place == len(messages) - 1 or any(earlier["role"] == "user" for earlier in history):
                    raise
                notes.add("unprompted")  # A greeting, under a template that has no prompt for one.
                continue
            goes_on = bool(so_far) and asked.startswith(so_far)
            if so_far and not goes_on:
                notes.add("rewritten")
            written = self.ending.close(written, is_call="tool_calls" in turn)
            yield Exchange(place, asked[len(so_far) :] if goes_on else asked, written, opens_sequence=not goes_on)
            so_far = asked + written

    def _from_excerpts(
        self,
        messages: list[Message],
        answers: list[int],
        so_far: str,
        tools: Any,
        variables: Variables,
        notes: set[str],
    ) -> list[Exchange] | None:
        """The answers after the first, with which `so_far` ends. None if the template looks further back than that."""
        roles = [turn["role"] for turn in messages[: answers[0]]]
        if "user" not in roles:
            return None
        opening = messages[: roles.index("user") + 1]
        exchanges, found = [], set[str]()
        for start in range(0, len(answers) - 1, _EXCERPT_ANSWERS):
            own = answers[start : start + _EXCERPT_ANSWERS + 1]
            excerpt, shift = opening + messages[own[0] : own[-1] + 1], own[0] - len(opening)
            try:
                _, *new = self._one_by_one(excerpt, [place - shift for place in own], "", tools, variables, found)
            except BadRow:
                return None
            if "rewritten" in found:
                return None
            exchanges += [exchange._replace(place=exchange.place + shift) for exchange in new]
        (whole,) = self._one_by_one(messages, answers[-1:], "", tools, variables, found)
        if whole.asked + whole.written != so_far + "".join(each.asked + each.written for each in exchanges):
            return None
        notes |= found
        return exchanges

    def _exchange(
        self, history: list[Message], answer: Message, tools: Any, variables: Variables, notes: set[str]
    ) -> tuple[str, str]:
        """The generation prompt, and the answer's text."""
        template = self.template
        whole = template.render([*history, answer], tools, variables)
        if not history:
            asked, written, _ = whole.rpartition(self._alone(answer, tools, variables))
            if not written:
                raise BadRow("the chat template has no place for an answer with no prompt")
            return asked, written
        asked = template.render(history, tools, variables, ask=True)
        written = whole[len(asked) :]
        drops_reasoning = "reasoning_content" in answer and not template.writes_reasoning
        stays_open = (
            template.has_marks and template.marks.opens(asked) and template.marks.closing.strip() not in written
        )
        if not whole.startswith(asked) or drops_reasoning or stays_open:
            written = self._completion(asked, answer, tools, variables)
            notes.add("completed")
        answer = reasoning.apart(answer)
        if _loses_calls(answer, written):
            notes.add("loses_calls")
        elif any(answer.get(key, "").strip() not in written for key in ("content", "reasoning_content")):
            notes.add("loses_text")
        elif answer["content"] not in written:
            notes.add("trimmed")
        return asked, written

    def _completion(self, asked: str, answer: Message, tools: Any, variables: Variables) -> str:
        """A well-formed answer to a generation prompt that the template's own rendering does not follow."""
        template, marks = self.template, self.template.marks
        keeps_reasoning = template.writes_reasoning or template.takes_reasoning_inline
        if keeps_reasoning and not (marks.opens(asked) or marks.closes(asked)):
            return self._alone(answer, tools, variables)
        opening, closing = (re.escape(mark.strip()) for mark in marks)
        text = re.sub(rf"^\s*({opening})?\s*{closing}\s*", "", self._alone(reasoning.without(answer), tools, variables))
        thoughts = reasoning.apart(answer).get("reasoning_content", "")
        if marks.opens(asked):
            return thoughts + (marks.closing if asked.endswith("\n") else marks.closing.strip()) + text
        return marks.opening + thoughts + marks.closing + text if thoughts and not marks.closes(asked) else text

    def _alone(self, answer: Message, tools: Any, variables: Variables) -> str:
        """What the template writes for an answer to a single question, from where it leaves the generation prompt."""
        asked = self.template.render([USER_TURN], tools, variables, ask=True)
        whole = self.template.render([USER_TURN, answer], tools, variables)
        shared = os.path.commonprefix([asked, whole])  # noqa: RUF071 - these are texts, not paths.
        if shared != asked and shared.rfind("<") > shared.rfind(">"):  # They part in the middle of a tag.
            shared = shared[: shared.rfind("<")]
        return whole[len(shared) :]

    def _trial(self, answer: Message, variables: Variables) -> str:
        return self._exchange([USER_TURN], self._arranged(answer), None, variables, set())[1]

    def _arranged(self, turn: Message) -> Message:
        """The turn as this template takes it."""
        if "input" in turn and not self.reads_input:
            return {"role": turn["role"], "content": f"{turn['content']}\n\n{turn['input']}"}
        if turn["role"] != "assistant":
            return turn
        if not self.template.takes_reasoning_inline:
            return reasoning.apart(turn)
        needs_opening = self.template.has_marks and not turn["content"].startswith(reasoning.THINK.opening.strip())
        return reasoning.inline(reasoning.apart(turn) if needs_opening else turn)


def last_sequence(pieces: list[Piece]) -> list[Piece]:
    start = max(index for index, piece in enumerate(pieces) if piece.opens_sequence)
    return pieces[start:]


def _loses_calls(answer: Message, written: str) -> bool:
    calls = Counter(call["function"]["name"] for call in answer.get("tool_calls", ()))
    return any(written.count(name) < count for name, count in calls.items())
