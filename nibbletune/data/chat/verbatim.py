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
        self._control, self._stop, self._is_raw = control, stops[0], is_raw
        self._eos, self._bos = template.tokenizer.eos_token, template.tokenizer.bos_token or ""
        self._ending = re.compile(rf"({any_of(stops).pattern})(?:\s*(?:{any_of(stops).pattern}))*\s*\Z")

        asked = template.render([USER_TURN], None, {}, ask=True)
        instructed = template.render([{"role": "system", "content": SYSTEM}, USER_TURN], None, {}, ask=True)
        cue = asked.partition(QUESTION)[2].partition(template.marks.opening.strip())[0]
        self._cue = cue.partition(template.marks.closing.strip())[0].strip()
        beginnings = [text.removeprefix(self._bos) for text in (asked, instructed)]
        # A template may begin with a system turn of its own, which a framed text need not have.
        beginnings.append(asked.partition(QUESTION)[0].rpartition(self._stop)[2])
        markers = [marker[1] for text in beginnings if (marker := _MARKER.match(text))]
        self._openings = tuple(filter(None, (self._bos, *markers)))

    def settled(self, row: Conversation) -> Conversation:
        """With `is_verbatim` decided. Then it ends in one stop token; otherwise rendering adds the only one."""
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
        """It begins as the template does, and leaves off where an answer is asked for."""
        texts = [turn["content"] for turn in row.messages if turn.keys() == {"role", "content"}]
        if not row.has_plain_prompt or row.tools or row.context or len(texts) != len(row.messages):
            return False
        if len(texts) > 2 or row.messages[0]["role"] != "user" or not texts[0].lstrip().startswith(self._openings):
            return False
        prompt = texts[0]
        cued = "".join(texts)[: len(prompt) + len(self._cue) + 1]  # The cue may reach into the answer's column.
        return self.is_chat(cued) and not self._control.search(prompt, cued.rindex(self._cue) + len(self._cue))

    def _ending_of(self, text: str) -> re.Match[str] | None:
        return self._ending.search(text, max(0, len(text) - _LONGEST_ENDING))

    def _with_one_stop(self, text: str, stop: str) -> str:
        """An empty text stays so, and is dropped."""
        ending = self._ending_of(text)
        body = text[: ending.start()] if ending else text
        return body + (ending[1] if ending else stop) if body.strip() else ""

    def without_stop(self, turn: Message) -> Message:
        ending = self._ending_of(turn["content"]) if turn["role"] == "assistant" else None
        return turn | {"content": turn["content"][: ending.start()]} if ending else turn
