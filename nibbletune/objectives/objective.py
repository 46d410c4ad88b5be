"""What an objective provides. It works on log-probabilities, and knows nothing of ranks or of packing.

A step's loss and metrics are sums over all its batches on all ranks, each divided by its count for the whole step.

To add one, write `objectives/NAME.py` with a subclass of `Objective` and the line `OBJECTIVE = ThatClass`, and add NAME
to `ObjectiveName` in `config/options.py`. Only `count` and `batch_loss` are required; `sft.py` is a short example. One
that compares a chosen with a rejected answer is shorter as a `Preference`, like `simpo.py`. One that trains on its
own samples overrides `step`, as `grpo.py` does.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from nibbletune.config.options import TrainConfig, TrainingOptions
from nibbletune.data.dataset import Data, Dataset
from nibbletune.data.groups import Group, RowKind
from nibbletune.data.packing import Batch
from nibbletune.data.steps import DatasetSteps
from nibbletune.engine.engine import Engine
from nibbletune.engine.policy import Policy
from nibbletune.memory.workload import Workload
from nibbletune.objectives.rollouts import Sample
from nibbletune.runs.state import LogLine
from nibbletune.sampling.text import Detokenizer
from nibbletune.scoring.rewards import Rewards

# Two models' widths, and their default learning rates. docs/tuning.md has the measurements.
_NARROW_WIDTH, _NARROW_RATE = 576, 1e-3
_WIDE_WIDTH, _WIDE_RATE = 4096, TrainingOptions.learning_rate


class Metric(NamedTuple):
    """A mean that is logged beside the loss."""

    name: str
    chart: str | None = None  # With this title, the report draws it and the progress bar shows it.


class BatchLoss(NamedTuple):
    """One batch's part of a step's sums."""

    losses: Tensor  # The terms of the loss: one for each label, say, or one for each group.
    group_of_loss: np.ndarray  # For each term, its group's `index`. Evaluation adds up each row's loss by that.
    metric_sums: dict[str, Tensor]  # The sum, not the mean, of each of the objective's `metrics`.

    def sums(self) -> dict[str, Tensor]:
        return {"loss": self.losses.sum()} | self.metric_sums


class Step(NamedTuple):
    """What one step trains on."""

    groups: list[Group]
    counts: dict[str, int]  # What the sums of the loss and of each metric are divided by.
    figures: Mapping[str, float] = {}  # To log, beside those.
    samples: Sequence[Sample] = ()  # All that the model has written for this step.
    why_idle: str | None = None  # If its groups have nothing to teach: why, and what to change.

    @property
    def tokens(self) -> int:
        return sum(group.token_count for group in self.groups)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(sample.answer.ids) for sample in self.samples)


class DefaultRate(NamedTuple):
    """A default learning rate."""

    value: float
    suits: str  # Completes "--learning_rate X for ...".


class Objective(ABC):
    """What training minimizes, and all else that depends on that. No other code tests an objective's name."""

    row_kind: ClassVar[RowKind] = RowKind.ANSWER  # If the options decide it, override `row_kind_for`.
    metrics: ClassVar[tuple[Metric, ...]] = ()
    # The `ObjectiveOptions` that it reads. A flag of its own is a new field there. `beta` and `sft_weight` are None
    # unless the user gives them, or `with_defaults` does.
    flags: ClassVar[tuple[str, ...]] = ()
    # Whether it runs `policy.as_reference()`, the model as training began. If the options decide, override `workload`.
    has_reference: ClassVar[bool] = False
    has_teacher: ClassVar[bool] = False  # Whether it runs `engine.teacher`.
    # The figure that tells how well the model does, in training and held out. Any but the loss comes from its `judge`.
    judged_by: ClassVar[str] = "loss"
    allows_dropout: ClassVar[bool] = True  # If not, the only dropout is that which --lora_dropout asks for.
    prefers_small_batches: ClassVar[bool] = True  # Whether few rows lower the default --batch_size.
    rows_evaluated_at_once = 256

    def __init__(self, config: TrainConfig, data: Data, detokenizer: Detokenizer) -> None:
        self.options = config.objective
        self.checkpointed_arrays: dict[str, np.ndarray] = {}
        self.judge: Rewards | None = None

    @abstractmethod
    def count(self, groups: list[Group]) -> int:
        """What the sum of these groups' losses is divided by."""

    @abstractmethod
    def batch_loss(self, policy: Policy, batch: Batch) -> BatchLoss:
        """Run the policy on a micro-batch. Under FSDP, a batch may have no labels."""

    def checked(self, result: BatchLoss) -> BatchLoss:
        """A result of `batch_loss`, after a check for the two slips that are easiest to make."""
        name = type(self).__name__
        assert result.losses.shape == result.group_of_loss.shape, (
            f"{name} must give a loss for each entry of group_of_loss, not their mean or sum"
        )
        assert result.metric_sums.keys() == set(self.metric_names), (
            f"{name} declares the metrics {self.metric_names}, and gives {list(result.metric_sums)}"
        )
        return result

    def counts(self, groups: list[Group]) -> dict[str, int]:
        """`count` for the loss and for each metric. Override it for a metric that is a mean over something else."""
        return dict.fromkeys(["loss", *self.metric_names], self.count(groups))

    @property
    def metric_names(self) -> list[str]:
        return [metric.name for metric in self.metrics]

    def prepare(self, groups: list[Group], engine: Engine) -> None:  # noqa: B027 - not every objective needs it.
        """Called with all the groups of a step or of an evaluation, before any of their batches."""

    def step(self, number: int, steps: DatasetSteps, engine: Engine) -> Step:
        """Every rank asks, and must get the same."""
        groups = steps[number]
        self.prepare(groups, engine)
        return Step(groups, self.counts(groups))

    def held_out(self, rows: list[Group], engine: Engine) -> list[Group]:
        """The groups on which these rows' loss is evaluated."""
        self.prepare(rows, engine)
        return rows

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take back the `checkpointed_arrays`, which are among these."""
        for name in self.checkpointed_arrays.keys() & arrays.keys():
            self.checkpointed_arrays[name][:] = arrays[name]

    @classmethod
    def row_kind_for(cls, config: TrainConfig) -> RowKind:
        return cls.row_kind

    @classmethod
    def workload(cls, config: TrainConfig) -> Workload:
        """What the memory plan has to allow for. The job adds any teacher."""
        return Workload(cls.has_reference)

    @classmethod
    def steps_over(cls, train_set: Dataset, config: TrainConfig) -> DatasetSteps:
        return DatasetSteps(train_set, config.training)

    @classmethod
    def with_defaults(cls, config: TrainConfig) -> TrainConfig:
        """Check the options, and return them with this objective's own defaults."""
        return config

    @classmethod
    def default_learning_rate(cls, config: TrainConfig, width: int) -> DefaultRate:
        """A power law through two points, since a step of one size moves a wider layer's output further."""
        exponent = math.log(_WIDE_RATE / _NARROW_RATE) / math.log(_WIDE_WIDTH / _NARROW_WIDTH)
        rate = _NARROW_RATE * (max(width, _NARROW_WIDTH) / _NARROW_WIDTH) ** exponent
        return DefaultRate(float(f"{rate:.2g}"), f"a width of {width:,}")

    def describe(self) -> str:
        """For the run's summary."""
        return ", ".join([self.options.objective, *(f"{flag} {getattr(self.options, flag)}" for flag in self.flags)])

    def charts(self) -> dict[str, str]:
        """The figure that the report draws under each title."""
        return {metric.chart: metric.name for metric in self.metrics if metric.chart}

    def progress_text(self, line: LogLine) -> str:
        """What to show of a step's metrics, beside its loss."""
        shown = [metric.name for metric in self.metrics if metric.chart and line.get(metric.name) is not None]
        return "  ".join(f"{name.replace('_', ' ')} {line[name]:.3g}" for name in shown)

    def eval_metrics(self, mean_loss: float) -> dict[str, float]:
        """What else an evaluation reports, worked out from its loss."""
        return {}

    def warnings(self, history: list[LogLine]) -> list[str]:
        """What the run's log shows that the user may want to act on."""
        collapse = self.find_collapse(history)
        return [collapse] if collapse else []

    @classmethod
    def find_collapse(cls, history: list[LogLine]) -> str | None:
        """A warning, if the run's log shows that the model got worse in a way that the loss hides."""
        return None
