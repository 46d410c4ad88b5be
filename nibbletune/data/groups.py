"""The units that data comes in, from the cache to the objective."""

from typing import NamedTuple

import numpy as np


class TokenSequence(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray  # True where the token is a label. The first token has nothing before it, and never counts.


class Group:
    """Sequences that are scored together, and never split over ranks or passes. `--batch_size` counts these."""

    def __init__(self, *sequences: TokenSequence) -> None:
        self.sequences = sequences
        self.token_count = sum(len(sequence.ids) for sequence in sequences)
        self.label_count = sum(int(sequence.trained[1:].sum()) for sequence in sequences)
