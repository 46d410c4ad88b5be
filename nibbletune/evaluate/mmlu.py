"""MMLU as qlora scores it: the largest of the four letters' logits after `Answer:`, averaged over subjects."""

import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from nibbletune.config.options import EvaluationOptions, HubOptions
from nibbletune.data.groups import Group, TokenSequence
from nibbletune.data.readers import sources
from nibbletune.data.readers.text import Reading
from nibbletune.io import console
from nibbletune.io.errors import BadRow, UsageError

_HUB_NAME = "cais/mmlu"
_LETTERS = "ABCD"
_COLUMNS = {"subject", "question", "choices", "answer", "input", "output"}


class _Question(NamedTuple):
    subject: str
    heading: str
    body: str  # Ends in "Answer:".
    answer: int


class MMLU:
    """Reads and tokenizes everything at once, so that a data set that cannot be had stops the run before it starts."""

    def __init__(self, options: EvaluationOptions, hub: HubOptions, tokenizer: Any, context: int | None) -> None:
        from_hub = options.mmlu_dataset in ("mmlu-zs", "mmlu-fs")
        location = _HUB_NAME if from_hub else options.mmlu_dataset
        shots = options.mmlu_shots if options.mmlu_shots is not None else 5 * (options.mmlu_dataset == "mmlu-fs")
        try:
            splits = sources.find_splits(location, hub, "all" if from_hub else None)
        except UsageError as error:
            raise UsageError(f"MMLU cannot be had, so give --mmlu_dataset a local copy: {error}") from None
        wanted = "test" if options.mmlu_split == "test" else "validation"
        self.questions = _read(sources.pick(splits, location, wanted, "train"))
        if shots and "dev" not in splits:
            raise UsageError(
                f"five-shot MMLU needs a dev split, and {location} has none. Add it, or use --mmlu_shots 0."
            )
        solved = _by_subject(_read(splits["dev"])) if shots else {}
        if options.max_mmlu_samples:
            in_turn = itertools.chain(*itertools.zip_longest(*_by_subject(self.questions).values()))
            self.questions = [question for question in in_turn if question][: options.max_mmlu_samples]

        self.letter_ids = [
            tokenizer(f"Answer: {letter}", add_special_tokens=False).input_ids[-1] for letter in _LETTERS
        ]
        self.groups, cut, room = [], 0, (context or 2**31) - 1
        for number, question in enumerate(self.questions):
            shown = "".join(f"{q.body} {_LETTERS[q.answer]}\n\n" for q in solved.get(question.subject, [])[:shots])
            ids = tokenizer(question.heading + shown + question.body).input_ids
            cut += len(ids) > room
            ids = [*ids[-room:], self.letter_ids[question.answer]]
            is_letter = np.arange(len(ids)) == len(ids) - 1
            self.groups.append(Group(TokenSequence(np.array(ids, np.int32), is_letter), index=number))
        if cut:
            console.notice(f"{console.counted(cut, 'MMLU prompt')} lost their beginning to fit the model's context.")

    def score(self, picks: dict[int, int]) -> dict[str, Any]:
        marks = defaultdict(list)
        for number, question in enumerate(self.questions):
            marks[question.subject].append(picks[number] == question.answer)
        by_subject = {subject: sum(right) / len(right) for subject, right in sorted(marks.items())}
        return {"mmlu_accuracy": sum(by_subject.values()) / len(by_subject), "mmlu_by_subject": by_subject}


def _by_subject(questions: list[_Question]) -> dict[str, list[_Question]]:
    groups = defaultdict(list)
    for question in questions:
        groups[question.subject].append(question)
    return groups


def _read(source: sources.Source) -> list[_Question]:
    questions = []
    for where, row in source.rows(Reading(_COLUMNS)):
        try:
            if isinstance(row, BadRow):
                raise row
            questions.append(_question({name.strip().lower(): value for name, value in row.items()}))
        except (BadRow, KeyError, ValueError, TypeError, IndexError, AttributeError):
            raise UsageError(
                f"{where} is no MMLU question. A row needs subject, input and output (a letter from A to D), "
                "or subject, question, choices and answer."
            ) from None
    if not questions:
        raise UsageError(f"{source.name} has no MMLU questions. Check --mmlu_dataset.")
    return questions


def _question(row: dict[str, Any]) -> _Question:
    answer = str(row["output"] if "input" in row else row["answer"]).strip()
    index = (*_LETTERS, *"0123").index(answer) % 4
    if "input" in row:
        return _Question(row["subject"], "", row["input"].rstrip(), index)
    heading = (
        f"The following are multiple choice questions (with answers) about {row['subject'].replace('_', ' ')}.\n\n"
    )
    choices = "".join(f"\n{letter}. {choice}" for letter, choice in zip(_LETTERS, row["choices"], strict=True))
    return _Question(row["subject"], heading, f"{row['question']}{choices}\nAnswer:", index)
