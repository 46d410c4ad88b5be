"""Held-out prompts, as questions to the model."""

from typing import NamedTuple

import numpy as np

from nibbletune.data.dataset import Dataset
from nibbletune.data.groups import TokenSequence
from nibbletune.data.origin import Origin
from nibbletune.sampling.requests import Completion
from nibbletune.sampling.text import Detokenizer
from nibbletune.scoring.scores import Answer, Case

_LONGEST_PROMPT_OF_A_TEXT = 128
_ROOM_WITH_NO_REFERENCE = 256


class Prompt(NamedTuple):
    """The ids before an answer in the data, and that answer's."""

    ids: list[int]
    reference: list[int]

    @classmethod
    def of(cls, sequence: TokenSequence) -> "Prompt":
        """Of its last answer. A text that is trained whole is cut in the middle."""
        ids = sequence.ids
        start = sequence.last_answer_start() or min(len(ids) // 2, _LONGEST_PROMPT_OF_A_TEXT)
        return cls(ids[:start].tolist(), ids[start:].tolist())

    @classmethod
    def for_each_answer(cls, sequence: TokenSequence) -> list["Prompt"]:
        """One for each answer."""
        edges = np.flatnonzero(np.diff(sequence.trained, prepend=False, append=False)).reshape(-1, 2)
        return [cls(sequence.ids[:start].tolist(), sequence.ids[start:end].tolist()) for start, end in edges if start]

    @property
    def room(self) -> int:
        """The tokens in which an answer that resembles the reference would end."""
        return 2 * len(self.reference) + 8 if self.reference else _ROOM_WITH_NO_REFERENCE


class Question(NamedTuple):
    """A held-out prompt, as the model reads it and as a metric does."""

    prompt: Prompt
    case: Case

    @classmethod
    def of(cls, prompt: Prompt, origin: Origin, detokenizer: Detokenizer) -> "Question":
        return cls(prompt, Case(origin, detokenizer.whole_answer(prompt.ids, prompt.reference)))

    @classmethod
    def last_of(cls, eval_set: Dataset, index: int, detokenizer: Detokenizer) -> "Question":
        """For a group's last answer. A text that is trained whole has none, so the model goes on from its start."""
        sequence = eval_set.last_chosen(index)
        origin = eval_set.origin(index)
        if eval_set.holds_prompts:
            case = detokenizer.case_of_prompt(origin)
            reference = detokenizer.chat.tokenizer.encode(case.reference or "", add_special_tokens=False, verbose=False)
            return cls(Prompt(sequence.ids.tolist(), reference), case)
        prompt = Prompt.of(sequence)
        if not sequence.last_answer_start():
            beginning = detokenizer.chat.tokenizer.decode(prompt.ids)
            origin = origin._replace(question=beginning, content=origin.content._replace(prompt=beginning))
        return cls.of(prompt, origin, detokenizer)

    def answered_by(self, completion: Completion, detokenizer: Detokenizer) -> Answer:
        text = detokenizer.answer(self.prompt.ids, completion.ids)
        return Answer(self.case, text, completion.ids, is_cut=completion.finish_reason == "length")

    def answered_by_reference(self) -> Answer:
        """Where there is none, the question stands in for it."""
        if self.case.reference is None:
            return Answer(self.case, self.case.origin.question, self.prompt.ids)
        return Answer(self.case, self.case.reference, self.prompt.reference)
