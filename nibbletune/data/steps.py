"""Which groups a step holds, and which rank computes them. A step depends only on the seed and its number."""

import heapq
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nibbletune.config.options import TrainingOptions
from nibbletune.data.dataset import Dataset
from nibbletune.data.groups import Group


class TrainerState(NamedTuple):
    """How far a run has got, as users' functions are told it. The names are transformers'."""

    global_step: int  # The steps that have been taken.
    max_steps: int
    epoch: float


class DatasetSteps:
    """The data set in a new order each epoch, `--batch_size` groups at a time. Each batch lasts `repeats` steps."""

    def __init__(self, dataset: Dataset, options: TrainingOptions, repeats: int = 1) -> None:
        self.dataset = dataset
        self.batch_size = options.batch_size
        self.seed = options.order_seed
        self.repeats = repeats
        self.per_epoch = math.ceil(len(dataset) / self.batch_size) * repeats
        self.total = options.max_steps or self.in_epochs(options.num_epochs)

    def state_after(self, step: int) -> TrainerState:
        return TrainerState(step, self.total, step / self.per_epoch)

    def repeats_batch(self, step: int) -> bool:
        """Whether it has the groups of the step before."""
        return (step - 1) % self.repeats > 0

    def in_epochs(self, epochs: float) -> int:
        """The number of steps in so many epochs. A float's rounding error must not add one."""
        return max(1, math.ceil(round(epochs * self.per_epoch, 6)))

    def __getitem__(self, step: int) -> list[Group]:
        """The step's groups. Steps count from 1. An epoch's last step may have fewer."""
        epoch, step_in_epoch = divmod(step - 1, self.per_epoch)
        order = _order(self.seed, epoch, len(self.dataset))
        start = step_in_epoch // self.repeats * self.batch_size
        return [self.dataset[index] for index in order[start : start + self.batch_size]]


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def split_over_ranks(groups: list[Group], ranks: int) -> list[list[Group]]:
    """Each rank's share of the groups. The longest go first, each to the rank that has the fewest tokens so far."""
    shares: list[list[Group]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for group in sorted(groups, key=lambda group: -group.token_count):
        load, rank = loads[0]
        shares[rank].append(group)
        heapq.heapreplace(loads, (load + group.token_count, rank))
    return shares
