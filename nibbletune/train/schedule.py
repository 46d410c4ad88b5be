"""A run's two schedules: its learning rate, and when it logs, evaluates, saves and stops early."""

import math

import torch
import transformers

from nibbletune.cli import metric_names
from nibbletune.config.options import EvaluationOptions, OutputOptions, TrainingOptions
from nibbletune.data.steps import DatasetSteps
from nibbletune.io.errors import UsageError
from nibbletune.runs.state import LogLine, Ranking, TrainState

SECONDS_BETWEEN_SAVES = 300
_TIMED_CHECKPOINTS_KEPT = 2


class LearningRateSchedule:
    """transformers' schedules, one step further on, so that no step has a rate of zero."""

    def __init__(self, options: TrainingOptions, total_steps: int, warmup_steps: int) -> None:
        self.peak = options.learning_rate
        stand_in = torch.optim.SGD([torch.zeros(1)], lr=self.peak)
        name = "constant_with_warmup" if options.lr_scheduler_type == "constant" else options.lr_scheduler_type
        self._factor = transformers.get_scheduler(name, stand_in, warmup_steps + 1, total_steps + 1).lr_lambdas[0]

    def __call__(self, step: int) -> float:
        return self.peak * self._factor(step)


class EvalAndSaveSchedule:
    """What is due after a step."""

    def __init__(self, evaluation: EvaluationOptions, output: OutputOptions, steps: DatasetSteps) -> None:
        self.total = steps.total
        self.log_every = output.logging_steps
        self.patience = evaluation.early_stopping_patience
        self.keeps_best = evaluation.load_best_model_at_end
        self.ranking = Ranking.of(evaluation)
        self._ranks_by_answers = self.ranking.name in metric_names.score_names(evaluation.val_metrics)
        self.scores_every_evaluation = self._ranks_by_answers and bool(self.patience or self.keeps_best)
        self.eval_every = steps.in_epochs(evaluation.eval_epochs) if evaluation.eval_epochs else evaluation.eval_steps
        if self.eval_every is None:  # A quarter of the run, and more of a short one.
            self.eval_every = max(math.ceil(self.total / 4), min(10, self.total // 2), 2)
        # None saves by the clock.
        self.save_every = steps.in_epochs(output.save_epochs) if output.save_epochs else output.save_steps
        self.checkpoints_kept = output.save_total_limit
        if self.checkpoints_kept is None and self.save_every is None:
            self.checkpoints_kept = _TIMED_CHECKPOINTS_KEPT

    def require_ranked_score(self, first_evaluation: LogLine) -> None:
        ranks_by_rewards = "eval_loss" not in first_evaluation and bool(self.patience or self.keeps_best)
        if (self._ranks_by_answers or ranks_by_rewards) and self.ranking.key not in first_evaluation:
            raise UsageError(f"{self.ranking.name} gives no score, so it cannot rank. Change --metric_for_best_model.")

    def is_logged(self, step: int) -> bool:
        return step % self.log_every == 0 or step == self.total

    def is_evaluation_due(self, state: TrainState) -> bool:
        if not state.evaluations or state.evaluations[-1]["step"] == state.step:  # Nothing is held out, or it is done.
            return False
        return state.step == self.total or bool(self.eval_every and state.step % self.eval_every == 0)

    def is_save_due(self, state: TrainState, seconds_since_save: float) -> bool:
        if self.is_over(state) or state.step == self.kept_best(state).get("step"):
            return True
        if state.skipped_in_a_row:  # A save would push out a checkpoint from before the trouble.
            return False
        if self.save_every is None:
            return seconds_since_save > SECONDS_BETWEEN_SAVES
        return self.save_every > 0 and state.step % self.save_every == 0

    def is_over(self, state: TrainState) -> bool:
        return state.step >= self.total or self.is_out_of_patience(state)

    def is_out_of_patience(self, state: TrainState) -> bool:
        best = state.best(self.ranking)
        if not self.patience or not best:
            return False
        scored = [line for line in state.evaluations if self.ranking.key in line]  # A user's function may have failed.
        return sum(line["step"] > best["step"] for line in scored) >= self.patience

    def kept_best(self, state: TrainState) -> LogLine:
        """The evaluation whose adapter --load_best_model_at_end would finish with. Empty if there is none."""
        return (self.keeps_best and state.best(self.ranking)) or {}
