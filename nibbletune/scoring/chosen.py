"""The metrics that --val_metrics names."""

from collections.abc import Sequence
from typing import NamedTuple

from nibbletune.cli.metric_names import FLAG
from nibbletune.config.metrics import METRICS, NO_METRIC
from nibbletune.io.errors import UsageError
from nibbletune.scoring.builtin import ON_TEXT
from nibbletune.scoring.scores import Answer, Metric
from nibbletune.scoring.user_metric import UserMetric

_ROWS_TRIED = 8


class ChosenMetrics(NamedTuple):
    """With no metric named, `is_default` is set, and the data decides."""

    on_text: list[Metric]
    on_calls: bool
    is_default: bool

    @classmethod
    def named(cls, names: Sequence[str]) -> "ChosenMetrics":
        """This imports the user's functions."""
        on_text = [
            ON_TEXT[name] if name in METRICS else UserMetric(name, FLAG)
            for name in names
            if name not in (NO_METRIC, "tool_calls")
        ]
        return cls(on_text, on_calls="tool_calls" in names, is_default=not names)

    @property
    def columns(self) -> set[str]:
        """The columns that the user's functions ask for by name."""
        return {name for metric in self.on_text if isinstance(metric, UserMetric) for name in metric.columns}

    def try_on(self, references: Sequence[Answer]) -> None:
        """Score the references as if they were answers, so that a fault shows before the model has written any."""
        for metric in self.on_text:
            if isinstance(metric, UserMetric):
                metric.try_on(references[:_ROWS_TRIED])
            elif not metric(references):
                raise UsageError(f"{FLAG} {metric.name} has no reference that it could compare with. Choose another.")
