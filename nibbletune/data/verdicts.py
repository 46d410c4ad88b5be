"""Whether a column such as `label` or `weight` judges the answers. One row cannot tell, but all of them may."""

import re
from collections import defaultdict
from typing import Literal

from nibbletune.data.messages import Conversation, is_false
from nibbletune.data.schema import Schema
from nibbletune.io.errors import UsageError

_FITS_A_VERDICT = re.compile(r"|true|false|yes|no|good|bad|-?1(\.0*)?|0(\.\d*)?")


class LabelSurvey:
    """Watches one source's rows. Meanwhile `false` drops a row, and 0, `no` and the like do not."""

    def __init__(self) -> None:
        self._has_other_values = False
        self._answers: dict[str, set[int]] = defaultdict(set)  # For each label, hashes of up to two answers.
        self._first_prompts: dict[str, int] = {}
        self._doubts: dict[Literal["kept", "dropped"], tuple[str, str, Schema]] = {}  # The first row's place and label.

    def add(self, where: str, row: Conversation, schema: Schema) -> None:
        if row.label is None or schema.label_is_verdict or not row.messages:
            return
        if not _FITS_A_VERDICT.fullmatch(row.label):
            self._has_other_values = True
            return
        if is_false(row.label):
            self._doubts.setdefault("dropped" if row.is_bad_answer else "kept", (where, row.label, schema))
        side = "bad" if is_false(row.label) else "good"
        self._first_prompts.setdefault(side, hash(str(row.messages[:-1])))
        if len(self._answers[side]) < 2:
            self._answers[side].add(hash(row.messages[-1]["content"]))

    def ask_if_unclear(self) -> None:
        for fate, (where, label, schema) in self._doubts.items():
            column = schema.columns["label"]
            names_classes = column.strip().lower() == "label" and self._goes_with_the_answer()
            if fate == "kept" and (self._has_other_values or names_classes):
                continue
            if fate == "dropped" and not (names_classes and len(self._answers) == 2 and not schema.is_like_kto):
                continue
            raise UsageError(
                f"{where}: cannot tell whether the {label} in the column {column!r} marks a bad answer. If it does, "
                f"pass {schema.asked.flag_with(f'label={column}')} to drop such rows. If it does not, pass "
                f"{schema.asked.flag_with('label=')} to train on them."
            )

    def _goes_with_the_answer(self) -> bool:
        """As a class's number does with its name. Two answers to one prompt are being compared."""
        answers = [answer for own in self._answers.values() for answer in own]
        has_one_answer_a_label = len(answers) == len(self._answers)
        labels_differ_in_answer = len(set(answers)) == len(answers)
        labels_differ_in_prompt = len(set(self._first_prompts.values())) == len(self._first_prompts)
        return has_one_answer_a_label and labels_differ_in_answer and labels_differ_in_prompt
