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
from nibbletune.data.messages import Conversation, Message, is_context_only
from nibbletune.data.notes import Note
from nibbletune.io.errors import BadRow

_EXCERPT_ANSWERS = 8


class Piece(NamedTuple):
    """A stretch of rendered text: prompt, or one answer."""

    text: str
    is_answer: bool = False
    opens_sequence: bool = False


class Exchange(NamedTuple):
    """An answer, and the text that leads to it from the answer before."""

    place: int  # Among the turns.
    prompt: str
    answer: str
    opens_sequence: bool  # Then `prompt` is the whole prompt.

    @property
    def text(self) -> str:
        return self.prompt + self.answer


class Frame(NamedTuple):
    """What a model writes around its reasoning and its answer, after the generation prompt."""

    before_answer: str  # If it does not reason.
    before_reasoning: str
    after_reasoning: str
    after_answer: str


class _Chat(NamedTuple):
    """All that a template is given."""

    messages: list[Message]
    tools: list[Any] | None
    variables: Variables


class Renderer:
    """Cuts a template's text for a conversation into pieces of prompt and answer."""

    def __init__(self, template: ChatTemplate, variables: Variables, reads_input: bool) -> None:
        """`reads_input` says that the template has a place for a turn's `input`, as our own layouts do."""
        self.template = template
        self.variables = variables
        self.reads_input = reads_input
        self._before_answer, has_answer, _ = self._trial(ANSWER_TURN, {}).partition(ANSWER)
        is_in_order = has_answer and QUESTION not in self._before_answer
        if not is_in_order or QUESTION not in template.render([USER_TURN], None, {}, ask=True):
            raise BadRow("the chat template does not write a question and then its answer")
        self._trial(ANSWER_TURN, variables)  # Raises if the template cannot take them.
        self.ending = Ending.of(template)

    @cached_property
    def frame(self) -> Frame:
        reasoned = self._trial(REASONED_TURN, self.template.switch(True))
        before, has_reasoning, after = reasoned.partition(REASONING)
        return Frame(
            before_answer=self._before_answer,
            before_reasoning=before if has_reasoning else "",
            after_reasoning=after.partition(ANSWER)[0],
            after_answer=self.ending.before_stop,
        )

    def variables_of(self, row: Conversation) -> Variables:
        """The template's variables for a row. The thinking switch matches the row, unless a flag or the row sets it."""
        switch = {} if row.awaits_answer else self.template.switch(reasoning.is_in(row.messages))
        return switch | self.variables | row.variables

    def switch_of(self, row: Conversation) -> int:
        """1 if the row has the thinking switch on, -1 if off, and 0 if the template has none."""
        variables = self.variables_of(row).items()
        is_on = self.template.switch(True).items() <= variables
        is_off = self.template.switch(False).items() <= variables
        return is_on - is_off

    def example(self, row: Conversation, notes: set[str]) -> Iterator[Piece]:
        """The pieces of a conversation that ends in an answer. `notes` gets what the user should be told about it."""
        if self.template.writes_reasoning or self.template.has_marks:
            for turn in row.messages:
                if turn["role"] == "assistant" and reasoning.is_unfinished(turn):
                    raise BadRow("an answer's reasoning is never closed, so a server would show no answer")
        messages = [self._arranged(turn) for turn in row.messages]
        return self._pieces(_Chat(messages, row.tools, self.variables_of(row)), notes)

    def prompt(self, row: Conversation) -> list[Piece]:
        """The pieces that ask for the next answer, cut as they would be in training."""
        messages = [self._arranged(turn) for turn in row.messages]
        answered = _Chat([*messages, ANSWER_TURN], row.tools, self.variables | row.variables)
        *pieces, _ = self._pieces(answered, set())
        return last_sequence(pieces)

    def _pieces(self, chat: _Chat, notes: set[str]) -> Iterator[Piece]:
        for place, prompt, answer, opens_sequence in self._exchanges(chat, notes):
            if place == len(chat.messages) - 1 and not self.ending.has_stop:
                answer += self.template.tokenizer.eos_token
            yield Piece(prompt, opens_sequence=opens_sequence)
            yield Piece(answer, is_answer=not is_context_only(chat.messages[place]))

    def _exchanges(self, chat: _Chat, notes: set[str]) -> Iterator[Exchange]:
        """All the chat's exchanges, lazily.

        They come in stretches that double, so that rendering each one's end whole adds up to linear time.
        """
        places = [place for place, turn in enumerate(chat.messages) if turn["role"] == "assistant"]
        so_far = ""  # The text of the current sequence.
        done = 0
        excerpts_agree = True
        while done < len(places):
            end = max(2 * done, _EXCERPT_ANSWERS)
            stretch = None
            if done and excerpts_agree:
                stretch = self._from_excerpts(chat, places[done - 1 : end], so_far, notes)
                excerpts_agree = stretch is not None
            for exchange in stretch or self._one_by_one(chat, places[done:end], so_far, notes):
                if exchange.opens_sequence:
                    so_far = ""
                so_far += exchange.text
                yield exchange
            done = end

    def _one_by_one(self, chat: _Chat, places: list[int], so_far: str, notes: set[str]) -> Iterator[Exchange]:
        """Each of the answers at these places with all its history. `so_far` is the sequence before the first."""
        messages = chat.messages
        for place in places:
            try:
                prompt, answer = self._prompt_and_answer(chat, place, notes)
            except BadRow:
                if place == len(messages) - 1 or any(earlier["role"] == "user" for earlier in messages[:place]):
                    raise
                notes.add(Note.UNPROMPTED)  # A greeting, under a template that has no prompt for one.
                continue
            answer = self.ending.close(answer, is_call="tool_calls" in messages[place])
            if so_far and prompt.startswith(so_far):
                yield Exchange(place, prompt[len(so_far) :], answer, opens_sequence=False)
            else:
                if so_far:
                    notes.add(Note.REWRITTEN)
                yield Exchange(place, prompt, answer, opens_sequence=True)
            so_far = prompt + answer

    def _from_excerpts(self, chat: _Chat, places: list[int], so_far: str, notes: set[str]) -> list[Exchange] | None:
        """The answers after the first, with which `so_far` ends. None if the template looks further back than that.

        An excerpt is the chat up to its first question, and then a few answers with the turns between them.
        """
        roles = [turn["role"] for turn in chat.messages[: places[0]]]
        if "user" not in roles:
            return None
        opening = chat.messages[: roles.index("user") + 1]
        exchanges = []
        new_notes: set[str] = set()
        for start in range(0, len(places) - 1, _EXCERPT_ANSWERS):
            window = places[start : start + _EXCERPT_ANSWERS + 1]
            excerpt = chat._replace(messages=opening + chat.messages[window[0] : window[-1] + 1])
            shift = window[0] - len(opening)
            try:
                _, *following = self._one_by_one(excerpt, [place - shift for place in window], "", new_notes)
            except BadRow:
                return None
            if Note.REWRITTEN in new_notes:
                return None
            exchanges += [exchange._replace(place=exchange.place + shift) for exchange in following]

        (whole,) = self._one_by_one(chat, places[-1:], "", new_notes)
        if whole.text != so_far + "".join(exchange.text for exchange in exchanges):
            return None
        notes |= new_notes
        return exchanges

    def _prompt_and_answer(self, chat: _Chat, place: int, notes: set[str]) -> tuple[str, str]:
        """The generation prompt for the answer at this place, and the answer's text."""
        template = self.template
        history = chat.messages[:place]
        turn = chat.messages[place]
        whole = template.render([*history, turn], chat.tools, chat.variables)
        if not history:
            prompt, answer, _ = whole.rpartition(self._alone(turn, chat))
            if not answer:
                raise BadRow("the chat template has no place for an answer with no prompt")
            return prompt, answer

        prompt = template.render(history, chat.tools, chat.variables, ask=True)
        answer = whole[len(prompt) :]
        marks = template.marks
        drops_reasoning = "reasoning_content" in turn and not template.writes_reasoning
        stays_open = template.has_marks and marks.opens(prompt) and marks.closing.strip() not in answer
        if not whole.startswith(prompt) or drops_reasoning or stays_open:
            answer = self._completion(prompt, turn, chat)
            notes.add(Note.COMPLETED)
        _note_losses(reasoning.apart(turn), answer, notes)
        return prompt, answer

    def _completion(self, prompt: str, turn: Message, chat: _Chat) -> str:
        """A well-formed answer to a generation prompt that the template's own rendering does not follow."""
        marks = self.template.marks
        keeps_reasoning = self.template.writes_reasoning or self.template.takes_reasoning_inline
        if keeps_reasoning and not (marks.opens(prompt) or marks.closes(prompt)):
            return self._alone(turn, chat)

        opening, closing = (re.escape(mark.strip()) for mark in marks)
        empty_block = rf"^\s*({opening})?\s*{closing}\s*"
        text = re.sub(empty_block, "", self._alone(reasoning.without(turn), chat))
        thoughts = reasoning.apart(turn).get("reasoning_content", "")
        if marks.opens(prompt):
            closing_mark = marks.closing if prompt.endswith("\n") else marks.closing.strip()
            return thoughts + closing_mark + text
        if thoughts and not marks.closes(prompt):
            return marks.opening + thoughts + marks.closing + text
        return text

    def _alone(self, turn: Message, chat: _Chat) -> str:
        """What the template writes for an answer to a single question, from where it leaves the generation prompt."""
        prompt = self.template.render([USER_TURN], chat.tools, chat.variables, ask=True)
        whole = self.template.render([USER_TURN, turn], chat.tools, chat.variables)
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 - these are texts, not paths.
        if shared != prompt and shared.rfind("<") > shared.rfind(">"):  # They part in the middle of a tag.
            shared = shared[: shared.rfind("<")]
        return whole[len(shared) :]

    def _trial(self, turn: Message, variables: Variables) -> str:
        """The text of this answer after one question."""
        chat = _Chat([USER_TURN, self._arranged(turn)], None, variables)
        _, answer = self._prompt_and_answer(chat, 1, set())
        return answer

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


def _note_losses(turn: Message, rendered: str, notes: set[str]) -> None:
    """Note what the template has left out of an answer."""
    calls = Counter(call["function"]["name"] for call in turn.get("tool_calls", ()))
    if any(rendered.count(name) < count for name, count in calls.items()):
        notes.add(Note.LOSES_CALLS)
    elif any(turn.get(key, "").strip() not in rendered for key in ("content", "reasoning_content")):
        notes.add(Note.LOSES_TEXT)
    elif turn["content"] not in rendered:
        notes.add(Note.TRIMMED)
