"""What a job asks the model, beside its loss. All is set up before any weight is read."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nibbletune.base.source import ModelSource
from nibbletune.cli import metric_names
from nibbletune.config.options import EvaluationOptions, TrainConfig
from nibbletune.data.dataset import Data, Dataset
from nibbletune.data.steps import DatasetSteps
from nibbletune.distributed.world import World
from nibbletune.evaluate import exams, general_prompts, samples
from nibbletune.evaluate.answerer import batches_of
from nibbletune.evaluate.answers import Question
from nibbletune.evaluate.exams import Exam
from nibbletune.evaluate.general_prompts import GeneralPrompts
from nibbletune.evaluate.mmlu import MMLU
from nibbletune.io.errors import UsageError
from nibbletune.memory.workload import EvaluationSize, Workload
from nibbletune.model.adapted import AdaptedModel
from nibbletune.objectives.objective import Objective
from nibbletune.sampling.demand import bytes_at_full_speed
from nibbletune.sampling.requests import Request, shares_of
from nibbletune.sampling.text import Detokenizer
from nibbletune.scoring.chosen import ChosenMetrics
from nibbletune.scoring.scores import Answer

_ROWS_SURVEYED = 256


class Benchmarks(NamedTuple):
    """The held-out questions, the general prompts on which drift is measured, and MMLU."""

    detokenizer: Detokenizer
    exams: list[Exam]
    are_exams_default: bool  # No flag has asked for them, so they give way where they would be slow or fail.
    samples: list[Question]  # For the report of a run.
    general_prompts: GeneralPrompts
    mmlu: MMLU | None
    steps: DatasetSteps

    @classmethod
    def of(
        cls,
        config: TrainConfig,
        data: Data,
        steps: DatasetSteps,
        source: ModelSource,
        detokenizer: Detokenizer,
        metrics: ChosenMetrics,
        objective: Objective,
    ) -> "Benchmarks":
        options = config.evaluation
        if objective.judge and len(data.eval_set):
            metrics = metrics._replace(on_text=[objective.judge, *metrics.on_text], is_default=False)
        if metrics.is_default:
            chosen = exams.default_exams(config, data, steps, detokenizer)
        else:
            sampling = objective.workload(config).sampling
            chosen = [
                exam._replace(sampling=sampling) for exam in exams.named_exams(config, data, metrics, detokenizer)
            ]
        shown = samples.choose(chosen, data.eval_set, detokenizer) if config.training.do_train else []
        general = GeneralPrompts.of(config, data.chat, source.context_length)
        mmlu = MMLU(options, config.hub, data.chat.tokenizer, source.context_length) if options.do_mmlu_eval else None
        return cls(detokenizer, chosen, metrics.is_default, shown, general, mmlu, steps)

    @property
    def rows_asked(self) -> set[int]:
        return {question.case.origin.row for exam in self.exams for question in exam.questions}

    def evaluation_size(self, eval_set: Dataset, model: AdaptedModel, world: World, is_fast: bool) -> EvaluationSize:
        """What these and the loss of `eval_set` ask of one rank."""
        tokens = int(eval_set.column("tokens").sum())
        tokens += sum(group.token_count for group in self.mmlu.groups) if self.mmlu else 0
        shares = self._shares_of_requests(world.size)
        answering = max(bytes_at_full_speed(model, share, world.device, is_padded=not is_fast) for share in shares)
        return EvaluationSize(tokens // world.size, answering)

    def try_out(self, metrics: ChosenMetrics, objective: Objective, workload: Workload) -> None:
        """Score the data's own answers, so that a fault in a metric or a reward shows before any weight is read."""
        metrics.try_on(self._answered([question for exam in self.exams[:1] for question in exam.questions]))
        if not objective.judge or not workload.sampling:
            return
        train_set = self.steps.dataset
        indices = np.linspace(0, len(train_set) - 1, min(len(train_set), _ROWS_SURVEYED)).astype(int)
        references = self._answered([Question.last_of(train_set, index, self.detokenizer) for index in indices])
        objective.judge.try_on(references, workload.sampling.group_size)
        if self.exams:
            objective.judge.try_ungrouped(self._answered(self.exams[0].questions))

    def _shares_of_requests(self, ranks: int) -> Iterator[list[Request]]:
        """Each rank's share of each batch of prompts that an evaluation has the model answer."""
        scored = [request for exam in self.exams for request in exam.requests()]
        general = general_prompts.requests_for(self.general_prompts.measured)
        for batch in batches_of(scored or samples.requests_for(self.samples), general):
            for share in shares_of(batch, ranks):
                yield [batch[index] for index in share]

    def _answered(self, questions: list[Question]) -> list[Answer]:
        state = self.steps.state_after(0)
        return [question.answered_by_reference()._replace(trainer_state=state) for question in questions]


def check_score_names(options: EvaluationOptions, objective: Objective) -> None:
    """That each held-out score has a name of its own, and that one of them ranks."""
    of_objective = ["loss", *objective.eval_metrics(0.0), *objective.metric_names]
    if objective.judge:
        of_objective = [objective.judge.name, *objective.judge.log_keys]
    of_answers = metric_names.score_names(options.val_metrics)
    for name in of_answers:
        if name in (*of_objective, "examples"):
            raise UsageError(f"--val_metrics has a function called {name}, and eval_{name} is taken. Rename it.")
    if options.metric_for_best_model not in of_objective + of_answers:
        raise UsageError(
            f"--metric_for_best_model cannot be {options.metric_for_best_model!r}. Choose from "
            f"{', '.join(of_objective + of_answers)}, or add it to --val_metrics and give its name alone."
        )
