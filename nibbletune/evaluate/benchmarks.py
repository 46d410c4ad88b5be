"""What a job asks the model, beside its loss. All is set up before any weight is read."""

from typing import NamedTuple

from nibbletune.base.source import ModelSource
from nibbletune.cli import metric_names
from nibbletune.config.options import EvaluationOptions, TrainConfig
from nibbletune.data.dataset import Data
from nibbletune.data.steps import DatasetSteps
from nibbletune.evaluate import exams
from nibbletune.evaluate.exams import Exam
from nibbletune.evaluate.general_prompts import GeneralPrompts
from nibbletune.evaluate.mmlu import MMLU
from nibbletune.io.errors import UsageError
from nibbletune.objectives.objective import Objective
from nibbletune.sampling.text import Detokenizer, stop_ids
from nibbletune.scoring.chosen import ChosenMetrics
from nibbletune.scoring.scores import Answer


class Benchmarks(NamedTuple):
    """The held-out questions, the general prompts on which drift is measured, and MMLU."""

    detokenizer: Detokenizer
    exams: list[Exam]
    are_exams_default: bool  # No flag has asked for them, so they give way where they would be slow or fail.
    general_prompts: GeneralPrompts
    mmlu: MMLU | None

    @classmethod
    def of(
        cls, config: TrainConfig, data: Data, steps: DatasetSteps, source: ModelSource, metrics: ChosenMetrics
    ) -> "Benchmarks":
        options = config.evaluation
        detokenizer = Detokenizer(data.chat, stop_ids(data.chat, source))
        if metrics.is_default:
            chosen = exams.default_exams(config, data, steps, detokenizer)
        else:
            chosen = exams.named_exams(config, data, metrics, detokenizer)
        general_prompts = GeneralPrompts.of(config, data.chat, source.context_length)
        mmlu = MMLU(options, config.hub, data.chat.tokenizer, source.context_length) if options.do_mmlu_eval else None
        return cls(detokenizer, chosen, metrics.is_default, general_prompts, mmlu)

    @property
    def rows_asked(self) -> set[int]:
        return {question.case.origin.row for exam in self.exams for question in exam.questions}

    def references(self) -> list[Answer]:
        """The data's own answers to the questions that metrics on text will score."""
        return [question.answered_by_reference() for exam in self.exams[:1] for question in exam.questions]


def check_score_names(options: EvaluationOptions, objective: Objective) -> None:
    """That each held-out score has a name of its own, and that one of them ranks."""
    of_objective = ["loss", *objective.eval_metrics(0.0), *objective.metric_names]
    of_answers = metric_names.score_names(options.val_metrics)
    for name in of_answers:
        if name in (*of_objective, "examples"):
            raise UsageError(f"--val_metrics has a function called {name}, and eval_{name} is taken. Rename it.")
    if options.metric_for_best_model not in of_objective + of_answers:
        raise UsageError(
            f"--metric_for_best_model cannot be {options.metric_for_best_model!r}. Choose from "
            f"{', '.join(of_objective + of_answers)}, or add it to --val_metrics and give its name alone."
        )
