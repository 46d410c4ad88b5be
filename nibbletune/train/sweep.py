"""--sweep: a run for each combination of some options' values, each in a folder of its own."""

import itertools
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import Field
from pathlib import Path
from typing import Any, NamedTuple

from nibbletune.cli import preflight
from nibbletune.config import flags
from nibbletune.config.options import TrainConfig
from nibbletune.config.other_tools.aliases import ALIASES
from nibbletune.io import commas, console
from nibbletune.io.errors import Problems, UsageError
from nibbletune.runs import comparison, folders
from nibbletune.runs.record import RunRecord
from nibbletune.runs.stored import read_finished_record

HEADING = "A sweep of"  # Of its report.
MOST_TRIALS = 1000
_LONGEST_SHOWN = 60  # Characters of a value, since it is part of a folder's name.
_SWEEPABLE_SECTIONS = ("model", "adapter", "data", "prompts", "objective", "training")
# These may change when a run resumes, but a finished trial that differs in them is another trial.
_ALSO_COMPARED = (
    *("base_model", "teacher", "num_epochs", "max_steps", "val_metrics", "do_mmlu_eval"),
    *("early_stopping_patience", "metric_for_best_model", "greater_is_better"),
)


class Trial(NamedTuple):
    """One combination of the swept values, and the config of its run."""

    values: dict[str, Any]
    config: TrainConfig

    @property
    def folder(self) -> Path:
        return Path(str(self.config.output.output_dir)).expanduser()

    @property
    def label(self) -> str:
        return " ".join(f"{name}={_shown(value)}" for name, value in self.values.items())

    @property
    def cells(self) -> list[str]:
        return [_shown(value) for value in self.values.values()]

    def finished_record(self) -> RunRecord | None:
        return read_finished_record(self.folder)

    def is_done(self, record: RunRecord) -> bool:
        """Whether its folder holds this very run, finished. `record` is the one that it would write."""
        if self.config.output.overwrite_output_dir and not folders.is_relaunch():
            return False
        earlier = self.finished_record()
        if earlier is None:
            return False
        differences = comparison.differences(earlier, record) or comparison.differences(earlier, record, _ALSO_COMPARED)
        if differences:
            raise UsageError(
                f"{self.folder} is a finished trial that differs from this one in {', '.join(differences)}. "
                "Restore that, choose another --output_dir, or start again with --overwrite_output_dir."
            )
        return True


class Sweep:
    """The trials of --sweep, and the folder that holds theirs. Creating one checks every trial's options."""

    def __init__(self, config: TrainConfig) -> None:
        preflight.check_sweep(config)
        self.config = config
        grid = _grid(config)
        self.folder = Path(config.output.output_dir or f"{folders.default_folder(config)}.sweep").expanduser()
        combinations = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
        with console.each_notice_once():
            self.trials = [Trial(values, self._config_of(config, values)) for values in combinations]
        if len({trial.folder for trial in self.trials}) < len(self.trials):
            raise UsageError("--sweep has a value twice, or two that look alike in a folder's name. Keep one.")

    def check_trials(self, settle: Callable[[TrainConfig], TrainConfig]) -> None:
        """Check every trial's options against its objective, before the first one trains."""
        with console.each_notice_once():
            ranked_by = {settle(trial.config).evaluation.metric_for_best_model for trial in self.trials}
        if len(ranked_by) > 1:
            raise UsageError(
                f"some trials would be ranked by {' and others by '.join(sorted(ranked_by))}. Name a score that all "
                "have with --metric_for_best_model, such as exact_match."
            )

    def check_folders(self) -> None:
        """Refuse to write over another job's files, in the sweep's folder or in a trial's."""
        if folders.holds_other_work(self.folder, HEADING):
            raise UsageError(f"{self.folder} holds a run or a report that is no sweep's. Choose another --output_dir.")
        for trial in self.trials:
            if trial.config.output.overwrite_output_dir or not trial.finished_record():
                folders.check_usable(trial.folder, trial.config.output, trial.config.adapter.lora_weights)

    def _config_of(self, config: TrainConfig, values: dict[str, Any]) -> TrainConfig:
        folder = self.folder / _folder_name(values)
        given = (config.given | {*values, "output_dir"}) - {"sweep"}
        trial = config.updated(**values, sweep=(), output_dir=str(folder), given=given)
        if "lora_alpha" in config.implied:  # LLaMA-Factory's default follows the rank.
            trial = trial.implying(lora_alpha=config.adapter.lora_alpha * trial.adapter.lora_r / config.adapter.lora_r)
        return preflight.check_options(trial)


def _folder_name(values: dict[str, Any]) -> str:
    name = ".".join(f"{option}-{_shown(value)}" for option, value in values.items())
    return re.sub(r"[^\w.+-]", "_", name)


def _sweepable(config: TrainConfig) -> set[str]:
    names = {name for section in _SWEEPABLE_SECTIONS for name in vars(getattr(config, section))}
    return names - {"sweep", "do_train"}


def _grid(config: TrainConfig) -> dict[str, list[Any]]:
    """Each swept option, with its values."""
    grid: dict[str, list[Any]] = {}
    with Problems() as problems:
        for setting in config.training.sweep:
            spelling, _, words = setting.partition("=")
            name = _option_name(spelling)
            with problems.collecting():
                if name not in _sweepable(config) or not words or name in grid:
                    raise UsageError(
                        "--sweep takes each option of the model, the data or training once, as in "
                        f"learning_rate=1e-4,3e-4, and not {setting!r}."
                    )
                grid[name] = [_value(config.declared()[name], word) for word in commas.split(words)]
    count = math.prod(len(values) for values in grid.values())
    if count > MOST_TRIALS:
        raise UsageError(f"--sweep makes {count:,} trials, and the limit is {MOST_TRIALS:,}. Give fewer values.")
    return grid


def _option_name(spelling: str) -> str:
    """Our name for an option, which may be written with dashes, or as another tool calls it."""
    name = spelling.replace("-", "_")
    alias = ALIASES.get(name)
    return alias.option if alias and alias.option else name


def _value(option: Field[Any], word: str) -> Any:
    """The value that a word gives this option. A text may stand in double quotes, and a list in brackets."""
    words = [word]
    with suppress(ValueError):
        if word.startswith('"'):
            words = [json.loads(word)]
        elif word.startswith("[") and option.default == ():
            words = [str(item) for item in json.loads(word)]
    return flags.convert(option, words, option.name)


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(map(str, value))
    return str(value)[-_LONGEST_SHOWN:]
