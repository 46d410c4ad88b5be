"""The built-in metrics on an answer's text. Each judges what follows any reasoning."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, NoReturn

import numpy as np

from nibbletune.config.metrics import METRICS, SHORT_ANSWER_TOKENS
from nibbletune.data.chat.reasoning import THINK
from nibbletune.scoring.scores import Answer, Metric, Score

# A dash after a word, a number or a bracket is no sign. A comma belongs to a number only before three digits.
_SIGN = r"(?<![\w)])[-−][$€£]?"
_DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*\.\d+|\d+"
_NUMBER = re.compile(
    rf"(?P<time>\d+(?::\d\d)+)|(?P<sign>{_SIGN})?(?P<digits>{_DIGITS})(?:/(?P<under>[1-9]\d*))?", re.ASCII
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_NO_JSON = object()


def after_reasoning(text: str) -> str:
    """The answer proper. Reasoning that never ends leaves none."""
    block = THINK.block(text)
    if block:
        return text[block.end() :].strip()
    return "" if text.lstrip().startswith(THINK.opening.strip()) else text.strip()


def exact_match(answer: str, reference: str) -> bool:
    return answer == reference


def final_number(answer: str, reference: str) -> bool | None:
    """Whether their last numbers have the same value."""
    wanted = _last_number(reference)
    return None if wanted is None else _last_number(answer) == wanted


def valid_json(answer: str, reference: str) -> bool:
    return _json_value(answer) is not _NO_JSON


def equal_json(answer: str, reference: str) -> bool | None:
    """Neither spacing, nor the order of keys, nor a number's spelling counts."""
    wanted = _json_value(reference)
    return None if wanted is _NO_JSON else _json_value(answer) == wanted


def _last_number(text: str) -> Fraction | str | None:
    """A time of day stays text."""
    numbers = list(_NUMBER.finditer(_LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",")))
    if not numbers:
        return None
    last = numbers[-1]
    if last["time"]:
        return last["time"].lstrip("0")
    size = Fraction(Decimal(last["digits"].replace(",", ""))) / Fraction(Decimal(last["under"] or 1))
    return -size if last["sign"] else size


def _json_value(text: str) -> Any:
    def number(spelling: str) -> tuple[Decimal]:
        return (Decimal(spelling),)  # Bare, 1 would equal true.

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"JSON has no {constant}")

    try:
        return json.loads(text, parse_int=number, parse_float=number, parse_constant=refuse)
    except (ValueError, RecursionError, ArithmeticError):
        return _NO_JSON


@dataclass
class RightOrWrong(Metric):
    """Judges each answer by its reference. The judge gives None for a reference that it has no use for."""

    judge: Callable[[str, str], bool | None]
    is_free_form: bool = False
    needs_reference: bool = True

    def __post_init__(self) -> None:
        self.name = self.judge.__name__

    def __call__(self, answers: Sequence[Answer]) -> list[Score]:
        answers = _with_references(answers) if self.needs_reference else answers
        return Score.of(self.name, answers, [self.judge(*_texts(answer)) for answer in answers])


class Bleu(Metric):
    """sacrebleu's score of the whole corpus, from 0 to 100."""

    name = "bleu"

    def __call__(self, answers: Sequence[Answer]) -> list[Score]:
        import sacrebleu

        pairs = [_texts(answer) for answer in _with_references(answers)]
        if not pairs:
            return []
        texts, references = zip(*pairs, strict=True)
        return [Score(self.name, sacrebleu.corpus_bleu(texts, [references]).score)]


class Rouge(Metric):
    """rouge-score's F-measures."""

    name = "rouge"

    def __call__(self, answers: Sequence[Answer]) -> list[Score]:
        from rouge_score.rouge_scorer import RougeScorer

        names = METRICS[self.name]
        scorer = RougeScorer(names)
        overlaps = [scorer.score(reference, text) for text, reference in map(_texts, _with_references(answers))]
        if not overlaps:
            return []
        return [Score(name, float(np.mean([overlap[name].fmeasure for overlap in overlaps]))) for name in names]


def _with_references(answers: Sequence[Answer]) -> list[Answer]:
    return [answer for answer in answers if answer.case.reference is not None]


def _texts(answer: Answer) -> tuple[str, str]:
    """The answer and its reference."""
    return after_reasoning(answer.text), after_reasoning(answer.case.reference or "")


ON_TEXT: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        RightOrWrong(exact_match),
        RightOrWrong(final_number, is_free_form=True),
        RightOrWrong(valid_json, needs_reference=False),
        RightOrWrong(equal_json),
        Bleu(),
        Rouge(),
    )
}


def are_short(token_counts: Sequence[int]) -> bool:
    """Whether nine in ten answers are such as labels, numbers or calls."""
    return bool(np.quantile(token_counts, 0.9, method="higher") <= SHORT_ANSWER_TOKENS)


def suited_to(references: Sequence[str], is_short: bool) -> list[Metric]:
    """The metrics that can tell right from wrong for such references. Long prose has none."""
    texts = [after_reasoning(reference) for reference in references]
    if all(isinstance(_json_value(text), dict | list) for text in texts):
        return [ON_TEXT["equal_json"], ON_TEXT["exact_match"]]
    if is_short:
        return [ON_TEXT["exact_match"]]
    if all(text.rstrip(".")[-1:].isdigit() for text in texts):
        return [ON_TEXT["final_number"]]
    return []
