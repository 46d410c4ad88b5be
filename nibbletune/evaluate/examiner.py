"""The model sits the exams: it answers on all ranks, and the first rank scores the answers."""

from functools import cached_property

from nibbletune.evaluate import samples
from nibbletune.evaluate.answerer import Answerer
from nibbletune.evaluate.answers import Question
from nibbletune.evaluate.benchmarks import Benchmarks
from nibbletune.evaluate.exams import Exam
from nibbletune.io import console
from nibbletune.io.errors import Failure
from nibbletune.runs.state import LogLine
from nibbletune.sampling.requests import Request
from nibbletune.scoring.scores import Answer, Score
from nibbletune.scoring.user_metric import MetricFault


class Examiner:
    """Scores the answers of the model that the engine holds. A `step` says whose adapter that is."""

    def __init__(self, answerer: Answerer, benchmarks: Benchmarks) -> None:
        self.answerer = answerer
        self.engine = answerer.engine
        self._samples = benchmarks.samples
        self.exams = benchmarks.exams
        self.steps = benchmarks.steps
        self.row_count = len(benchmarks.rows_asked)
        self.is_optional = benchmarks.are_exams_default
        self._scores: dict[int, list[Score]] = {}  # Of the last sitting, under its step.
        self._answers: list[Answer] = []  # To the last exam of that sitting.
        if self.exams and self.is_optional and not self.engine.sharding.can_hold_model:
            console.notice(
                "answers are not scored: no rank can hold the whole model, so that is slow. --val_metrics asks for it."
            )
            self.exams = []

    def scores(self, step: int) -> list[Score]:
        if step not in self._scores:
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

    @cached_property
    def samples(self) -> list[Question]:
        """The questions whose answers the report shows."""
        if not self.engine.sharding.can_hold_model:  # They are not worth gathering every layer for every token.
            console.notice(
                "the report has no sample answers: no rank can hold the whole model, which each token needs."
            )
            return []
        return self._samples

    def sample_answers(self, step: int) -> list[Answer] | None:
        """None if the memory cannot hold one of them."""
        if self.samples and self._answers and step in self._scores:
            return samples.spread_over(self._answers)
        return self._ask(self.samples, samples.requests_for(self.samples))

    def requests(self, step: int, with_scores: bool = True) -> list[Request]:
        """What `scores` and then `sample_answers` have yet to ask."""
        if not self.exams or not with_scores:
            return samples.requests_for(self.samples)
        return [] if step in self._scores else [request for exam in self.exams for request in exam.requests()]

    def _ask(self, questions: list[Question], requests: list[Request]) -> list[Answer] | None:
        completions = self.answerer.complete(requests, "Answering held-out prompts")
        if completions is None:
            return None
        pairs = zip(questions, completions, strict=True)
        return [question.answered_by(completion, self.answerer.detokenizer) for question, completion in pairs]

    def _sit(self, exam: Exam, step: int) -> list[Score]:
        answers = self._ask(exam.questions, exam.requests())
        self._answers = answers or []
        if answers is not None:
            answers = [answer._replace(trainer_state=self.steps.state_after(step)) for answer in answers]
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
