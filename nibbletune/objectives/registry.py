"""Finding the objective that the options name."""

import importlib
import typing

from nibbletune.config.options import ObjectiveName, TrainConfig
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.objectives.objective import Objective


def objective_class(name: str) -> type[Objective]:
    """The `OBJECTIVE` of objectives/NAME.py."""
    return importlib.import_module(f"{__package__}.{name}").OBJECTIVE


def settle_objective(config: TrainConfig) -> TrainConfig:
    """Check the options against their objective, and return them with its defaults."""
    name = config.objective.objective
    kind = objective_class(name)
    samples = kind.row_kind_for(config).is_prompt
    config = _with_one_answer_limit(config, samples)
    if config.output.dump_rollouts and not samples:
        console.notice("--dump_rollouts has no effect: this run samples no completions.")
        config = config.updated(dump_rollouts=None)
    for flag in vars(config.objective):
        if flag in config.given and flag not in ("objective", *kind.flags):
            users = [other for other in typing.get_args(ObjectiveName) if flag in objective_class(other).flags]
            console.notice(f"--{flag} has no effect with --objective {name}. It is for {', '.join(users)}.")
    return kind.with_defaults(config)


def _with_one_answer_limit(config: TrainConfig, samples: bool) -> TrainConfig:
    """--max_completion_length limits sampled answers, and --target_max_len the data's. Each may stand for the other."""
    names = ("max_completion_length", "target_max_len")
    used, other = names if samples else names[::-1]
    values = config.as_dict()
    if other not in config.given or not values[other]:
        return config
    if used in config.given and values[used] != values[other]:
        raise UsageError("--max_completion_length and --target_max_len conflict: here they mean the same. Keep one.")
    return config.updated(**{used: values[other], other: None}, given=config.given - {other} | {used})
