"""How far a run has got, and which of its evaluations was the best."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nibbletune.config.options import EvaluationOptions

LogLine = dict[str, Any]  # Of metrics.jsonl: a `step`, and either that step's figures or an evaluation's.


class Ranking(NamedTuple):
    """The held-out score by which one evaluation is better than another."""

    name: str
    greater_is_better: bool

    @classmethod
    def of(cls, options: EvaluationOptions) -> "Ranking":
        name = options.metric_for_best_model
        if options.greater_is_better is None:
            return cls(name, greater_is_better=not name.endswith(("loss", "perplexity")))
        return cls(name, options.greater_is_better)

    @property
    def key(self) -> str:
        return f"eval_{self.name}"

    def place_of(self, evaluation: LogLine) -> tuple[float, float]:
        """The lowest is the best. Counts of right answers often tie, and then the loss decides."""
        score = evaluation.get(self.key)
        loss = evaluation.get("eval_loss", 0.0)  # A run on rewards has none. None is one that was not finite.
        if loss is None:
            return math.inf, math.inf
        if score is None:
            return math.inf, loss
        return -score if self.greater_is_better else score, loss

    def __str__(self) -> str:
        return f"held-out {self.name.replace('_', ' ')}"


@dataclass
class TrainState:
    """All that a run knows beside its tensors. Data order and dropout follow from the seed and the step."""

    warmup_steps: int
    step: int = 0
    updates: int = 0  # The steps that changed the adapter.
    idle_steps: int = 0  # Those that had nothing to learn from, which is no fault.
    skipped_in_a_row: int = 0
    timed_tokens: int = 0
    timed_examples: int = 0
    timed_sampled_tokens: int = 0
    timed_seconds: float = 0.0
    scaler: dict[str, Any] = field(default_factory=dict)  # float16's loss scale.
    eval_history: list[LogLine] = field(default_factory=list)  # The evaluations' lines.

    @property
    def evaluations(self) -> list[LogLine]:
        """The lines that have a held-out loss or reward."""
        return [line for line in self.eval_history if line.keys() & {"eval_loss", "eval_reward"}]

    @property
    def before(self) -> LogLine:
        """The scores from before the first step."""
        return self.eval_history[0] if self.eval_history and self.eval_history[0]["step"] == 0 else {}

    def best(self, ranking: Ranking) -> LogLine | None:
        """The best evaluation since training began."""
        scored = [line for line in self.evaluations if line["step"] and line.get(ranking.key) is not None]
        return min(scored, key=ranking.place_of, default=None)


def series(history: list[LogLine], name: str) -> dict[int, float]:
    """One figure's values by step, wherever the log has it."""
    return {line["step"]: line[name] for line in history if line.get(name) is not None}
