"""Finding the objective that the options name."""

import importlib
import typing

from nibbletune.config.options import ObjectiveName, TrainConfig
from nibbletune.io import console
from nibbletune.objectives.objective import Objective


def objective_class(name: str) -> type[Objective]:
    """The `OBJECTIVE` of objectives/NAME.py."""
    return importlib.import_module(f"{__package__}.{name}").OBJECTIVE


def settle_objective(config: TrainConfig) -> TrainConfig:
    """Check the options against their objective, and return them with its defaults."""
    name = config.objective.objective
    kind = objective_class(name)
    for flag in vars(config.objective):
        if flag in config.given and flag not in ("objective", *kind.flags):
            users = [other for other in typing.get_args(ObjectiveName) if flag in objective_class(other).flags]
            console.notice(f"--{flag} has no effect with --objective {name}. It is for {', '.join(users)}.")
    return kind.with_defaults(config)
