"""A run's report.html, which is written again after every evaluation."""

from collections.abc import Sequence

from nibbletune import runs
from nibbletune.engine.engine import Engine
from nibbletune.evaluate.drift import Drift, GeneralAnswer
from nibbletune.evaluate.evaluator import Evaluator
from nibbletune.io import console
from nibbletune.memory import advice
from nibbletune.objectives.rollouts import Sample
from nibbletune.report import answer_findings, charts, examples, findings, page, summary
from nibbletune.report.figures import named_scores
from nibbletune.runs.state import LogLine, TrainState
from nibbletune.scoring.scores import headline
from nibbletune.train.job import Job
from nibbletune.train.loop import Callback, Trained
from nibbletune.train.run_dir import RunDir

_SAMPLES = "Held-out prompts"
_QUOTES_DATA = "This page quotes your data; no other file of the run does. Check it before you share the folder"


class Report(Callback):
    """Making one asks the model for its sample answers from before training."""

    def __init__(self, job: Job, engine: Engine, run: RunDir, evaluator: Evaluator, drift: Drift) -> None:
        self.job = job
        self.engine = engine
        self.run = run
        self.evaluator = evaluator
        self.drift = drift
        self.overview = summary.describe(job) | advice.describe(engine.planner, engine.plan)
        self.held_out_in_training = job.data.held_out_in_training()
        self.samples = [
            {"Question": examples.Illustrated.of(case.origin), "Reference": case.reference or ""}
            for _, case in evaluator.examiner.samples
        ]
        self.completions: dict[str, examples.Rows] = {}  # A table, under its title.
        self.general_answers: list[GeneralAnswer] = []
        if not run.resumed:
            evaluator.examiner.scores(step=0)  # The run needs them next, and the samples are among their answers.
        self._add_sample_answers("Before" if job.initial_adapter else "Before (the base)", step=0)

    def on_samples(self, step: int, samples: Sequence[Sample]) -> None:
        rows = examples.best_and_worst(samples)
        if rows:
            self.completions = {f"The best and worst completions of step {step:,}, with their rewards": rows}

    def on_evaluation(self, state: TrainState) -> None:
        total = self.job.steps.total
        if state.step < total:
            latest = state.evaluations[-1] if state.evaluations and state.step else {}
            self._write(
                state, f"Step {state.step:,} of {total:,}", latest, self._warnings(state), {_SAMPLES: self.samples}
            )

    def add_last_answers(self, step: int) -> None:
        """Ask the trained model, whose adapter is that of `step`."""
        self._add_sample_answers("After", step)
        self.general_answers = self.drift.answers()

    def finish(self, trained: Trained, scores: LogLine) -> None:
        """Write the last page, and repeat its warnings on the terminal."""
        job = self.job
        state = trained.state
        answer_scores = self.evaluator.examiner.scores(trained.adapter_step)
        counted_score = headline(answer_scores)
        row_scores = self.evaluator.row_scores(trained.adapter_step)

        tables = examples.mistakes(counted_score) if counted_score else {}
        tables[_SAMPLES] = self.samples
        tables["General prompts, far from the task"] = [
            {"Prompt": prompt, "Before": before, "After": after} for prompt, before, after in self.general_answers
        ]
        tables["Held-out rows with the highest loss"] = examples.worst_rows(
            row_scores, job.data.eval_set, job.benchmarks.detokenizer
        )
        has_remedy = job.config.training.general_kl_weight > 0
        warnings = [
            *answer_findings.warnings(state.before, answer_scores),
            *self._warnings(state),
            *answer_findings.forgetting(scores.get("general_kl"), self.general_answers, has_remedy),
        ]
        self._write(state, f"Finished at step {state.step:,}", scores, warnings, tables)
        for warning in warnings:
            console.notice(warning)

    def _add_sample_answers(self, heading: str, step: int) -> None:
        answers = examples.sample_answers(self.evaluator.examiner, step)
        for row, answer in zip(self.samples, answers, strict=True):
            row[heading] = answer

    def _warnings(self, state: TrainState) -> list[str]:
        objective = self.job.objective
        found = findings.warnings(state, self.run.history, objective.judged_by, self.job.steps.per_epoch)
        found += objective.warnings(self.run.history)
        if self.held_out_in_training:
            found.append(
                f"The training data also has {console.counted(self.held_out_in_training, 'held-out row')}, so the "
                "held-out scores are too good. Remove the duplicates."
            )
        return found

    def _write(
        self, state: TrainState, status: str, scores: LogLine, warnings: list[str], tables: dict[str, examples.Rows]
    ) -> None:
        job = self.job
        if not job.world.is_main:
            return
        right_answers = answer_findings.right_answers(state.before, scores)
        lead = [f"Held-out answers: {right_answers}."] if right_answers else []
        before = named_scores(state.before)
        now = named_scores(scores)
        page.write_page(
            self.run.folder() / runs.REPORT,
            name=self.run.path.name,
            status=f"{status}. {_QUOTES_DATA}",
            findings=lead + findings.good_news(state, job.objective.judged_by) + warnings,
            scores=[(name, before.get(name, ""), now.get(name, "")) for name in before | now],
            curves=charts.of_a_run(self.run.history, charts.panels_for(job.objective)) if state.step else "",
            tables=self.completions | tables,
            summary=self.overview,
            command=page.command_line(job.config, job.world.size),
        )
