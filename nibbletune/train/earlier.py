"""What a job keeps from the run that it will resume, before it reads its data or builds its adapter."""

import datetime
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nibbletune import runs
from nibbletune.data.dataset import Data
from nibbletune.model import adapter_files
from nibbletune.model.tensor_files import TensorFile
from nibbletune.options import OutputOptions
from nibbletune.train import checkpoints

_DROPPING_FEATURES = {"bad_answer", "untrained_turns", "too_long", "workbook"}  # They change the number of rows.
_DATA_OPTIONS = "data_path dataset_config dataset_split valid_path data_mix_in_path tokenizer chat_template"


@dataclass(frozen=True)
class EarlierRun:
    """The default stands for none."""

    day: datetime.date = field(default_factory=lambda: datetime.date.today())
    lora_config: Any = None  # A run keeps its own, whatever is adapted by default now.
    adapted_modules: set[str] = field(default_factory=set)
    began: float = 0.0
    record: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def find(cls, output: OutputOptions) -> "EarlierRun":
        record = runs.read_record(Path(str(output.output_dir)).expanduser()) if runs.is_relaunch() else None
        starts_afresh = output.overwrite_output_dir and not (record and record["status"] == "unfinished")
        for name in filter(None, (None if starts_afresh else output.output_dir, output.resume_from_checkpoint)):
            folder = Path(name).expanduser()
            named = [folder] if name == output.resume_from_checkpoint else []
            for checkpoint in [*reversed(runs.checkpoints(folder).values()), *named]:
                if not checkpoints.damage(checkpoint):  # Whoever loads it will say so.
                    return cls._read(checkpoint)
        # A finished run need have no checkpoint, and a sweep compares its trials with what they were.
        record = None if starts_afresh else runs.read_record(Path(str(output.output_dir)).expanduser())
        return cls(record=record) if record and record["status"] == "finished" and record["options"] else cls()

    @classmethod
    def _read(cls, checkpoint: Path) -> "EarlierRun":
        record = runs.read_record(checkpoint) or {}
        modules = adapter_files.adapted_modules(TensorFile(checkpoint / runs.ADAPTER_WEIGHTS).names)
        tokenizers = (folder / "tokenizer_config.json" for folder in (checkpoint.parent, checkpoint))
        began = min((path.stat().st_mtime for path in tokenizers if path.exists()), default=0.0)
        day = runs.PromptFormat.of(record).day
        return cls(day, adapter_files.read_config(checkpoint), modules, began, record)

    def fits(self, options: dict[str, Any], modules: list[str]) -> bool:
        """If not, the job is refused once the run folder is opened, or starts afresh."""
        is_same = bool(self.lora_config) and not runs.differences(self.record, {"options": options})
        return is_same and self.adapted_modules <= set(modules)

    def may_have_had_other_tokens(self, data: Data, options: dict[str, Any]) -> bool:
        """Whether a difference in the tokens may come from how the run read its files, and not from their content.

        Its record lists the features of rows that it misread, if any, but has no checksum of the files. If none has
        changed, the reading has. If they were copied or touched, it may have where the rows have such a feature.
        """
        before, misread = self.record.get("options", {}), set(self.record.get("misread_features", ()))
        names = _DATA_OPTIONS.split()
        if not misread or any(Path(str(before.get(name))).name != Path(str(options[name])).name for name in names):
            return False
        paths = [path for cache in data.caches for path in cache.source.paths]
        is_in_place = all(before.get(name) == options[name] for name in names)
        if is_in_place and all(path.stat().st_mtime <= self.began for path in paths):
            return True
        has_other_count = self.record["training_examples"] != len(data.train_set)
        return bool(data.features() & misread & _DROPPING_FEATURES if has_other_count else data.features() & misread)
