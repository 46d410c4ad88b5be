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
_ZERO_SHOT = "mmlu-zs"
_FIVE_SHOT = "mmlu-fs"
_UNLIMITED = 2**31
_LETTERS = "ABCD"
_ANSWER_INDEX = {"A": 0, "B": 1, "C": 2, "D": 3, "0": 0, "1": 1, "2": 2, "3": 3}
_COLUMNS = {"subject", "question", "choices", "answer", "input", "output"}


class _Question(NamedTuple):
    subject: str
    heading: str
    body: str  # Ends in "Answer:".
    answer: int


class MMLU:
    """The questions as groups for the engine, and the score of the letters that the model picks.

    It reads and tokenizes everything at once, so that a data set that cannot be had stops the run before it starts.
    """

    def __init__(self, options: EvaluationOptions, hub: HubOptions, tokenizer: Any, context: int | None) -> None:
        self.questions, solved = _load(options, hub)
        self.letter_ids = [
            tokenizer(f"Answer: {letter}", add_special_tokens=False).input_ids[-1] for letter in _LETTERS
        ]
        longest_prompt = (context or _UNLIMITED) - 1  # The letter takes a token too.
        self.groups = []
        cut = 0
        for number, question in enumerate(self.questions):
            prompt_ids = tokenizer(_prompt(question, solved.get(question.subject, []))).input_ids
            if len(prompt_ids) > longest_prompt:
                cut += 1
            ids = [*prompt_ids[-longest_prompt:], self.letter_ids[question.answer]]
            is_letter = np.arange(len(ids)) == len(ids) - 1
            self.groups.append(Group(TokenSequence(np.array(ids, np.int32), is_letter), index=number))
        if cut:
            console.notice(f"{console.counted(cut, 'MMLU prompt')} lost their beginning to fit the model's context.")

    def score(self, picks: dict[int, int]) -> dict[str, Any]:
        """The accuracy, in all and by subject. `picks` has the index of a letter for each question's number."""
        marks = defaultdict(list)
        for number, question in enumerate(self.questions):
            marks[question.subject].append(picks[number] == question.answer)
        by_subject = {subject: sum(is_right) / len(is_right) for subject, is_right in sorted(marks.items())}
        return {"mmlu_accuracy": sum(by_subject.values()) / len(by_subject), "mmlu_by_subject": by_subject}


def _load(options: EvaluationOptions, hub: HubOptions) -> tuple[list[_Question], dict[str, list[_Question]]]:
    """The questions to ask, and for each subject the solved ones that its prompts begin with."""
    is_from_hub = options.mmlu_dataset in (_ZERO_SHOT, _FIVE_SHOT)
    location = _HUB_NAME if is_from_hub else options.mmlu_dataset
    try:
        splits = sources.find_splits(location, hub, "all" if is_from_hub else None)
    except UsageError as error:
        raise UsageError(f"MMLU cannot be had, so give --mmlu_dataset a local copy: {error}") from None
    split = "test" if options.mmlu_split == "test" else "validation"
    questions = _read(sources.pick(splits, location, split, "train"))
    if options.max_mmlu_samples:
        questions = _subjects_in_turn(questions)[: options.max_mmlu_samples]

    shots = options.mmlu_shots
    if shots is None:
        shots = 5 if options.mmlu_dataset == _FIVE_SHOT else 0
    if not shots:
        return questions, {}
    if "dev" not in splits:
        raise UsageError(f"five-shot MMLU needs a dev split, and {location} has none. Add it, or use --mmlu_shots 0.")
    solved = _by_subject(_read(splits["dev"]))
    return questions, {subject: examples[:shots] for subject, examples in solved.items()}


def _prompt(question: _Question, solved: list[_Question]) -> str:
    shots = "".join(f"{example.body} {_LETTERS[example.answer]}\n\n" for example in solved)
    return question.heading + shots + question.body


def _subjects_in_turn(questions: list[_Question]) -> list[_Question]:
    """Every subject's first question, then every subject's second, and so on."""
    rounds = itertools.zip_longest(*_by_subject(questions).values())
    return [question for one_round in rounds for question in one_round if question is not None]


def _by_subject(questions: list[_Question]) -> dict[str, list[_Question]]:
    by_subject = defaultdict(list)
    for question in questions:
        by_subject[question.subject].append(question)
    return by_subject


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
    """From a row that has its whole prompt in `input`, or from one with `question` and `choices`."""
    if "input" in row:
        return _Question(row["subject"], "", row["input"].rstrip(), _answer_index(row["output"]))
    topic = row["subject"].replace("_", " ")
    heading = f"The following are multiple choice questions (with answers) about {topic}.\n\n"
    choices = "".join(f"\n{letter}. {choice}" for letter, choice in zip(_LETTERS, row["choices"], strict=True))
    return _Question(row["subject"], heading, f"{row['question']}{choices}\nAnswer:", _answer_index(row["answer"]))


def _answer_index(letter_or_number: Any) -> int:
    return _ANSWER_INDEX[str(letter_or_number).strip()]
