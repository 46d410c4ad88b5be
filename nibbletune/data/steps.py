"""Which groups a step holds, and which rank computes them. A step depends only on the seed and its number."""

import heapq
import math
from functools import lru_cache

import numpy as np

from nibbletune.data.dataset import Dataset
from nibbletune.data.groups import Group
from nibbletune.options import TrainingOptions


class Steps:
    def __init__(self, dataset: Dataset, options: TrainingOptions) -> None:
        self.dataset, self.batch_size, self.seed = dataset, options.batch_size, options.order_seed
        self.per_epoch = math.ceil(len(dataset) / self.batch_size)
        self.total = options.max_steps or self.in_epochs(options.num_epochs)

    def in_epochs(self, epochs: float) -> int:
        return max(1, math.ceil(round(epochs * self.per_epoch, 6)))

    def __getitem__(self, step: int) -> list[Group]:
        """Steps count from 1. An epoch's last step may be smaller."""
        epoch, place = divmod(step - 1, self.per_epoch)
        chosen = _order(self.seed, epoch, len(self.dataset))[place * self.batch_size : (place + 1) * self.batch_size]
        return [self.dataset[index] for index in chosen]


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def share_out(groups: list[Group], ranks: int) -> list[list[Group]]:
    """Longest first, each to the rank that has the fewest tokens so far."""
    shares: list[list[Group]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for group in sorted(groups, key=lambda group: -group.token_count):
        load, rank = loads[0]
        shares[rank].append(group)
        heapq.heapreplace(loads, (load + group.token_count, rank))
    return shares
