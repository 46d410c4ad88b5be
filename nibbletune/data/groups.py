"""The units that data comes in, from the cache to the objective."""

import copy
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from nibbletune.pictures import tokens

CHOSEN, REJECTED = 0, 1
SIDES = ("chosen", "rejected")


class RowKind(Enum):
    """What an objective needs of a row."""

    ANSWER = auto()  # An answer to learn, or a text to learn whole.
    PAIR = auto()  # A chosen and a rejected answer to one prompt.
    PAIR_OR_LABEL = auto()  # That, or one answer that is labelled as good or bad.
    PROMPT = auto()  # A prompt for the model to complete. Any answer that it comes with is only a reference.
    PROMPT_AND_COLUMNS = auto()  # The same, with its other columns for a user's reward functions.

    @property
    def is_prompt(self) -> bool:
        return self in (RowKind.PROMPT, RowKind.PROMPT_AND_COLUMNS)

    @property
    def compares(self) -> bool:
        return self in (RowKind.PAIR, RowKind.PAIR_OR_LABEL)


class TokenSequence(NamedTuple):
    """One example as the model reads it."""

    ids: np.ndarray  # A picture's are negative: see `pictures/tokens.py`.
    trained: np.ndarray  # True where the token is a label. The first token has nothing before it, and never counts.
    # Whatever else an objective needs of it, such as a sampled answer's reward. See `Batch.per_label`.
    extras: Mapping[str, Any] = {}

    @classmethod
    def answering(cls, prompt: list[int], answer: list[int], **extras: Any) -> "TokenSequence":
        """A prompt, and after it an answer whose tokens are all labels."""
        ids = np.array(prompt + answer, np.int64)
        return cls(ids, np.arange(len(ids)) >= len(prompt), extras)

    def last_answer_start(self) -> int:
        """The index of the last answer's first token, or 0 for a text that is trained whole."""
        precedes_answer = ~self.trained[:-1] & self.trained[1:]
        return int(np.flatnonzero(precedes_answer).max(initial=-1)) + 1


class Group:
    """Sequences that are scored together, and never split over ranks. `--batch_size` counts these."""

    def __init__(
        self, *sequences: TokenSequence, is_separable: bool = False, rejected: int = 0, index: int = 0
    ) -> None:
        """A group goes into one micro-batch, unless it is too large and `is_separable`: its sequences' losses add up.

        The last `rejected` sequences hold an answer to be avoided. `index` numbers a run's groups, held-out ones too.
        """
        self.sequences = sequences
        self.is_separable = is_separable
        self.index = index
        self.sides = [CHOSEN] * (len(sequences) - rejected) + [REJECTED] * rejected
        self.token_count = sum(len(sequence.ids) for sequence in sequences)
        self.label_count = sum(int(sequence.trained[1:].sum()) for sequence in sequences)

    def last_of(self, side: int) -> TokenSequence:
        """The last sequence of the chosen side, or of the rejected one."""
        return [sequence for sequence, its_side in zip(self.sequences, self.sides, strict=True) if its_side == side][-1]

    def picture_keys(self) -> tuple[int, ...]:
        return tuple(tokens.pictures_in(np.concatenate([sequence.ids for sequence in self.sequences])))

    def prompt(self) -> np.ndarray:
        """The ids before its first side's last answer. A group with no answer is all prompt."""
        sequence = self.last_of(self.sides[0])
        if not self.label_count:
            return sequence.ids
        return sequence.ids[: sequence.last_answer_start()]


def with_extra(groups: list[Group], name: str, values: np.ndarray) -> list[Group]:
    """The groups with one more of their sequences' `extras`. `values` has one for each label, in the groups' order."""
    counts = [sequence.trained[1:].sum() for group in groups for sequence in group.sequences]
    pieces = iter(np.split(values, np.cumsum(counts, dtype=int)))
    extended = [copy.copy(group) for group in groups]
    for group in extended:
        group.sequences = tuple(
            sequence._replace(extras={**sequence.extras, name: next(pieces)}) for sequence in group.sequences
        )
    return extended
