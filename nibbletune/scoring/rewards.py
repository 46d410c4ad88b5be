"""--reward_funcs: several metrics, and their weighted sum."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nibbletune.cli.metric_names import REWARDS_FLAG
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.scoring.builtin import ON_TEXT
from nibbletune.scoring.scores import Answer, Metric, Score, as_reward
from nibbletune.scoring.tool_calls import AnswerWriter, ToolCalls
from nibbletune.scoring.user_metric import MetricFault, UserMetric


class Judgement(NamedTuple):
    """What the functions made of some answers."""

    by_function: np.ndarray  # (answers, functions). NaN is where one does not apply.
    logged_figures: dict[str, float]
    logged_columns: dict[str, list[Any]]  # Each has a value for each answer.


class Rewards(Metric):
    """As a metric, it gives the mean reward, and then each function's mean."""

    name = "reward"
    is_free_form = True

    def __init__(self, names: Sequence[str], weights: Sequence[float], write_answer: AnswerWriter) -> None:
        """This imports the user's functions."""
        self.functions = [_function(name, write_answer) for name in names]
        self.weights = np.array(weights or [1.0] * len(names))
        self.log_keys = [as_reward(function.name) for function in self.functions]

    def judge(self, answers: Sequence[Answer]) -> Judgement:
        by_function = np.array([function.values(answers) for function in self.functions], np.float64).T
        figures: dict[str, float] = {}
        columns: dict[str, list[Any]] = {}
        for function in self.functions:
            if isinstance(function, UserMetric):
                figures |= function.logged_figures
                columns |= function.logged_columns
        return Judgement(by_function, figures, columns)

    def total(self, by_function: np.ndarray) -> np.ndarray:
        """The weighted sum over the last dimension, of the functions that apply. NaN is where none does."""
        is_unscored = np.isnan(by_function).all(-1)
        return np.where(is_unscored, np.nan, np.nansum(by_function * self.weights, -1))

    def __call__(self, answers: Sequence[Answer]) -> list[Score]:
        values = [function.values(answers) for function in self.functions]
        totals = self.total(np.array(values, np.float64).T)
        scores = Score.of(self.name, answers, [None if np.isnan(total) else total for total in totals])
        scores = [score._replace(are_verdicts=False) for score in scores]
        if not scores:
            console.notice("no reward applies to any held-out row, so there is no held-out reward.")
        for function, name, its_values in zip(self.functions, self.log_keys, values, strict=True):
            for score in Score.of(name, answers, its_values):
                scores.append(score._replace(are_verdicts=function.gives_verdicts(its_values)))
        return scores

    def try_on(self, references: Sequence[Answer], group_size: int) -> None:
        """Score the references as if they were answers. A user's function gets two groups, as from a step."""
        for function in self.functions:
            if isinstance(function, UserMetric):
                function.try_on([references[0]] * group_size + [references[-1]] * group_size)
            elif not function(references):
                raise UsageError(
                    f"{REWARDS_FLAG} {function.name} finds no reference that it could compare with. Name the answers' "
                    "column, as in --columns response=COLUMN, or choose another reward."
                )

    def try_ungrouped(self, references: Sequence[Answer]) -> None:
        """As in an evaluation, where a prompt has one answer and no group."""
        try:
            self.judge(references)
        except MetricFault as fault:
            raise MetricFault(
                f"{fault} A held-out prompt gets one completion. If the function needs groups, pass --val_set_size 0."
            ) from fault


def _function(name: str, write_answer: AnswerWriter) -> Metric:
    if name == ToolCalls.name:
        return ToolCalls(write_answer)
    return ON_TEXT.get(name) or UserMetric(name, REWARDS_FLAG, is_reward=True)
