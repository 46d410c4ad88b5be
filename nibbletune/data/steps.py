"""Which groups a step holds, and which rank computes them. A step depends only on the seed and its number."""

import heapq
import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nibbletune.config.options import TrainingOptions
from nibbletune.data.dataset import Dataset
from nibbletune.data.groups import Group
from nibbletune.pictures import tokens

_MOST_ROWS_TOGETHER = 4  # Of one picture. More would make a step's gradient that of a few pictures.
_EPOCHS_SURVEYED = 100  # Later ones are unlikely to have a much larger step.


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

    def largest_first(self) -> list[np.ndarray]:
        """The steps' numbers, ranked by their tokens and by their longest row. A repeated batch is there once."""
        epochs = min(math.ceil(self.total / self.per_epoch), _EPOCHS_SURVEYED)
        row_tokens = self.dataset.column("tokens").astype(np.int64)
        row_lengths = self.dataset.column("longest").astype(np.int64)
        batch_starts = np.arange(0, len(row_tokens), self.batch_size)
        packed = []
        padded = []  # Its rows are all as long as the longest.
        for epoch in range(epochs):
            order = _order(self.seed, epoch, self.dataset)
            packed.append(np.add.reduceat(row_tokens[order], batch_starts))
            padded.append(np.maximum.reduceat(row_lengths[order], batch_starts))
        batches = math.ceil(self.total / self.repeats)
        sizes = (np.concatenate(by_epoch)[:batches] for by_epoch in (packed, padded))
        return [np.argsort(-by_batch, kind="stable") * self.repeats + 1 for by_batch in sizes]

    def __getitem__(self, step: int) -> list[Group]:
        """The step's groups. Steps count from 1. An epoch's last step may have fewer."""
        epoch, step_in_epoch = divmod(step - 1, self.per_epoch)
        order = _order(self.seed, epoch, self.dataset)
        start = step_in_epoch // self.repeats * self.batch_size
        return [self.dataset[index] for index in order[start : start + self.batch_size]]


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, dataset: Dataset) -> np.ndarray:
    """The questions about one picture stay together, so that a step computes its tokens once."""
    random = np.random.default_rng([seed, epoch])
    order = random.permutation(len(dataset))
    has_pictures = dataset.column("picture_tokens") > 0
    if not has_pictures.any():
        return order

    prompts = dataset.column("prompt")  # That of a row with pictures is theirs.
    seen = Counter[int]()
    clusters: dict[object, list[int]] = {}
    for index in order.tolist():
        cluster = (prompts[index], seen[prompts[index]] // _MOST_ROWS_TOGETHER) if has_pictures[index] else index
        clusters.setdefault(cluster, []).append(index)
        seen[prompts[index]] += 1
    shuffled = list(clusters.values())
    random.shuffle(shuffled)  # Otherwise the larger ones would tend to come first.
    return np.concatenate(shuffled)


def split_over_ranks(groups: list[Group], ranks: int) -> list[list[Group]]:
    """Each rank's share of the groups. The longest go first, each to the rank that has the fewest tokens so far."""
    shares: list[list[Group]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for cluster in sorted(_by_picture(groups, ranks), key=lambda cluster: -_computed_tokens(cluster)):
        load, rank = loads[0]
        shares[rank] += cluster
        heapq.heapreplace(loads, (load + _computed_tokens(cluster), rank))
    return shares


def _by_picture(groups: list[Group], ranks: int) -> list[list[Group]]:
    """Groups with the same pictures together, unless a rank would then be idle. Any other group is alone."""
    clusters: dict[object, list[Group]] = {}
    for place, group in enumerate(groups):
        clusters.setdefault(group.picture_keys() or place, []).append(group)
    return list(clusters.values()) if len(clusters) >= ranks else [[group] for group in groups]


def _computed_tokens(cluster: list[Group]) -> int:
    shared = tokens.count_in(cluster[0].sequences[0].ids)
    return sum(group.token_count for group in cluster) - shared * (len(cluster) - 1)
