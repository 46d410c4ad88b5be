"""What the report quotes: held-out answers, mistakes, the rows with the highest loss, and rewarded completions."""

import itertools
from collections import Counter
from collections.abc import Sequence

from nibbletune.data.dataset import Dataset
from nibbletune.data.origin import Origin
from nibbletune.evaluate.answers import Prompt
from nibbletune.evaluate.examiner import Examiner
from nibbletune.evaluate.row_scores import RowScore
from nibbletune.io import console
from nibbletune.objectives.rollouts import Sample
from nibbletune.pictures.decoding import thumbnail
from nibbletune.sampling.text import Detokenizer
from nibbletune.scoring.builtin import after_reasoning
from nibbletune.scoring.scores import Answer, Score

_GROUPS_SHOWN = 3
_WORST_SHOWN = 5
_CONFUSIONS_SHOWN = 12
_THUMBNAILS_SHOWN = 4  # Of one row.
_MOST_DISTINCT = 0.75  # Of the references. With more, they are no classes.
_SHOWN_CHARACTERS = 400

Rows = list[dict[str, str]]  # Each row's text under each heading.


class Illustrated(str):
    """A row's question, which the page shows below its pictures."""

    thumbnails: list[str]

    @classmethod
    def of(cls, origin: Origin) -> "Illustrated":
        question = cls(origin.question)
        question.thumbnails = list(filter(None, map(thumbnail, origin.pictures[:_THUMBNAILS_SHOWN])))
        return question


def sample_answers(examiner: Examiner, step: int) -> list[str]:
    """What the adapter of `step` answers."""
    answers = examiner.sample_answers(step)
    if answers is None:
        console.notice("there was no memory to answer the report's prompts.")
        return ["(out of memory)"] * len(examiner.samples)
    return [f"{answer.text} (...)" if answer.is_cut else answer.text for answer in answers]


def mistakes(score: Score) -> dict[str, Rows]:
    """A table, under its title: which answers are confused if there are few distinct ones, or else some wrong ones."""
    wrong = [mark.answer for mark in score.marks if not mark.value]
    references = Counter(_reference(mark.answer) for mark in score.marks)
    if len(references) > _MOST_DISTINCT * len(score.marks) or not any(references):
        return {"Some wrong answers": [_wrong_answer(answer) for answer in wrong[:_WORST_SHOWN]]}

    by_pair: dict[tuple[str, str], list[Answer]] = {}
    for answer in wrong:
        by_pair.setdefault((_reference(answer), after_reasoning(answer.text)), []).append(answer)
    commonest = sorted(by_pair.items(), key=lambda item: -len(item[1]))[:_CONFUSIONS_SHOWN]
    rows = [
        {
            "Reference": shortened(reference),
            "Answered": shortened(text),
            "Rows": f"{len(answers):,} of {references[reference]:,}",
            "For example": Illustrated.of(answers[0].case.origin),
        }
        for (reference, text), answers in commonest
    ]
    return {"The answers that are most often confused": rows}


def _reference(answer: Answer) -> str:
    return after_reasoning(answer.case.reference or "")


def _wrong_answer(answer: Answer) -> dict[str, str]:
    return {
        "Place": answer.case.origin.place,
        "Question": Illustrated.of(answer.case.origin),
        "Reference": shortened(answer.case.reference or ""),
        "Answered": shortened(answer.text),
    }


def worst_rows(scores: list[RowScore], eval_set: Dataset, detokenizer: Detokenizer) -> Rows:
    rows = []
    for score in scores[:_WORST_SHOWN]:
        origin = eval_set.origin(score.group)
        chosen = eval_set.chosen(score.group)
        sequences = chosen or eval_set[score.group].sequences  # A row that is labelled as bad has no chosen side.
        if eval_set.holds_prompts:
            answer = shortened(detokenizer.case_of_prompt(origin).reference or "")
        else:
            answer = shortened(detokenizer.whole_answer(*Prompt.of(sequences[-1])))
        rows.append(
            {
                "Loss": f"{score.loss:.3f}",
                "Place": origin.place,
                "Question": Illustrated.of(origin),
                "Its answer": answer if chosen else f"(to be avoided) {answer}",
            }
        )
    return rows


def extremes(samples: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    """The best and the worst completion of each group that is not tied. The widest gap is first."""
    rewarded = [sample for sample in samples if sample.reward is not None]
    groups = (list(group) for _, group in itertools.groupby(rewarded, lambda sample: id(sample.answer.case)))
    pairs = [(max(group, key=_reward), min(group, key=_reward)) for group in groups]
    pairs.sort(key=lambda pair: _reward(pair[1]) - _reward(pair[0]))
    return [(best, worst) for best, worst in pairs if best.reward != worst.reward]


def best_and_worst(samples: Sequence[Sample]) -> Rows:
    return [
        {"Question": Illustrated.of(best.answer.case.origin), "Best": with_reward(best), "Worst": with_reward(worst)}
        for best, worst in extremes(samples)[:_GROUPS_SHOWN]
    ]


def with_reward(sample: Sample, characters: int = _SHOWN_CHARACTERS) -> str:
    return f"[{sample.reward:.3g}] {shortened(sample.answer.text, characters)}"


def _reward(sample: Sample) -> float:
    return sample.reward or 0.0


def shortened(text: str, characters: int = _SHOWN_CHARACTERS) -> str:
    return f"{text[:characters]} (...)" if len(text) > characters else text
