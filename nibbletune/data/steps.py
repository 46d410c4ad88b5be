"""Which examples a step holds, and which rank computes them. A step depends only on the seed and its number."""

import heapq
import math
from functools import lru_cache

import numpy as np

from nibbletune.data.examples import Example, Examples
from nibbletune.options import TrainOptions


class Steps:
    def __init__(self, examples: Examples, options: TrainOptions) -> None:
        self.examples, self.batch_size, self.seed = examples, options.batch_size, options.order_seed
        self.per_epoch = math.ceil(len(examples) / self.batch_size)
        self.total = options.max_steps or self.in_epochs(options.num_epochs)

    def in_epochs(self, epochs: float) -> int:
        return max(1, math.ceil(round(epochs * self.per_epoch, 6)))

    def __getitem__(self, step: int) -> list[Example]:
        """Steps count from 1. An epoch's last step may be smaller."""
        epoch, place = divmod(step - 1, self.per_epoch)
        chosen = _order(self.seed, epoch, len(self.examples))[place * self.batch_size : (place + 1) * self.batch_size]
        return [self.examples[index] for index in chosen]


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def share_out(examples: list[Example], ranks: int) -> list[list[Example]]:
    """Longest first, each to the rank that has the fewest tokens so far."""
    shares: list[list[Example]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        load, rank = loads[0]
        shares[rank].append(example)
        heapq.heapreplace(loads, (load + len(example.ids), rank))
    return shares


def label_count(examples: list[Example]) -> int:
    return sum(int(example.trained[1:].sum()) for example in examples)
