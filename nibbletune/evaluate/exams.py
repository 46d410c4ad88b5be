"""Which held-out prompts the model is asked, and how its answers are scored. That is settled before weights are read.

Metrics that the user names are taken on every held-out row. With none named, short answers and tool calls are scored
all the same, on as many rows as add about a tenth to the run's time.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nibbletune.config.options import TrainConfig
from nibbletune.data.dataset import Data, Dataset
from nibbletune.data.groups import CHOSEN
from nibbletune.data.notes import Note
from nibbletune.data.packing import common_prefix
from nibbletune.data.steps import DatasetSteps
from nibbletune.evaluate.answers import Prompt, Question
from nibbletune.io import console
from nibbletune.io.errors import BadRow, UsageError
from nibbletune.memory.workload import Sampling
from nibbletune.sampling.requests import Request
from nibbletune.sampling.text import Detokenizer
from nibbletune.scoring import builtin
from nibbletune.scoring.chosen import ChosenMetrics
from nibbletune.scoring.scores import Metric
from nibbletune.scoring.tool_calls import ToolCalls

_ROOM_FOR_FREE_FORM = 256  # Tokens.
_ROWS_SURVEYED = 256  # To see what the answers are like.
_FEWEST_ROWS = 16
_SHARE_OF_THE_RUN = 0.1
# Times, in units of one token's forward pass in a full micro-batch.
_TRAINED_TOKEN = 2.5
_SAMPLED_TOKEN = 3.5
_REST_OF_A_RUN = 10_000  # Imports, loading, checks and saving.
_EVALUATIONS = 5


class Exam(NamedTuple):
    """Questions, and the metrics that score their answers."""

    questions: list[Question]
    metrics: Sequence[Metric]
    cutoff_len: int | None
    sampling: Sampling | None = None  # If the run samples, answers get the same room here.

    def requests(self) -> list[Request]:
        lengths = self._answer_lengths()
        return [Request(question.prompt.ids, length) for question, length in zip(self.questions, lengths, strict=True)]

    def _answer_lengths(self) -> list[int]:
        if self.sampling:
            return [self.sampling.room_after(len(question.prompt.ids)) for question in self.questions]
        least = _ROOM_FOR_FREE_FORM if any(metric.is_free_form for metric in self.metrics) else 0
        lengths = [max(least, question.prompt.room) for question in self.questions]
        return [min(length, self.cutoff_len or length) for length in lengths]


class _Calls(NamedTuple):
    """The questions whose references call a tool, and how many more have a call that cannot be read."""

    questions: list[Question]
    unreadable: int


def named_exams(config: TrainConfig, data: Data, metrics: ChosenMetrics, detokenizer: Detokenizer) -> list[Exam]:
    """Those of --val_metrics, and of an objective's rewards."""
    rows = _HeldOutRows(data.eval_set, detokenizer)
    cutoff_len = config.prompts.cutoff_len
    exams = []
    if metrics.on_text:
        questions = rows.last_answers(rows.answered)
        if not questions:
            raise UsageError(
                "every held-out answer is cut, so --val_metrics has none to compare with. Raise --cutoff_len."
            )
        _notice_cut(len(rows.answered) - len(questions))
        exams.append(Exam(questions, metrics.on_text, cutoff_len))
    if metrics.on_calls:
        tool_calls = ToolCalls(detokenizer.last_answer)
        questions, unreadable = rows.calls(rows.answered, tool_calls)
        _notice_unreadable(unreadable)
        if not questions:
            raise UsageError(
                "--val_metrics tool_calls needs a held-out row with a whole call. Raise --val_set_size or --cutoff_len."
            )
        exams.append(Exam(questions, [tool_calls], cutoff_len))
    return exams


def default_exams(config: TrainConfig, data: Data, steps: DatasetSteps, detokenizer: Detokenizer) -> list[Exam]:
    """For calls, and for answers that are short. There may be none."""
    rows = _HeldOutRows(data.eval_set, detokenizer)
    shuffled = np.random.default_rng(config.training.order_seed).permutation(rows.answered).tolist()
    if not shuffled:
        return []
    tool_calls = _tool_calls_if_readable(detokenizer) if data.rows_with(Note.TOOLS) else None
    on_text = _metrics_for_short_answers(rows, shuffled[:_ROWS_SURVEYED], tool_calls)
    if not on_text and not tool_calls:
        return []

    def questions_of(indices: list[int]) -> tuple[_Calls, list[Question]]:
        calls = rows.calls(indices, tool_calls) if tool_calls else _Calls([], unreadable=0)
        texts = _without_calls(rows.last_answers(indices), tool_calls) if on_text else []
        return calls, texts

    count = len(shuffled)
    if config.training.do_train:
        shared = rows.shared_tokens(shuffled[:_ROWS_SURVEYED])
        by_row = (questions_of([index]) for index in shuffled)
        times = (_time_to_ask(calls.questions + texts, shared) for calls, texts in by_row)
        count = _rows_within(_SHARE_OF_THE_RUN * _time_of_run(data, steps, shared), times)
    if count < len(shuffled):
        names = ",".join(metric.name for metric in [tool_calls, *on_text] if metric)
        console.notice(
            f"to save time, the answers to {count:,} of the {len(shuffled):,} held-out rows are scored. "
            f"--val_metrics {names} scores all."
        )
    calls, texts = questions_of(sorted(shuffled[:count]))
    cutoff_len = config.prompts.cutoff_len
    _notice_unreadable(calls.unreadable)
    exams = [Exam(calls.questions, [tool_calls], cutoff_len)] if tool_calls and calls.questions else []
    if texts:
        _notice_cut(sum(map(rows.is_cut, shuffled[:count])))
        exams.append(Exam(texts, on_text, cutoff_len))
    return exams


