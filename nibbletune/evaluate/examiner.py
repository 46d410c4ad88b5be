"""The model sits the exams: it answers on all ranks, and the first rank scores the answers."""

from collections.abc import Sequence

from nibbletune.engine.engine import Engine
from nibbletune.evaluate.answers import Question, ask
from nibbletune.evaluate.benchmarks import Benchmarks
from nibbletune.evaluate.exams import Exam
from nibbletune.io import console
from nibbletune.io.errors import Failure
from nibbletune.runs.state import LogLine
from nibbletune.scoring.scores import Answer, Score
from nibbletune.scoring.user_metric import MetricFault


class Examiner:
    """Scores the answers of the model that the engine holds. A `step` says whose adapter that is."""

    def __init__(self, engine: Engine, benchmarks: Benchmarks) -> None:
        self.engine = engine
        self.detokenizer = benchmarks.detokenizer
        self.exams = benchmarks.exams
        self.steps = benchmarks.steps
        self.row_count = len(benchmarks.rows_asked)
        self.is_optional = benchmarks.are_exams_default
        self._scores: dict[int, list[Score]] = {}  # Of the last sitting, under its step.
        self._answers: dict[int, Answer] = {}  # Of that sitting, by the identity of their cases.
        if self.exams and self.is_optional and not engine.sharding.can_hold_model:
            console.notice(
                "answers are not scored: no rank can hold the whole model, so that is slow. --val_metrics asks for it."
            )
            self.exams = []

    def scores(self, step: int) -> list[Score]:
        if step not in self._scores:
            self._answers.clear()
            self._scores = {step: [score for exam in self.exams for score in self._sit(exam, step)]}
        return self._scores[step]

    def results(self, step: int) -> LogLine:
        """The scores, as run.json has them."""
        scores = self.scores(step)
        if not scores:
            return {}
        results: LogLine = {"eval_examples": self.row_count}
        for score in scores:
            results |= score.as_results()
        return results

    def answers(self, questions: Sequence[Question], lengths: Sequence[int], step: int) -> list[Answer] | None:
        """As `ask` gives them. Questions that this adapter has just answered in an exam are not asked again."""
        keys = [id(question.case) for question in questions]
        known = self._answers if step in self._scores else {}
        if all(key in known for key in keys):
            return [known[key] for key in keys]
        return ask(self.engine, self.detokenizer, questions, lengths)

    def _sit(self, exam: Exam, step: int) -> list[Score]:
        answers = ask(self.engine, self.detokenizer, exam.questions, exam.answer_lengths())
        if answers is not None:
            answers = [answer._replace(trainer_state=self.steps.state_after(step)) for answer in answers]
            self._answers |= {id(answer.case): answer for answer in answers}
            return self.engine.world.from_main(lambda: _scored(exam, answers, step))
        if not self.is_optional:
            raise Failure(
                "there is no memory to answer the held-out prompts. Free some and resume, or leave out --val_metrics."
            )
        console.notice("there is no memory to answer the held-out prompts, so answers are not scored.")
        return []


def _scored(exam: Exam, answers: list[Answer], step: int) -> list[Score]:
    scores = []
    for metric in exam.metrics:
        try:
            scores += metric(answers)
        except MetricFault as fault:
            if not step:
                raise
            console.notice(f"{fault} The run goes on without that score of step {step:,}.")  # It is not worth the run.
    return scores
