"""The held-out rows that the report quotes: a few with the model's answers, and those with the highest loss."""

import numpy as np

from nibbletune.data.dataset import Dataset
from nibbletune.data.groups import CHOSEN
from nibbletune.engine.engine import Engine
from nibbletune.evaluate.answers import Answerer, Prompt
from nibbletune.evaluate.questions import Questions
from nibbletune.evaluate.row_scores import RowScore
from nibbletune.io import console

SAMPLE_TOKENS = 128
_SAMPLES = 3
_WORST_SHOWN = 5
_SHOWN_CHARACTERS = 400

Columns = dict[str, list[str]]  # A heading, and its text for each row.


def sample_answers(engine: Engine, eval_set: Dataset, questions: Questions, heading: str) -> Columns:
    """A few questions from all over the set, their references, and under `heading` what the model answers now."""
    answered = eval_set.with_side(CHOSEN)
    if not len(answered):
        return {}
    if not engine.sharding.can_hold_model:  # They are not worth gathering every layer for every token.
        console.notice("the report has no sample answers: no rank can hold the whole model, which each token needs.")
        return {}
    indices = answered[np.unique(np.linspace(0, len(answered) - 1, _SAMPLES).astype(int))]
    prompts = [Prompt.of(eval_set.last_chosen(index)) for index in indices]
    answers = Answerer(engine, questions.detokenizer).answers(prompts, SAMPLE_TOKENS)
    if None in answers:
        console.notice(
            f"there was no memory to answer {console.counted(answers.count(None), 'prompt')} for the report."
        )
    return {
        "Question": [_question(eval_set, index, questions) for index in indices],
        "Reference": [questions.reference(prompt) for prompt in prompts],
        heading: ["(out of memory)" if answer is None else answer for answer in answers],
    }


def worst_rows(scores: list[RowScore], eval_set: Dataset, questions: Questions) -> list[dict[str, str]]:
    rows = []
    for score in scores[:_WORST_SHOWN]:
        origin = eval_set.origin(score.group)
        chosen = eval_set.chosen(score.group)
        sequences = chosen or eval_set[score.group].sequences  # A row that is labelled as bad has no chosen side.
        answer = _shortened(questions.reference(Prompt.of(sequences[-1])))
        rows.append(
            {
                "Loss": f"{score.loss:.3f}",
                "Place": origin.place,
                "Question": origin.question,
                "Its answer": answer if chosen else f"(to be avoided) {answer}",
            }
        )
    return rows


def _question(eval_set: Dataset, index: int, questions: Questions) -> str:
    """A text that is trained whole has none, and the model goes on from its first part."""
    sequence = eval_set.last_chosen(index)
    if sequence.last_answer_start():
        return eval_set.origin(index).question
    return questions.detokenizer.chat.tokenizer.decode(Prompt.of(sequence).ids)


def _shortened(text: str) -> str:
    return f"{text[:_SHOWN_CHARACTERS]} (...)" if len(text) > _SHOWN_CHARACTERS else text
