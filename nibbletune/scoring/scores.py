"""What a metric is given, and what it gives back."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nibbletune.data.origin import Origin
from nibbletune.data.steps import TrainerState
from nibbletune.scoring.tally import Tally


class Case(NamedTuple):
    """A question whose answer is scored."""

    origin: Origin
    reference: str | None  # The answer that the row came with.


class Answer(NamedTuple):
    """What the model wrote for a case."""

    case: Case
    text: str
    ids: Sequence[int] = ()
    is_cut: bool = False  # By the length limit.
    trainer_state: TrainerState | None = None  # Of the run, when the model wrote it.


class Mark(NamedTuple):
    """One answer's value under one metric."""

    answer: Answer
    value: float


class Score(NamedTuple):
    """One figure of a metric, with the marks that it is the mean of. A figure of the whole corpus has none."""

    name: str
    value: float
    marks: Sequence[Mark] = ()
    are_verdicts: bool = True  # Whether a mark of 1 means right, and one of 0 wrong.

    @classmethod
    def of(cls, name: str, answers: Sequence[Answer], values: Sequence[float | None]) -> list["Score"]:
        """The mean of the answers' values, where None means "does not apply". Empty if it applies to none."""
        marks = [Mark(answer, float(value)) for answer, value in zip(answers, values, strict=True) if value is not None]
        return [cls(name, statistics.fmean(mark.value for mark in marks), marks)] if marks else []

    @property
    def tally(self) -> Tally | None:
        """How many are right, if every mark is 0 or 1."""
        if not self.marks or not self.are_verdicts or any(mark.value not in (0, 1) for mark in self.marks):
            return None
        return Tally(sum(mark.value == 1 for mark in self.marks), len(self.marks))

    def as_results(self) -> dict[str, float]:
        """As run.json has it."""
        counts = self.tally.as_results(self.name) if self.tally else {}
        return {f"eval_{self.name}": self.value, **counts}


class Metric(ABC):
    """Scores answers."""

    name: str
    # Whether an answer of another shape than its reference may be right. If so, it gets room to be longer.
    is_free_form = False

    @abstractmethod
    def __call__(self, answers: Sequence[Answer]) -> list[Score]:
        """Its figures, the most telling first."""

    def values(self, answers: Sequence[Answer]) -> list[float | None]:
        """Each answer's own value, or None where the metric does not apply."""
        return [next((score.value for score in self([answer])), None) for answer in answers]

    def gives_verdicts(self, values: Sequence[float | None]) -> bool:
        """Whether, among these values of its own, 1 means right and 0 wrong."""
        return True


def headline(scores: Sequence[Score]) -> Score | None:
    """The first score that counts right answers."""
    return next((score for score in scores if score.tally), None)


def as_reward(score_name: str) -> str:
    """A score's name in a run that learns from it."""
    return f"rewards/{score_name}"


def name_in(results: Mapping[str, Any], score_name: str) -> str:
    """A score's name in a run's results, where it may have been a reward."""
    return score_name if f"eval_{score_name}" in results else as_reward(score_name)
