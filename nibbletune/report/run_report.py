"""A run's report.html, which is written again after every evaluation."""

from nibbletune import runs
from nibbletune.engine.engine import Engine
from nibbletune.evaluate.row_scores import RowScore
from nibbletune.io import console
from nibbletune.memory import advice
from nibbletune.report import charts, examples, findings, page, summary
from nibbletune.report.figures import named_scores
from nibbletune.runs.state import LogLine, TrainState
from nibbletune.train.job import Job
from nibbletune.train.loop import Callback
from nibbletune.train.run_dir import RunDir

_QUOTES_DATA = "This page quotes your data; no other file of the run does. Check it before you share the folder"


class Report(Callback):
    """Making one asks the model for its sample answers from before training."""

    def __init__(self, job: Job, engine: Engine, run: RunDir) -> None:
        self.job = job
        self.engine = engine
        self.run = run
        self.overview = summary.describe(job) | advice.describe(engine.planner, engine.plan)
        self.held_out_in_training = job.data.held_out_in_training()
        self.samples = self._sample_answers("Before" if job.initial_adapter else "Before (the base)")

    def on_evaluation(self, state: TrainState) -> None:
        total = self.job.steps.total
        if state.step < total:
            latest = state.evaluations[-1] if state.evaluations and state.step else {}
            self._write(state, f"Step {state.step:,} of {total:,}", latest, worst_rows=[])

    def finish(self, state: TrainState, scores: LogLine, row_scores: list[RowScore]) -> None:
        """Write the last page, with the trained model's answers, and repeat its warnings on the terminal."""
        if self.samples:
            self.samples |= self._sample_answers("After")
        worst_rows = examples.worst_rows(row_scores, self.job.data.eval_set, self.job.benchmarks.questions)
        self._write(state, f"Finished at step {state.step:,}", scores, worst_rows)
        for warning in self._warnings(state):
            console.notice(warning)

    def _sample_answers(self, heading: str) -> examples.Columns:
        return examples.sample_answers(self.engine, self.job.data.eval_set, self.job.benchmarks.questions, heading)

    def _warnings(self, state: TrainState) -> list[str]:
        found = findings.warnings(state, self.run.history)
        collapse = self.job.objective.find_collapse(self.run.history)
        if collapse:
            found.append(collapse)
        if self.held_out_in_training:
            found.append(
                f"The training data also has {console.counted(self.held_out_in_training, 'held-out row')}, so the "
                "held-out scores are too good. Remove the duplicates."
            )
        return found

    def _write(self, state: TrainState, status: str, scores: LogLine, worst_rows: list[dict[str, str]]) -> None:
        job = self.job
        if not job.world.is_main:
            return
        now = named_scores(scores)
        page.write_page(
            self.run.folder() / runs.REPORT,
            name=self.run.path.name,
            status=f"{status}. {_QUOTES_DATA}",
            findings=findings.good_news(state) + self._warnings(state),
            scores=[(name, before, now.get(name, "")) for name, before in named_scores(state.before).items()],
            curves=charts.of_a_run(self.run.history, job.objective.metrics) if state.step else "",
            samples=[dict(zip(self.samples, row, strict=True)) for row in zip(*self.samples.values(), strict=True)],
            worst=worst_rows,
            summary=self.overview,
            command=page.command_line(job.config, job.world.size),
        )
