"""The run's own score, of the answers that a server's file gives to the held-out prompts."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from nibbletune.base.llama_cpp.repository import open_repository
from nibbletune.base.source import ModelSource
from nibbletune.config.metrics import user_functions
from nibbletune.config.options import DecodingOptions
from nibbletune.data.dataset import Data
from nibbletune.devices import allocator
from nibbletune.evaluate import exams
from nibbletune.evaluate.exams import Exam
from nibbletune.export.rows import Rows
from nibbletune.generation import setup
from nibbletune.generation.prompts import Prompt
from nibbletune.io import bars, console
from nibbletune.io.errors import UsageError, brief
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.weights import WeightSizes
from nibbletune.objectives.registry import objective_class
from nibbletune.sampling.requests import SamplingSettings
from nibbletune.sampling.text import Detokenizer, stop_ids
from nibbletune.scoring.chosen import ChosenMetrics
from nibbletune.scoring.scores import Answer, Score, headline, name_in
from nibbletune.scoring.tally import tallies_in
from nibbletune.scoring.user_metric import MetricFault

_MOST_QUESTIONS = 128  # Unless the export's own --val_metrics asks. A server answers one at a time.
_ANSWERS_AT_ONCE = 32
_NAMED_ROWS = 5


class Scorer:
    """The exams that the run sat. Creating it tries the metrics, and reads no weight."""

    def __init__(self, rows: Rows, data: Data) -> None:
        self.job = rows.job
        self.config = rows.config
        self.data = data
        self.objective = objective_class(self.config.objective.objective)
        self.steps = self.objective.steps_over(data.train_set, self.config)
        self.state = self.steps.state_after(self.steps.total)
        self.detokenizer = Detokenizer(data.chat, stop_ids(data.chat, self.job.source))
        named = self.job.options.val_metrics
        self.is_asked_for = bool(named)
        self.exams = _without_pictures(self._named_exams(named) if named else self._recorded_exams())
        context = self.job.source.context_length
        self.requests = [request.within(context) for exam in self.exams for request in exam.requests()]

    def scores(self, file_name: str, completions: Sequence[list[int]]) -> dict[str, float]:
        """As run.json has them, given the ids of a file's answer to each of the `requests`."""
        remaining = iter(completions)
        scores: list[Score] = []
        for exam in self.exams:
            answers = [
                Answer(case, self.detokenizer.answer(prompt.ids, ids), ids, self._is_cut(ids), self.state)
                for (prompt, case), ids in zip(exam.questions, remaining, strict=False)
            ]
            for metric in exam.metrics:
                try:
                    scores += metric(answers)
                except MetricFault as fault:
                    console.notice(f"{fault} The export goes on without that score.")
        self._name_wrong_rows_if_worse(file_name, headline(scores))
        return {key: value for score in scores for key, value in score.as_results().items()}

    def scores_of(self, path: Path) -> dict[str, float]:
        """Where no server is asked, our own sampler answers from the file or folder. That is never worth the export."""
        if not self.requests:
            return {}
        completions: list[list[int]] = []
        try:
            fits = allocator.fits(lambda: completions.extend(self._sampled(path)))
        except UsageError as error:
            console.notice(f"the answers of {path.name} are not scored: {error}")
            return {}
        if not fits:
            console.notice(f"the free memory cannot hold {path.name}, so its answers are not scored.")
            return {}
        return self.scores(path.name, completions)

    def _name_wrong_rows_if_worse(self, file_name: str, score: Score | None) -> None:
        """The run has recorded how many it got right, but not which. Counts of different rows do not compare."""
        run = self.job.adapter.record
        if not score or not run:
            return
        trained = tallies_in(run.results).get(name_in(run.results, score.name))
        if not trained or trained.total != len(score.marks) or score.value >= trained.share:
            return
        places = [mark.answer.case.origin.place for mark in score.marks if not mark.value]
        more = f"; and {len(places) - _NAMED_ROWS:,} more" if len(places) > _NAMED_ROWS else ""
        console.notice(
            f"{file_name} scores lower than the trained model. It is wrong on {'; '.join(places[:_NAMED_ROWS])}{more}."
        )

    def _sampled(self, path: Path) -> list[list[int]]:
        """The model is held as it is stored, with no dequantized copies."""
        job = self.job
        prompts = [Prompt(request.ids, question="") for request in self.requests]
        longest = max(request.max_new_tokens for request in self.requests)
        decoding = DecodingOptions(max_new_tokens=longest, batch_size=_ANSWERS_AT_ONCE)
        settings = SamplingSettings(self.detokenizer.stop_ids, self.detokenizer.has_stop_string)
        with TemporaryDirectory() as cache:
            source = ModelSource(open_repository(str(path), replace(job.adapter.hub, cache_dir=cache)))
            model = setup.empty_model(None, source, None, job.device)
            size = WeightSizes(model, [job.device]).on_device(MemoryPlan(token_budget=0))
            if job.device.type == "cpu" and size > allocator.free_in_host() * allocator.USABLE_SHARE:
                raise MemoryError  # The system would not say so, but end the process.
            policy, capacity = setup.load_policy(model, None, job.chat, prompts, decoding, job.device)
            with bars.counting("Answering held-out prompts", len(prompts)) as count:
                answered = policy.sample(self.requests, settings, capacity._replace(copy_bytes=0), lambda *_: count(1))
        return [completion.ids for completion in answered]

    def _recorded_exams(self) -> list[Exam]:
        """A run's record may be anyone's, so a function runs only if --val_metrics names it."""
        config = self.config
        recorded = dict.fromkeys((*config.objective.reward_funcs, *config.evaluation.val_metrics))
        functions = user_functions(recorded)
        if functions:
            console.notice(f"to score the files by the run's own code, pass --val_metrics {shlex.join(functions)}.")
        try:
            if recorded:
                chosen = self._named_exams([name for name in recorded if name not in functions])
            else:
                chosen = exams.default_exams(config, self.data, self.steps, self.detokenizer)
        except (UsageError, ImportError) as error:
            console.notice(f"the files' answers are not scored: {brief(error)}")
            return []
        if any(len(exam.questions) > _MOST_QUESTIONS for exam in chosen):
            console.notice(f"each file answers at most {_MOST_QUESTIONS} prompts. With --val_metrics, it answers all.")
        return list(map(_thinned, chosen))

    def _named_exams(self, names: Sequence[str]) -> list[Exam]:
        metrics = ChosenMetrics.named(names)
        chosen = exams.named_exams(self.config, self.data, metrics, self.detokenizer)
        references = [question.answered_by_reference() for exam in chosen[:1] for question in exam.questions]
        metrics.try_on([reference._replace(trainer_state=self.state) for reference in references])
        return [exam._replace(sampling=self.objective.workload(self.config).sampling) for exam in chosen]

    def _is_cut(self, ids: list[int]) -> bool:
        return not ids or ids[-1] not in self.detokenizer.stop_ids


def _without_pictures(chosen: list[Exam]) -> list[Exam]:
    """A file answers from token ids, which hold no picture."""
    kept = [
        exam._replace(questions=[question for question in exam.questions if min(question.prompt.ids) >= 0])
        for exam in chosen
    ]
    if kept != chosen:
        console.notice("the files' answers to prompts with pictures are not scored. Their KL covers those rows.")
    return [exam for exam in kept if exam.questions]


def _thinned(exam: Exam) -> Exam:
    """With at most so many questions, from all over the set."""
    step = math.ceil(len(exam.questions) / _MOST_QUESTIONS)
    return exam._replace(questions=exam.questions[::step])
