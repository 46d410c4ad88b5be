"""Measuring a server's file on the run's held-out rows: its distance from the trained model, and its answers' score."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
from torch import Tensor

from nibbletune.base.llama_cpp.repository import open_repository
from nibbletune.base.source import ModelSource
from nibbletune.config.metrics import user_functions
from nibbletune.config.options import DecodingOptions
from nibbletune.data.dataset import Data
from nibbletune.devices import allocator
from nibbletune.evaluate import exams
from nibbletune.evaluate.exams import Exam
from nibbletune.export.rows import Missing, Rows
from nibbletune.export.streaming import StreamedModel
from nibbletune.export.verify import Distance
from nibbletune.generation import setup
from nibbletune.generation.prompts import Prompt
from nibbletune.io import bars, console
from nibbletune.io.errors import UsageError
from nibbletune.model.probe import TOP_TOKENS, divergences
from nibbletune.objectives.registry import objective_class
from nibbletune.sampling.requests import Request, SamplingSettings
from nibbletune.sampling.text import Detokenizer, stop_ids
from nibbletune.scoring.chosen import ChosenMetrics
from nibbletune.scoring.scores import Answer
from nibbletune.scoring.user_metric import MetricFault

Figures = dict[str, Any]
Kept = TypeVar("Kept")

_MEASURED_TOKENS = 4096
_LOGITS_AT_ONCE = 2**24
_ANSWERS_AT_ONCE = 32


class HeldOut:
    """The run's held-out rows. Creating it tries the metrics, and reads no weight."""

    def __init__(self, rows: Rows, data: Data) -> None:
        self.job = rows.job
        self.optimizations = rows.optimizations
        self.groups = rows.sample(data.eval_set, _MEASURED_TOKENS)
        self.detokenizer = Detokenizer(data.chat, stop_ids(data.chat, self.job.source))
        self.exams = _exams(rows, data, self.detokenizer)
        self.requests = [
            Request(question.prompt.ids, self._within_context(question.prompt.ids, length))
            for exam in self.exams
            for question, length in zip(exam.questions, exam.answer_lengths(), strict=True)
        ]

    @classmethod
    def of(cls, rows: Rows) -> "HeldOut | None":
        """None if the run held nothing out, or if its rows are not at hand."""
        if isinstance(rows.own, Missing):
            console.notice(f"{rows.own.reason}, so nothing is measured on held-out rows.")
            return None
        return cls(rows, rows.own) if len(rows.own.eval_set) else None

    def distance(self, streamed: StreamedModel) -> Figures:
        """At the tokens of the rows' answers."""
        trained, top_ids = self._trained
        chunks = iter(top_ids)
        measured = self._from_logprobs(
            streamed, lambda logprobs: (logprobs.gather(1, next(chunks)), logprobs.argmax(1))
        )
        logprobs, likeliest = map(torch.cat, zip(*measured, strict=True))
        agreement = float((likeliest == torch.cat(top_ids)[:, 0]).float().mean())
        distance = Distance(divergences(torch.cat(trained), logprobs).cpu(), agreement)
        return {f"eval_{name}": value for name, value in distance.figures().items()}

    def scores(self, completions: Sequence[list[int]] | None) -> Figures:
        """As run.json has them, given the ids of an answer to each of the `requests`."""
        if completions is None:
            return {}
        remaining = iter(completions)
        figures: Figures = {}
        for exam in self.exams:
            answers = [
                Answer(case, self.detokenizer.answer(prompt.ids, ids), ids, not self._has_stopped(ids))
                for (prompt, case), ids in zip(exam.questions, remaining, strict=False)
            ]
            for metric in exam.metrics:
                try:
                    scores = metric(answers)
                except MetricFault as fault:
                    console.notice(f"{fault} The export goes on without that score.")
                    continue
                for score in scores:
                    figures |= score.as_results()
        return figures

    def answers_from(self, path: Path, size: int) -> list[list[int]] | None:
        """By our own sampler, where no server is asked. It holds the file as it is stored, and no more."""
        job = self.job
        if not self.requests:
            return None
        if size > allocator.free_in_host():
            console.notice(f"{path.name} is larger than the free memory, so its answers are not scored.")
            return None
        prompts = [Prompt(request.ids, question="") for request in self.requests]
        longest = max(request.max_new_tokens for request in self.requests)
        decoding = DecodingOptions(max_new_tokens=longest, batch_size=_ANSWERS_AT_ONCE)
        with TemporaryDirectory() as cache:
            try:
                source = ModelSource(open_repository(str(path), replace(job.adapter.hub, cache_dir=cache)))
                model = setup.empty_model(None, source, None, job.device)
                policy, capacity = setup.load_policy(model, None, job.chat, prompts, decoding, job.device)
            except UsageError as error:
                console.notice(f"the answers of {path.name} are not scored: {error}")
                return None
            settings = SamplingSettings(self.detokenizer.stop_ids, self.detokenizer.has_stop_string)
            with bars.counting("Answering held-out prompts", len(prompts)) as count:
                completions = policy.sample(
                    self.requests, settings, capacity._replace(copy_bytes=0), lambda *_: count(1)
                )
        return [completion.ids for completion in completions]

    def _has_stopped(self, ids: list[int]) -> bool:
        return bool(ids) and ids[-1] in self.detokenizer.stop_ids

    def _within_context(self, prompt: list[int], length: int) -> int:
        context = self.job.source.context_length
        return min(length, context - len(prompt)) if context else length

    @cached_property
    def _trained(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The trained model's highest log-probabilities, and their tokens."""
        streamed = StreamedModel.unmerged(self.job)
        count = min(TOP_TOKENS, streamed.model.anatomy.vocab_size)
        logprobs, ids = zip(*self._from_logprobs(streamed, lambda logprobs: logprobs.topk(count)), strict=True)
        return logprobs, ids

    @bars.phase("Measuring on the held-out rows")
    def _from_logprobs(self, streamed: StreamedModel, keep: Callable[[Tensor], Kept]) -> list[Kept]:
        """What `keep` makes of the log-probabilities of the whole vocabulary, for a few labels at a time."""
        labels_at_once = max(1, _LOGITS_AT_ONCE // streamed.model.anatomy.vocab_size)
        with streamed.as_policy(self.optimizations) as policy:

            def in_chunks(hidden: Tensor, head: Any) -> list[Kept]:
                logits = (type(head).forward(head, chunk) for chunk in hidden.split(labels_at_once))
                return [keep(policy.logit_transform(chunk).log_softmax(1)) for chunk in logits]

            batches = policy.batches(self.groups, budget=sum(group.token_count for group in self.groups))
            return [kept for batch in batches for kept in policy.replacing_head(batch, in_chunks)[0]]


def _exams(rows: Rows, data: Data, detokenizer: Detokenizer) -> list[Exam]:
    """Those that the run sat. A run's record may be anyone's, so a function runs only if --val_metrics names it."""
    config = rows.config
    objective = objective_class(config.objective.objective)
    names = rows.job.options.val_metrics
    if not names:
        recorded = (*config.objective.reward_funcs, *config.evaluation.val_metrics)
        functions = user_functions(recorded)
        if functions:
            console.notice(f"to score the files by the run's own code, pass --val_metrics {shlex.join(functions)}.")
        names = tuple(name for name in recorded if name not in functions)
        if not recorded:
            return exams.default_exams(config, data, objective.steps_over(data.train_set, config), detokenizer)
    metrics = ChosenMetrics.named(list(dict.fromkeys(names)))
    chosen = exams.named_exams(config, data, metrics, detokenizer)
    metrics.try_on([question.answered_by_reference() for exam in chosen[:1] for question in exam.questions])
    return [exam._replace(sampling=objective.workload(config).sampling) for exam in chosen]
