"""The defaults that depend on the model, the data and the memory. docs/tuning.md has the measurements behind them."""

import math

from nibbletune.data.dataset import Dataset
from nibbletune.options import TrainConfig, TrainingOptions
from nibbletune.train import advice
from nibbletune.train.plan import Planner

CHOSEN_OPTIONS = ("learning_rate", "embedding_lr_scale", "batch_size", "cutoff_len")
SHORTEST_CUTOFF = 2048  # A machine that cannot hold this much is too small for the job, which the user should hear.
NEW_TOKENS_LR_SCALE = 10.0  # Their rows all start at the mean, and have far to go.

_NARROW_WIDTH, _NARROW_RATE = 576, 1e-3
_WIDE_WIDTH, _WIDE_RATE = 4096, TrainingOptions.learning_rate
_PREFERENCE_RATE = 5e-5
_SMALLEST_BATCH = 4
_ENOUGH_STEPS = 200


def learning_rate(width: int, objective: str) -> float:
    """A power law through two points. A step of one size moves a wider layer's output further."""
    if objective != "sft":
        return _PREFERENCE_RATE
    exponent = math.log(_WIDE_RATE / _NARROW_RATE) / math.log(_WIDE_WIDTH / _NARROW_WIDTH)
    rate = _NARROW_RATE * (max(width, _NARROW_WIDTH) / _NARROW_WIDTH) ** exponent
    return float(f"{rate:.2g}")


def batch_size(config: TrainConfig, train_set: Dataset) -> int:
    """Few rows are learnt better in more and smaller steps, for the same tokens."""
    options = config.training
    if "batch_size" in config.settled or options.max_steps or config.objective.objective != "sft":
        return options.batch_size
    size = TrainingOptions.batch_size
    while size > _SMALLEST_BATCH and options.num_epochs * len(train_set) / size < _ENOUGH_STEPS:
        size //= 2
    return size


def shorter_cutoff(planner: Planner) -> int | None:
    """None if the longest example fits, or if no cut that we would make unasked can help."""
    plan = planner.choose()
    if planner.needed(plan) > planner.limit:
        length = min(advice.fitting_length(planner, plan), planner.longest * 15 // 16)
    else:
        length = planner.longest // 2 if planner.host_needed(plan) > planner.host_limit else planner.longest
    length = max(min(planner.world.all_gather(length)), SHORTEST_CUTOFF)
    return length if length < planner.longest else None
