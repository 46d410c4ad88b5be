"""Whether a column such as `label` or `weight` judges the answers. One row cannot tell, but all of them may."""

import re
from collections import defaultdict
from typing import Literal, NamedTuple

from nibbletune.data.messages import Conversation, is_false
from nibbletune.data.schema import Schema
from nibbletune.io.errors import UsageError

_FITS_A_VERDICT = re.compile(r"|true|false|yes|no|good|bad|-?1(\.0*)?|0(\.\d*)?")


class _Doubt(NamedTuple):
    """The first row whose label may or may not mark a bad answer."""

    place: str
    label: str
    schema: Schema


class LabelSurvey:
    """Watches the labels of one source's rows. Meanwhile `false` drops a row, and 0, `no` and the like do not."""

    def __init__(self) -> None:
        self._has_other_values = False
        self._answers: dict[str, set[int]] = defaultdict(set)  # For "good" and "bad", hashes of up to two answers.
        self._first_prompts: dict[str, int] = {}
        self._doubts: dict[Literal["kept", "dropped"], _Doubt] = {}  # By what became of the row.

    def add(self, place: str, row: Conversation, schema: Schema) -> None:
        if row.label is None or schema.label_is_verdict or not row.messages:
            return
        if not _FITS_A_VERDICT.fullmatch(row.label):
            self._has_other_values = True
            return
        verdict = "bad" if is_false(row.label) else "good"
        if verdict == "bad":
            self._doubts.setdefault("dropped" if row.is_bad_answer else "kept", _Doubt(place, row.label, schema))
        self._first_prompts.setdefault(verdict, hash(str(row.messages[:-1])))
        if len(self._answers[verdict]) < 2:
            self._answers[verdict].add(hash(row.messages[-1]["content"]))

    def ask_if_unclear(self) -> None:
        """Raise if rows were kept that may be marked as bad, or dropped that may only be of another class."""
        for fate, (place, label, schema) in self._doubts.items():
            column = schema.columns["label"]
            names_classes = column.strip().lower() == "label" and self._goes_with_the_answer()
            if fate == "kept":
                is_unclear = not self._has_other_values and not names_classes
            else:
                is_unclear = names_classes and len(self._answers) == 2 and not schema.is_like_kto
            if is_unclear:
                raise UsageError(
                    f"{place}: cannot tell whether the {label} in the column {column!r} marks a bad answer. "
                    f"If it does, pass {schema.asked.flag_with(f'label={column}')} to drop such rows. "
                    f"If it does not, pass {schema.asked.flag_with('label=')} to train on them."
                )

    def _goes_with_the_answer(self) -> bool:
        """Whether each label has its own one answer, as a class's number has its name.

        Two answers to one prompt do not count: those are being compared.
        """
        answers = [answer for hashes in self._answers.values() for answer in hashes]
        has_one_answer_a_label = len(answers) == len(self._answers)
        labels_differ_in_answer = len(set(answers)) == len(answers)
        labels_differ_in_prompt = len(set(self._first_prompts.values())) == len(self._first_prompts)
        return has_one_answer_a_label and labels_differ_in_answer and labels_differ_in_prompt
