"""The score of the answers to --prompts_file."""

from collections.abc import Sequence

from nibbletune.generation.assistant import Result
from nibbletune.generation.prompts import Prompt, Prompter
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.report.figures import figure
from nibbletune.scoring import builtin
from nibbletune.scoring.chosen import ChosenMetrics
from nibbletune.scoring.scores import Answer, Case, Metric
from nibbletune.scoring.tool_calls import ToolCalls
from nibbletune.scoring.user_metric import MetricFault

_ROWS_SURVEYED = 256  # To see what the references are like.


class Scorer:
    """Making one chooses the metrics, and tries them on the references."""

    def __init__(self, names: Sequence[str], prompts: Sequence[Prompt], prompter: Prompter) -> None:
        self.tokenizer = prompter.chat.tokenizer
        self.cases = [Case(prompt.origin, prompt.reference) for prompt in prompts if prompt.origin]
        self.metrics: list[tuple[Metric, Sequence[int]]] = []  # Each with the rows that it scores.
        if not self.cases:
            return
        chosen = ChosenMetrics.named(names)
        calls = [row for row, prompt in enumerate(prompts) if prompt.is_call]
        if chosen.on_calls and not calls:
            raise UsageError("--val_metrics tool_calls needs a row whose last answer is a call. Choose another.")
        if calls and (chosen.on_calls or chosen.is_default):
            self.metrics.append((ToolCalls(prompter.detokenizer.last_answer), calls))

        self.metrics += [(metric, range(len(prompts))) for metric in chosen.on_text]
        if chosen.on_text:  # A row with no reference has its question stand in for an answer.
            chosen.try_on([self._answer(case, case.reference or case.origin.question) for case in self.cases])
        texts = [row for row, prompt in enumerate(prompts) if prompt.reference is not None and not prompt.is_call]
        if texts and chosen.is_default:
            self.metrics += [(metric, texts) for metric in self._suited_to(texts)]

    def show(self, results: Sequence[Result]) -> None:
        """On stderr, since stdout may hold the answers."""
        for key, suffix in (("answer", ""), ("base_answer", " (base)")):
            if not self.metrics or key not in results[0]:
                continue
            answers = [self._answer(case, result[key]) for case, result in zip(self.cases, results, strict=True)]
            for metric, rows in self.metrics:
                _show(metric, [answers[row] for row in rows], suffix)

    def _suited_to(self, rows: list[int]) -> list[Metric]:
        references = [str(self.cases[row].reference) for row in rows[:_ROWS_SURVEYED]]
        suited = builtin.suited_to(references, builtin.are_short([len(self._ids(text)) for text in references]))
        if not suited:
            console.notice("long answers seldom match their references exactly. --val_metrics has other scores.")
        return suited or [builtin.ON_TEXT["exact_match"]]

    def _answer(self, case: Case, text: str) -> Answer:
        """Its ids are made from its text, which is all that a file holds of the answers from before a kill."""
        return Answer(case, text, self._ids(text))

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _show(metric: Metric, answers: list[Answer], suffix: str) -> None:
    try:
        for score in metric(answers):
            console.say(console.table({score.name + suffix: str(score.tally or figure(score.value))}))
    except MetricFault as fault:  # It is not worth the answers.
        console.notice(str(fault))
