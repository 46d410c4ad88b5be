"""From sampled ids to an answer that people read: without the template's frame, and ended at a stop string.

transformers' own stop strings also match in the prompt and in the template's lead, and its streamer prints them.
"""

from collections.abc import Callable, Sequence

from nibbletune.base.source import ModelSource
from nibbletune.data.chat import reasoning, replies
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.chat.template import TOOLS, USER_TURN
from nibbletune.data.messages import Conversation, Message
from nibbletune.data.origin import Origin
from nibbletune.sampling.requests import Request
from nibbletune.scoring.scores import Case

_PROMPT_END_TOKENS = 32  # Enough to see whether a prompt ends inside a block of reasoning.


def stop_ids(chat: ChatFormat, source: ModelSource) -> list[int]:
    """The template's stop tokens, and then the base's own."""
    return list(dict.fromkeys([*chat.stop_ids(), *source.eos_ids()]))


class Detokenizer:
    """Turns the ids that follow a prompt into text."""

    def __init__(self, chat: ChatFormat, stop_ids: Sequence[int], stop_strings: Sequence[str] = ()) -> None:
        self.chat = chat
        self.stop_ids = stop_ids
        self.stop_strings = [*chat.stop_strings(), *stop_strings]

    def answer(self, prompt: list[int], ids: Sequence[int]) -> str:
        """What the model wrote, up to the first stop string."""
        text = self.whole_answer(prompt, ids)
        end = min((text.index(string) for string in self.stop_strings if string in text), default=None)
        return text[:end]

    def whole_answer(self, prompt: list[int], ids: Sequence[int]) -> str:
        """The same with no regard to stop strings, for an answer from the data."""
        return self._opening(prompt) + replies.readable(self._decoded(ids), self.chat.renderer().frame)

    def last_answer(self, row: Conversation) -> str:
        """A row's last answer, as it would be shown if the model wrote it."""
        *_, prompt, answer = self.chat.example(row)
        return self.whole_answer(prompt.ids, answer.ids)

    def reference(self, answer: Message) -> str:
        """A turn of the data, as it would be shown if the model wrote it."""
        if "tool_calls" in answer:
            return self.last_answer(Conversation([USER_TURN, answer], TOOLS))
        return reasoning.inline(answer)["content"]

    def case_of_prompt(self, origin: Origin) -> Case:
        """For a row that is kept as a prompt."""
        reference = origin.content.reference
        return Case(origin, self.reference(reference) if reference else None)

    def has_stop_string(self, request: Request, ids: list[int]) -> bool:
        """The sampler's `stop_check`."""
        return any(string in self.whole_answer(request.ids, ids) for string in self.stop_strings)

    def settled_answer(self, prompt: list[int], ids: Sequence[int]) -> str:
        """An unfinished answer, without an end that may yet turn out to be the frame's, or a stop string's."""
        frame = self.chat.renderer().frame
        text = self._opening(prompt) + replies.readable(replies.settled(self._decoded(ids), frame), frame)
        return replies.without_beginnings(text, self.stop_strings)

    def _opening(self, prompt: list[int]) -> str:
        """What the prompt has already written of the answer, such as an opening <think>."""
        prompt_end = self.chat.tokenizer.decode(self.chat.with_placeholders(prompt[-_PROMPT_END_TOKENS:]))
        return replies.opening(prompt_end, self.chat.renderer().template.marks)

    def _decoded(self, ids: Sequence[int]) -> str:
        kept = [token for token in ids if token not in self.stop_ids]
        return self.chat.tokenizer.decode(kept, clean_up_tokenization_spaces=False)


class Streamer:
    """Shows one answer piece by piece, as each becomes final."""

    def __init__(self, detokenizer: Detokenizer, show: Callable[[str], None]) -> None:
        self.detokenizer = detokenizer
        self.show = show
        self._shown = 0  # Characters.

    def stop_check(self, request: Request, ids: list[int]) -> bool:
        if self.detokenizer.has_stop_string(request, ids):
            return True
        self.show_up_to(self.detokenizer.settled_answer(request.ids, ids))
        return False

    def show_up_to(self, text: str) -> None:
        """`text` begins with all that has been shown."""
        if len(text) > self._shown:
            self.show(text[self._shown :])
            self._shown = len(text)
