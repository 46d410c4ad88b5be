"""The few held-out questions whose answers the report shows."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from nibbletune.data.dataset import Dataset
from nibbletune.data.groups import CHOSEN
from nibbletune.evaluate.answers import Question
from nibbletune.evaluate.exams import Exam
from nibbletune.sampling.requests import Request
from nibbletune.sampling.text import Detokenizer

ANSWER_TOKENS = 128
_SAMPLES = 3

Item = TypeVar("Item")


def choose(exams: list[Exam], eval_set: Dataset, detokenizer: Detokenizer) -> list[Question]:
    """The questions whose answers the report shows. If answers are scored, they are of those, and cost nothing."""
    if exams:
        return spread_over(exams[-1].questions)
    answered = eval_set.with_side(CHOSEN).tolist()
    return [Question.last_of(eval_set, index, detokenizer) for index in spread_over(answered)]


def spread_over(items: Sequence[Item]) -> list[Item]:
    """One item for each sample, from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(len(items), _SAMPLES)).astype(int)
    return [items[place] for place in places]


def requests_for(questions: list[Question]) -> list[Request]:
    return [Request(prompt.ids, min(ANSWER_TOKENS, prompt.room)) for prompt, _ in questions]
