"""Finding the objective that the options name."""

import importlib
import typing

from nibbletune.config.options import ObjectiveName, TrainConfig
from nibbletune.data.groups import RowKind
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
    if kind.row_kind_for(config) is not RowKind.PROMPT:
        config = _without_sampling(config)
    for flag in vars(config.objective):
        if flag in config.given and flag not in ("objective", *kind.flags):
            users = [other for other in typing.get_args(ObjectiveName) if flag in objective_class(other).flags]
            console.notice(f"--{flag} has no effect with --objective {name}. It is for {', '.join(users)}.")
    return kind.with_defaults(config)


def _without_sampling(config: TrainConfig) -> TrainConfig:
    """With --max_completion_length as the limit on the data's own answers, which is what TRL's DPO means by it."""
    if config.output.dump_rollouts:
        console.notice("--dump_rollouts has no effect: this run samples no completions.")
        config = config.updated(dump_rollouts=None)
    length = config.objective.max_completion_length
    if "max_completion_length" not in config.given or not length:
        return config
    if "target_max_len" in config.given and config.prompts.target_max_len != length:
        raise UsageError("--max_completion_length and --target_max_len conflict: here they mean the same. Keep one.")
    given = config.given - {"max_completion_length"} | {"target_max_len"}
    return config.updated(target_max_len=length, max_completion_length=None, given=given)