class _HeldOutRows:
    """Makes questions of the held-out set's groups, which go by their indices."""

    def __init__(self, eval_set: Dataset, detokenizer: Detokenizer) -> None:
        self.eval_set = eval_set
        self.detokenizer = detokenizer
        self.answered = eval_set.with_side(CHOSEN)

    def is_text(self, index: int) -> bool:
        """Whether it is trained whole."""
        return not self.eval_set.holds_prompts and not self.eval_set.last_chosen(index).last_answer_start()

    def is_cut(self, index: int) -> bool:
        """Whether its last answer lacks a stop token, so that no whole answer could match it."""
        if self.eval_set.holds_prompts or self.is_text(index):
            return False
        return self.eval_set.last_chosen(index).ids[-1] not in self.detokenizer.stop_ids

    def last_answers(self, indices: Iterable[int]) -> list[Question]:
        return [Question.last_of(self.eval_set, index, self.detokenizer) for index in indices if not self.is_cut(index)]

    def calls(self, indices: Iterable[int], tool_calls: ToolCalls) -> _Calls:
        """A question for each answer that calls a tool, wherever it stands in its conversation."""
        questions = self.last_answers(indices) if self.eval_set.holds_prompts else self._all_answers(indices)
        calls = [tool_calls.read(question.case.reference or "") for question in questions]
        calling = [question for question, its_calls in zip(questions, calls, strict=True) if its_calls]
        return _Calls(calling, unreadable=calls.count(None))

    def _all_answers(self, indices: Iterable[int]) -> list[Question]:
        return [
            Question.of(prompt, self.eval_set.origin(index), self.detokenizer)
            for index in indices
            for sequence in self.eval_set.chosen(index)
            for prompt in Prompt.for_each_answer(sequence)
        ]

    def shared_tokens(self, indices: Sequence[int]) -> int:
        """The length of the beginning that they all have, such as a system prompt. It is computed only once."""
        first, *others = (self.eval_set[index].prompt() for index in indices)
        return min((common_prefix(first, other) for other in others), default=0)


def _tool_calls_if_readable(detokenizer: Detokenizer) -> ToolCalls | None:
    try:
        return ToolCalls(detokenizer.last_answer)
    except BadRow as fault:
        console.notice(f"tool calls are not scored, since their layout cannot be found: {fault}.")
        return None


def _metrics_for_short_answers(rows: _HeldOutRows, sample: Sequence[int], tool_calls: ToolCalls | None) -> list[Metric]:
    if any(map(rows.is_text, sample)) or sum(map(rows.is_cut, sample)) > len(sample) / 10:
        return []
    questions = _without_calls(rows.last_answers(sample), tool_calls)
    if not questions or any(question.case.reference is None for question in questions):
        return []
    if not builtin.are_short([len(question.prompt.reference) for question in questions]):
        return []
    return builtin.suited_to([str(question.case.reference) for question in questions], is_short=True)


def _without_calls(questions: list[Question], tool_calls: ToolCalls | None) -> list[Question]:
    return [question for question in questions if not tool_calls or not tool_calls.read(str(question.case.reference))]


def _notice_cut(count: int) -> None:
    if count:
        console.notice(f"scoring leaves out {console.counted(count, 'held-out answer')} that a length limit has cut.")


def _notice_unreadable(count: int) -> None:
    if count:
        console.notice(f"tool_calls leaves out {console.counted(count, 'call')} for a cut or an unusual name.")


def _time_of_run(data: Data, steps: DatasetSteps, shared: int) -> float:
    def own_tokens(dataset: Dataset) -> int:
        return int((dataset.column("tokens") - shared).clip(min=1).sum())

    epochs = steps.total / steps.per_epoch
    training = _TRAINED_TOKEN * (epochs * own_tokens(data.train_set) + steps.total * shared)
    return training + _EVALUATIONS * own_tokens(data.eval_set) + _REST_OF_A_RUN


def _time_to_ask(questions: Iterable[Question], shared: int) -> float:
    """Before training, when an answer is likely to fill its room, and after."""
    prompts = [question.prompt for question in questions]
    read = sum(2 * max(1, len(prompt.ids) - shared) for prompt in prompts)
    return read + _SAMPLED_TOKEN * sum(prompt.room + len(prompt.reference) for prompt in prompts)


def _rows_within(budget: float, times: Iterable[float]) -> int:
    """How many of the first rows to ask. Only those that have a question count towards the fewest."""
    count = 0
    asked = 0
    for time in times:
        budget -= time
        if budget < 0 and asked >= _FEWEST_ROWS:
            break
        count += 1
        asked += time > 0
    return count
