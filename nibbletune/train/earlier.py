"""What a job keeps from the run that it will resume, before it reads its data or builds its adapter.

`claim.py` decides what is resumed, but needs the job's record for that, and the record depends on what is kept here.
So this is a look ahead, with no lock. Should it find another run than the claim does, the records' comparison says so.
"""

import datetime
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nibbletune import runs
from nibbletune.base.tensor_files import TensorFile
from nibbletune.config.options import TrainConfig
from nibbletune.model import adapter_files
from nibbletune.runs import checkpoints, comparison, folders
from nibbletune.runs.record import RunRecord
from nibbletune.runs.stored import list_checkpoints, read_finished_record, read_record, read_status


@dataclass(frozen=True)
class EarlierRun:
    """The run that is already in the job's folder, or that --resume_from_checkpoint names. The default is none."""

    record: RunRecord | None = None
    day: datetime.date = field(default_factory=lambda: datetime.date.today())  # For a template that writes the date.
    lora_config: Any = None  # A run keeps its own, whatever is adapted by default now.
    adapted_modules: set[str] = field(default_factory=set)

    @classmethod
    def find(cls, config: TrainConfig) -> "EarlierRun":
        if not config.training.do_train:
            return cls()
        output = config.output
        folder = Path(str(output.output_dir)).expanduser()
        is_restart = folders.is_relaunch() and read_status(folder) == "unfinished"
        keeps_folder = is_restart or not output.overwrite_output_dir

        candidates = _newest_first(folder) if keeps_folder else []
        if output.resume_from_checkpoint:
            named = Path(output.resume_from_checkpoint).expanduser()
            candidates += [*_newest_first(named), named]
        for checkpoint in candidates:
            if not checkpoints.damage(checkpoint):  # Whoever loads the run will name a damaged one.
                return cls._of_checkpoint(checkpoint)

        # A finished run need have no checkpoint, and a sweep compares its trials with what they were.
        return cls(read_finished_record(folder)) if keeps_folder else cls()

    @classmethod
    def _of_checkpoint(cls, checkpoint: Path) -> "EarlierRun":
        record = read_record(checkpoint)
        assert record, "a whole checkpoint has one"
        modules = adapter_files.adapted_modules(TensorFile(checkpoint / runs.ADAPTER_WEIGHTS).names)
        return cls(record, record.template_date, adapter_files.read_config(checkpoint), modules)

    def has_adapter_for(self, config: TrainConfig, modules: list[str]) -> bool:
        """Whether this job can go on with its adapter. If not, the job will be refused, or will start afresh."""
        if not self.record or not self.lora_config or comparison.differing_options(self.record.config, config):
            return False
        return self.adapted_modules <= set(modules)


def _newest_first(folder: Path) -> list[Path]:
    return list(reversed(list_checkpoints(folder).values()))
