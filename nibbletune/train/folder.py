"""A job's hold on its run folder. Only the first rank touches it, and it shares what it reads."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from nibbletune import console, files, runs
from nibbletune.errors import UsageError
from nibbletune.model.base import save_tokenizer
from nibbletune.options import TrainOptions
from nibbletune.train import checkpoints
from nibbletune.train.checkpoints import Checkpoint
from nibbletune.train.world import World

_LOCK = ".lock"
# Nodes may keep the model and the data in different places; fingerprints compare those.
_OWN_TO_A_NODE = "config cache_dir local_files_only verbose base_model tokenizer lora_weights data_path valid_path "
_OWN_TO_A_NODE += "data_mix_in_path chat_template output_dir run_id max_memory dump_examples resume_from_checkpoint"


class RunFolder(contextlib.ExitStack):
    def __init__(self, options: TrainOptions, world: World) -> None:
        super().__init__()
        self.options, self.world, self.path = options, world, Path(str(options.output_dir)).expanduser()
        self.record: dict[str, Any] = {
            "format_version": runs.FORMAT_VERSION,
            "status": "unfinished",
            "options": options.as_dict(),
            "versions": runs.versions(),
            "world_size": world.size,
        }
        self.resumed: Checkpoint | None = None

    def agree(self, **facts: Any) -> None:
        """Add to the record, and check that all ranks, and the run being resumed, say the same."""
        self.record |= facts
        records = self.world.gather(self.record)
        shared = [name for name in self.record["options"] if name not in _OWN_TO_A_NODE.split()]
        for rank, record in enumerate(records):
            if found := runs.differences(records[0], record, shared):
                raise UsageError(f"rank {rank} differs from rank 0 in {', '.join(found)}. Give every node the same.")
        if self.resumed and (found := runs.differences(self.resumed.record, self.record)):
            raise UsageError(
                f"{self.resumed.path} cannot be resumed, since this job differs from it in {', '.join(found)}. "
                "Restore that, choose another --output_dir, or start again with --overwrite_output_dir."
            )

    def claim(self, total_steps: int) -> None:
        """Lock the folder and find what to resume. Nothing in it changes yet."""
        self.resumed = self.world.from_main(self._claim)
        self.agree()
        if self.resumed and self.resumed.state.step > total_steps:
            raise UsageError(
                f"{self.resumed.path} is past --max_steps and --num_epochs, which end the run at step {total_steps}. "
                "Raise them, or export that checkpoint."
            )

    def _claim(self) -> Checkpoint | None:
        if not self.path.exists():
            self.callback(self._leave)
        self.enter_context(files.exclusive(self.path, self.path / _LOCK))
        runs.check_usable(self.path, self.options)
        named = Path(self.options.resume_from_checkpoint).expanduser() if self.options.resume_from_checkpoint else None
        if self._is_restart():
            self.options.overwrite_output_dir, named = False, None
        own = None if self.options.overwrite_output_dir else checkpoints.load_newest(self.path)
        # A checkpoint from elsewhere only starts a folder. Once that has its own, those are further on.
        if named and (own is None or runs.is_inside(named, self.path)):
            return checkpoints.load_newest(named) if runs.checkpoints(named) else checkpoints.load(named)
        return own

    def _is_restart(self) -> bool:
        """A launcher that repeats the command means to go on, whatever the command said about starting."""
        counts = (os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
        before = runs.read_record(self.path)
        unfinished = before and before["status"] == "unfinished" and not runs.differences(before, self.record)
        return bool(unfinished and runs.checkpoints(self.path) and any(count != "0" for count in counts))

    def _leave(self) -> None:
        """A job that never began leaves no folder behind."""
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def begin(self, tokenizer: Any, history: list[dict[str, Any]]) -> None:
        if not self.world.is_main:
            return
        if self.options.overwrite_output_dir:
            runs.clear(self.path)
        for leftover in self.path.glob(f".*{files.PARTIAL}"):
            files.remove(leftover)
        with (
            files.reporting_full_disk(self.path),
            tempfile.TemporaryDirectory(files.PARTIAL, ".", self.path) as scratch,
        ):
            save_tokenizer(tokenizer, Path(scratch), self.options)
            self.record["tokenizer_files"] = sorted(path.name for path in Path(scratch).iterdir())
            files.write_json(self.path / runs.RUN, self.record)
            for name in self.record["tokenizer_files"]:
                with files.staged(self.path / name) as staging:
                    Path(scratch, name).rename(staging)
        files.write_text(self.path / runs.METRICS, "".join(json.dumps(line) + "\n" for line in history))
        if self.resumed:
            console.say(f"Resuming from {self.resumed.path}")

    def log(self, line: dict[str, Any]) -> None:
        with files.reporting_full_disk(self.path / runs.METRICS), (self.path / runs.METRICS).open("a") as file:
            file.write(json.dumps(line) + "\n")

    def finish(self, results: dict[str, Any], status: str = "finished") -> None:
        self.record |= {"status": status, "results": results}
        files.write_json(self.path / runs.RUN, self.record)
