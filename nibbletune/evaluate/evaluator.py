"""Held-out loss, scores of answers and MMLU, on any number of ranks and in constant memory."""

import math
from collections import Counter
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from nibbletune.data.dataset import Dataset
from nibbletune.data.packing import Batch
from nibbletune.engine.engine import Engine
from nibbletune.evaluate import drift, general_prompts
from nibbletune.evaluate.answerer import Answerer
from nibbletune.evaluate.benchmarks import Benchmarks
from nibbletune.evaluate.examiner import Examiner
from nibbletune.evaluate.mmlu import MMLU
from nibbletune.evaluate.row_scores import RowScore, worst_first
from nibbletune.io import bars
from nibbletune.objectives.objective import BatchLoss, Objective
from nibbletune.runs.state import LogLine


class Evaluator:
    """Measures the model that the engine holds at the moment."""

    def __init__(self, engine: Engine, objective: Objective, eval_set: Dataset, benchmarks: Benchmarks) -> None:
        self.engine = engine
        self.world = engine.world
        self.objective = objective
        self.eval_set = eval_set
        self.mmlu = benchmarks.mmlu
        self.general_prompts = drift.prompts_to_ask(engine, benchmarks)
        self.answerer = Answerer(engine, benchmarks.detokenizer)
        self.examiner = Examiner(self.answerer, benchmarks)
        self._row_scores: dict[int, list[RowScore]] = {}  # Of the last evaluation, under its step.

    def answering_at_once(self, step: int, with_scores: bool = True) -> AbstractContextManager[None]:
        """For a block that asks the exams, the report's samples and the general prompts of the adapter of `step`."""
        general = general_prompts.requests_for(self.general_prompts)
        return self.answerer.in_advance(self.examiner.requests(step, with_scores), general)

    def held_out_loss(self, step: int) -> LogLine:
        """`eval_loss` and the objective's metrics, if there are any. The adapter is that of `step`."""
        if not len(self.eval_set) or self.objective.judge:
            return {}
        losses, loss_counts, means = self._score_groups()
        self._row_scores = {step: worst_first(self.eval_set, losses, loss_counts)}
        loss = float(losses.sum()) / float(loss_counts.sum())
        if not math.isfinite(loss):
            return {"eval_loss": None}
        figures = {"loss": loss} | self.objective.eval_metrics(loss) | means
        return {f"eval_{name}": value for name, value in figures.items()}

    def row_scores(self, step: int) -> list[RowScore]:
        """Each held-out row's loss, the worst first. The adapter is that of `step`, and usually just scored."""
        if step not in self._row_scores:
            self.held_out_loss(step)
        return self._row_scores.get(step, [])

    def run_benchmarks(self, step: int) -> LogLine:
        """The scores of generated answers, and of MMLU. The adapter is that of `step`."""
        return self.examiner.results(step) | (self._score_mmlu(self.mmlu) if self.mmlu else {})

    def _score_groups(self) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
        """Each group's sum of losses, what that is divided by, and the means of the objective's metrics."""
        objective = self.objective
        size = len(self.eval_set)
        losses = np.zeros(size)
        loss_counts = np.zeros(size)
        totals = torch.zeros(len(objective.metric_names), dtype=torch.float64, device=self.world.device)
        counts = Counter[str]()

        def score(batch: Batch) -> BatchLoss:
            scores = objective.checked(objective.batch_loss(self.engine.policy, batch))
            count(len(set(scores.group_of_loss)) * self.world.size)
            return scores

        with bars.counting("Evaluating", size) as count:
            for start in range(0, size, objective.rows_evaluated_at_once):
                end = min(start + objective.rows_evaluated_at_once, size)
                with self.engine.evaluating():
                    groups = objective.held_out([self.eval_set[index] for index in range(start, end)], self.engine)
                counts.update(objective.counts(groups))
                loss_counts[start:end] = [objective.count([group]) for group in groups]
                for batch, scores in self.engine.score(groups, score):
                    for total, name in zip(totals, objective.metric_names, strict=True):
                        total.add_(scores.metric_sums[name].to(total))
                    if len(batch.labels):  # FSDP's filler has none.
                        places = scores.group_of_loss - self.eval_set.first_index
                        np.add.at(losses, places, scores.losses.double().cpu().numpy())

        sums = np.sum(self.world.all_gather(totals.tolist()), axis=0).tolist()
        means = {
            name: total / counts[name] for name, total in zip(objective.metric_names, sums, strict=True) if counts[name]
        }
        return np.sum(self.world.all_gather(losses), axis=0), loss_counts, means

    def _score_mmlu(self, mmlu: MMLU) -> LogLine:
        def letter_logits(batch: Batch) -> Tensor:
            count(len(batch.labels) * self.world.size)
            return self.engine.policy.logits(batch, mmlu.letter_ids)

        picks: dict[int, int] = {}
        with bars.counting("Scoring MMLU", len(mmlu.groups)) as count:
            for batch, logits in self.engine.score(mmlu.groups, letter_logits):
                picks.update(zip(batch.group_indices().tolist(), logits.argmax(1).tolist(), strict=True))
        return mmlu.score(self.world.merge(picks))
