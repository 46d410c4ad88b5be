"""What training minimizes. An objective asks the policy for log-probabilities, and knows nothing of ranks.

A step's loss is the sum of `loss` over all its batches on all ranks, divided by `denominator` of all its groups.
"""

import math
from typing import NamedTuple, Protocol

from torch import Tensor

from nibbletune.data.groups import Group
from nibbletune.data.packing import Batch
from nibbletune.model.policy import Policy


class Loss(NamedTuple):
    total: Tensor
    sums: dict[str, Tensor]  # One for each of the objective's metrics. They are divided like the loss, and logged.


class Objective(Protocol):
    metrics: tuple[str, ...]

    def denominator(self, groups: list[Group]) -> int: ...

    def loss(self, policy: Policy, batch: Batch) -> Loss: ...

    def eval_metrics(self, mean_loss: float) -> dict[str, float]:
        """What else an evaluation reports, worked out from its loss."""


class Supervised:
    """Cross-entropy, with the same weight for every trained token of a step."""

    metrics: tuple[str, ...] = ("token_accuracy",)

    def denominator(self, groups: list[Group]) -> int:
        return sum(group.label_count for group in groups)

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        logprobs = policy.logprobs(batch)
        return Loss(-logprobs.values.sum(), {"token_accuracy": logprobs.is_likeliest.sum()})

    def eval_metrics(self, mean_loss: float) -> dict[str, float]:
        return {"perplexity": math.exp(min(mean_loss, 700))}
