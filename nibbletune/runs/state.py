"""How far a run has got."""

from dataclasses import dataclass, field
from typing import Any

LogLine = dict[str, Any]  # Of metrics.jsonl: a `step`, and either that step's figures or an evaluation's.


@dataclass
class TrainState:
    """All that a run knows beside its tensors. Data order and dropout follow from the seed and the step."""

    warmup_steps: int
    step: int = 0
    updates: int = 0  # The steps that were not skipped.
    skipped_in_a_row: int = 0
    timed_tokens: int = 0
    timed_examples: int = 0
    timed_seconds: float = 0.0
    scaler: dict[str, Any] = field(default_factory=dict)  # float16's loss scale.
    eval_history: list[LogLine] = field(default_factory=list)  # The evaluations' lines.

    @property
    def evaluations(self) -> list[LogLine]:
        """The lines that have a held-out loss."""
        return [line for line in self.eval_history if "eval_loss" in line]

    @property
    def before(self) -> LogLine:
        """The scores from before the first step."""
        return self.eval_history[0] if self.eval_history and self.eval_history[0]["step"] == 0 else {}

    def best(self) -> LogLine | None:
        """The evaluation with the lowest loss since training began."""
        scored = [line for line in self.evaluations if line["step"] and line["eval_loss"] is not None]
        return min(scored, key=lambda line: line["eval_loss"], default=None)


def series(history: list[LogLine], name: str) -> dict[int, float]:
    """One figure's values by step, wherever the log has it."""
    return {line["step"]: line[name] for line in history if line.get(name) is not None}
