"""Held-out prompts, and the model's greedy answers to them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nibbletune.data.groups import TokenSequence
from nibbletune.engine.engine import Engine
from nibbletune.sampling.requests import Request, SamplingSettings
from nibbletune.sampling.text import Detokenizer

_LONGEST_PROMPT_OF_A_TEXT = 128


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


@dataclass(frozen=True)
class Answerer:
    """Asks the engine, and reads its answers as text."""

    engine: Engine
    detokenizer: Detokenizer

    def answers(self, prompts: list[Prompt], longest: int) -> list[str | None]:
        """Each of at most `longest` tokens, and not much more than twice its reference. None where memory ran out."""
        requests = [Request(prompt.ids, min(longest, 2 * len(prompt.reference) + 8)) for prompt in prompts]
        settings = SamplingSettings(self.detokenizer.stop_ids, self.detokenizer.has_stop_string)
        completions = self.engine.sample(requests, settings, "Answering held-out prompts")
        return [
            self.detokenizer.answer(prompt.ids, completion.ids) if completion else None
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
