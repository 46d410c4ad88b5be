"""Rows that come with their stop tokens, or with the whole template applied already."""

import re
from dataclasses import replace
from functools import cached_property

from nibbletune.data.chat.control import any_of
from nibbletune.data.chat.template import QUESTION, SYSTEM, USER_TURN, ChatTemplate
from nibbletune.data.messages import Conversation, Message

_MARKER = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])")
_LONGEST_ENDING = 256  # Characters of stop tokens and spaces.


class Framing:
    """Tells a text that a template has framed from one that only mentions its tokens."""

    def __init__(self, template: ChatTemplate, control: re.Pattern[str], stops: list[str], is_raw: bool) -> None:
        """The first of `stops` ends an answer. Under the prompt type `raw`, the user does all the framing."""
        self._control = control
        self._is_raw = is_raw
        self._stop = stops[0]
        self._eos = template.tokenizer.eos_token
        any_stop = any_of(stops).pattern
        self._ending = re.compile(rf"({any_stop})(?:\s*(?:{any_stop}))*\s*\Z")

        prompt = template.render([USER_TURN], None, {}, ask=True)
        self._cue = _cue_of(prompt, template)
        self._openings = _openings_of(prompt, template, self._stop)

    def settled(self, row: Conversation) -> Conversation:
        """The row with `is_verbatim` decided. If so, it ends in one stop token; if not, rendering adds the only one."""
        if row.text is not None:
            if self._is_raw or row.text.lstrip().startswith(self._openings) or self._ending_of(row.text):
                stop = self._stop if self.is_chat(row.text) else self._eos
                return replace(row, text=self._with_one_stop(row.text, stop), is_verbatim=True)
            return row
        if self._has_framed_prompt(row):
            prompt, *answers = row.messages
            answers = [turn | {"content": self._with_one_stop(turn["content"], self._stop)} for turn in answers]
            return replace(row, messages=[prompt, *answers], is_verbatim=True)
        return replace(row, messages=[self.without_stop(turn) for turn in row.messages])

    @cached_property
    def cue(self) -> str:
        """What asks for an answer. Empty if that is plain words, which any text may have."""
        return self._cue if _MARKER.search(self._cue) else ""

    def is_chat(self, text: str) -> bool:
        return bool(self.cue) and self.cue in text

    def _has_framed_prompt(self, row: Conversation) -> bool:
        """Whether its prompt begins as the template does, and leaves off where an answer is asked for."""
        texts = [turn["content"] for turn in row.messages if turn.keys() == {"role", "content"}]
        if not row.has_plain_prompt or row.tools or row.context or len(texts) != len(row.messages):
            return False
        if len(texts) > 2 or row.messages[0]["role"] != "user" or not texts[0].lstrip().startswith(self._openings):
            return False
        prompt = texts[0]
        cued = "".join(texts)[: len(prompt) + len(self._cue) + 1]  # The cue may reach into the answer's column.
        if not self.is_chat(cued):
            return False
        after_last_cue = cued.rindex(self._cue) + len(self._cue)
        return not self._control.search(prompt, after_last_cue)

    def _ending_of(self, text: str) -> re.Match[str] | None:
        """The stop tokens that the text ends in. The first of them is group 1."""
        return self._ending.search(text, max(0, len(text) - _LONGEST_ENDING))

    def _with_one_stop(self, text: str, stop: str) -> str:
        """The text with the first of its own stop tokens, or else `stop`. An empty text stays so, and is dropped."""
        ending = self._ending_of(text)
        if ending:
            text = text[: ending.start()]
            stop = ending[1]
        return text + stop if text.strip() else ""

    def without_stop(self, turn: Message) -> Message:
        ending = self._ending_of(turn["content"]) if turn["role"] == "assistant" else None
        return turn | {"content": turn["content"][: ending.start()]} if ending else turn


def _cue_of(prompt: str, template: ChatTemplate) -> str:
    """What the template's prompt has after the question, up to any mark of reasoning."""
    cue = prompt.partition(QUESTION)[2]
    for mark in template.marks:
        cue = cue.partition(mark.strip())[0]
    return cue.strip()


def _openings_of(prompt: str, template: ChatTemplate, stop: str) -> tuple[str, ...]:
    """What a text that the template has framed may begin with: the BOS, or the marker of a first turn."""
    bos = template.tokenizer.bos_token or ""
    with_system = template.render([{"role": "system", "content": SYSTEM}, USER_TURN], None, {}, ask=True)
    # A template may begin with a system turn of its own, which a framed text need not have.
    user_heading = prompt.partition(QUESTION)[0].rpartition(stop)[2]
    openings = [bos] if bos else []
    for beginning in (prompt.removeprefix(bos), with_system.removeprefix(bos), user_heading):
        marker = _MARKER.match(beginning)
        if marker:
            openings.append(marker[1])
    return tuple(openings)
