"""What the objectives that prefer chosen answers to rejected ones share. docs/preferences.md has their formulas.

Tensors have a row for each group, and a column each for its chosen and its rejected answer.
"""

import statistics
from abc import abstractmethod
from typing import ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from nibbletune.config.options import TrainConfig
from nibbletune.data.dataset import Data
from nibbletune.data.groups import CHOSEN, REJECTED, Group, RowKind
from nibbletune.data.packing import Batch
from nibbletune.engine.policy import PairLogprobs, Policy
from nibbletune.io.errors import UsageError
from nibbletune.objectives.objective import BatchLoss, DefaultRate, Metric, Objective
from nibbletune.runs.state import LogLine, series
from nibbletune.sampling.text import Detokenizer

_LEARNING_RATE = 5e-5
# The chosen answers have collapsed if their log-probability a token falls by half of its size, within these bounds.
_SMALLEST_COLLAPSE = 0.2
_CERTAIN_COLLAPSE = 0.5
_STEPS_AVERAGED = 5


class Preference(Objective):
    """A loss on the rewards of a pair's two answers. A subclass gives `rewards` and `losses`."""

    row_kind = RowKind.PAIR
    metrics = (
        Metric("reward_accuracy", "Reward accuracy"),
        Metric("reward_margin", "Reward margin"),
        Metric("chosen_logprob", "Chosen answers' log-probability a token"),
        Metric("rejected_logprob", "Rejected answers' log-probability a token"),
    )
    flags: ClassVar[tuple[str, ...]] = ("beta", "sft_weight")
    allows_dropout = False  # It would drown a reward, which is a small difference of two long sums.
    prefers_small_batches = False
    default_beta: ClassVar[float] = 0.1
    default_sft_weight: ClassVar[float] = 0.0

    def __init__(self, config: TrainConfig, data: Data, detokenizer: Detokenizer) -> None:
        super().__init__(config, data, detokenizer)
        assert self.options.beta is not None and self.options.sft_weight is not None, "`with_defaults` gives them"
        self.beta = self.options.beta
        self.sft_weight = self.options.sft_weight

    @abstractmethod
    def rewards(self, pairs: PairLogprobs) -> Tensor:
        """Each answer's reward."""

    @abstractmethod
    def losses(self, pairs: PairLogprobs, rewards: Tensor) -> Tensor:
        """Each group's loss."""

    def count(self, groups: list[Group]) -> int:
        return len(groups)

    def counts(self, groups: list[Group]) -> dict[str, int]:
        return super().counts(groups) | {
            "reward_accuracy": len(groups),
            "reward_margin": len(groups),
            "chosen_logprob": sum(CHOSEN in group.sides for group in groups),
            "rejected_logprob": sum(REJECTED in group.sides for group in groups),
        }

    def batch_loss(self, policy: Policy, batch: Batch) -> BatchLoss:
        pairs = policy.pair_logprobs(batch)
        rewards = self.rewards(pairs)
        per_token = pairs.per_token()
        metrics = {
            "reward_accuracy": (margins(rewards).sign() + 1).sum() / 2,  # A tie is half right.
            "reward_margin": margins(rewards).sum(),
            "chosen_logprob": per_token[:, CHOSEN].sum(),
            "rejected_logprob": per_token[:, REJECTED].sum(),
        }
        losses = self.losses(pairs, rewards) - self.sft_weight * per_token[:, CHOSEN]
        return BatchLoss(losses, np.array([group.index for group in pairs.groups], np.int64), metrics)

    @classmethod
    def with_defaults(cls, config: TrainConfig) -> TrainConfig:
        options = config.objective
        if config.prompts.train_on_inputs:
            raise UsageError(
                f"--objective {options.objective} scores answers alone, so it conflicts with --train_on_inputs. "
                "Keep one."
            )
        if options.beta == 0:
            raise UsageError(f"--beta must be above 0 for --objective {options.objective}, which it scales.")
        return config.updated(
            beta=options.beta or cls.default_beta,
            sft_weight=cls.default_sft_weight if options.sft_weight is None else options.sft_weight,
        )

    @classmethod
    def default_learning_rate(cls, config: TrainConfig, width: int) -> DefaultRate:
        return DefaultRate(_LEARNING_RATE, config.objective.objective)

    def describe(self) -> str:
        supervised = f", with {self.sft_weight:g} of supervised loss" if self.sft_weight else ""
        return f"{self.options.objective}, beta {self.beta:g}{supervised}"

    def progress_text(self, line: LogLine) -> str:
        if line.get("reward_accuracy") is None:
            return ""
        logprobs = [f"{line[name]:.2f}" if name in line else "-" for name in ("chosen_logprob", "rejected_logprob")]
        return (
            f"accuracy {line['reward_accuracy']:.2f}  margin {line['reward_margin']:.2f}  logprobs {'/'.join(logprobs)}"
        )

    @classmethod
    def find_collapse(cls, history: list[LogLine]) -> str | None:
        """The loss also falls when both answers become unlikely, as long as the rejected one does so faster."""
        values = list(series(history, "eval_chosen_logprob").values())
        count = 1
        if not values:  # Nothing is held out. Single steps are noisy.
            values = list(series(history, "chosen_logprob").values())
            count = min(_STEPS_AVERAGED, len(values) // 2)
        if not count:
            return None
        before = statistics.mean(values[:count])
        after = statistics.mean(values[-count:])
        if before - after < min(_CERTAIN_COLLAPSE, max(_SMALLEST_COLLAPSE, -before / 2)):
            return None
        return (
            f"The chosen answers' likelihood collapsed, from a log-probability of {before:.2f} a token to {after:.2f}. "
            "Read the model's answers. Raise --sft_weight, lower --learning_rate, or train for fewer steps."
        )


def margins(values: Tensor) -> Tensor:
    """The chosen answer's value less the rejected one's. An answer that stands alone is compared with 0."""
    return values[:, CHOSEN] - values[:, REJECTED]


def ranking_loss(margins: Tensor, smoothing: float) -> Tensor:
    """The logistic loss, where the share `smoothing` of the pairs is taken to be mislabelled."""
    return -(1 - smoothing) * F.logsigmoid(margins) - smoothing * F.logsigmoid(-margins)
