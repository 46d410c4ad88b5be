"""A job's hold on its run folder. Only the first rank touches it, and it shares what it reads."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from nibbletune import console, files, model_cards, runs
from nibbletune.data import requests
from nibbletune.data.dataset import Data
from nibbletune.distributed.world import World
from nibbletune.errors import Diverged, UsageError
from nibbletune.model import adapter_files
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.model.loader import AdaptedModel
from nibbletune.model.precision import dtype_name
from nibbletune.model.probe import Probe
from nibbletune.model.repository import Repository
from nibbletune.model.tokenizer import make_transformers_agree, make_visible, save_tokenizer
from nibbletune.options import HubOptions, OutputOptions, TrainConfig
from nibbletune.train import checkpoints
from nibbletune.train.checkpoints import Checkpoint, TrainState
from nibbletune.train.folder import HeldFolder

# Nodes may keep the model and the data in different places; fingerprints compare those.
_OWN_TO_A_NODE = "config cache_dir local_files_only verbose base_model tokenizer lora_weights data_path valid_path "
_OWN_TO_A_NODE += (
    "data_mix_in_path chat_template output_dir run_id max_memory dump_examples score_rows resume_from_checkpoint"
)


def new_record(
    config: TrainConfig,
    model: AdaptedModel,
    start: SavedAdapter | None,
    data: Data,
    conventions: runs.Conventions,
    world_size: int,
) -> dict[str, Any]:
    """run.json, as far as it is known before any weight is read."""
    return {
        "format_version": runs.FORMAT_VERSION,
        "status": "unfinished",
        "options": config.as_dict() | {"system_prompt": data.chat.settings.system_prompt},
        "conventions": asdict(conventions),
        "versions": runs.versions(),
        "world_size": world_size,
        "compute_dtype": dtype_name(model.precision.dtype),
        "quantizes_experts": model.precision.quantizes_experts,
        **data.chat.settings.for_record(),
        # An adapter that does not say may have learnt to think.
        "thinking_rows": data.thinking_rows() + (start.record.get("thinking_rows", 1) if start else 0),
        "reasoning_rows": data.rows_with("reasoning") + (start.record.get("reasoning_rows", 0) if start else 0),
        "stop_token_ids": data.chat.stop_ids(),
        "bos": data.chat.bos,
        "auto_class": model.source.auto_class(),
        "base_revision": model.source.repository.commit,
        "data_fingerprint": data.fingerprint(),
        "eval_fingerprint": data.eval_set.fingerprint(),
        "start_fingerprint": files.checksum(start.weights_path) if start else None,
        "training_examples": len(data.train_set),
        "longest_example": int(data.train_set.lengths.max()),
        "answer_tokens": data.answer_tokens(),
    }


@contextmanager
def open_run(
    options: OutputOptions, record: dict[str, Any], is_wanted: bool, may_differ: bool, total_steps: int, world: World
) -> Iterator["RunDir"]:
    """Lock the folder and find what to resume. Nothing in it changes yet.

    `may_differ` lets a run that misread its data go on with other tokens than it had.
    """
    with ExitStack() as lock:
        run = RunDir(options, record, is_wanted, may_differ, world, lock)
        if run.finished_steps > total_steps:
            raise UsageError(
                f"{run.path} holds the finished adapter of step {run.finished_steps}, which this shorter run would "
                "replace. Raise --max_steps or --num_epochs, or choose another --output_dir."
            )
        if run.resumed and run.resumed.state.step > total_steps:
            raise UsageError(
                f"{run.resumed.path} is past --max_steps and --num_epochs, which end the run at step {total_steps}. "
                "Raise them, or export that checkpoint."
            )
        yield run


class RunDir:
    def __init__(
        self,
        options: OutputOptions,
        record: dict[str, Any],
        is_wanted: bool,
        may_differ: bool,
        world: World,
        lock: ExitStack,
    ) -> None:
        self.path, self.record, self.world = Path(str(options.output_dir)).expanduser(), record, world
        self._folder = lock.enter_context(HeldFolder(self.path)) if world.is_main and is_wanted else None
        self._wants_checkpoints = options.save_steps != 0 or bool(options.save_epochs)
        self._tokenizer_files: dict[Path, bytes] = {}
        self.resumed: Checkpoint | None = None
        self.note()  # Ranks that differ should say so before a checkpoint is sent to them.
        self.resumed, self._overwrites, self.finished_steps = world.from_main(lambda: self._claim(options))
        self.record["finished_steps"] = self.finished_steps
        self.history = self.resumed.history if self.resumed else []  # The lines of metrics.jsonl.
        if self.resumed and self.resumed.record["data_fingerprint"] != record["data_fingerprint"]:
            self._accept_other_tokens(self.resumed, world.from_main(lambda: may_differ))
        self.note()

    def _accept_other_tokens(self, resumed: Checkpoint, may_differ: bool) -> None:
        if may_differ:
            resumed.record["data_fingerprint"] = self.record["data_fingerprint"]
            resumed.references = {}  # They are scores of the other tokens.
            console.notice(
                "this run misread some of its rows when it began. It goes on with the corrected ones, so its loss may "
                "jump. It recorded too little to tell if rows were edited too."
            )

    def note(self, **facts: Any) -> None:
        """Add to the record, and check that all ranks, and the run being resumed, say the same."""
        self.record |= facts
        records = self.world.all_gather(self.record)
        shared = [name for name in self.record["options"] if name not in _OWN_TO_A_NODE.split()]
        for rank, record in enumerate(records):
            if found := runs.differences(records[0], record, shared):
                raise UsageError(f"rank {rank} differs from rank 0 in {', '.join(found)}. Give every node the same.")
        if self.resumed and (found := runs.differences(self.resumed.record, self.record)):
            raise UsageError(
                f"{self.resumed.path} cannot be resumed, since this job differs from it in {', '.join(found)}. "
                "Restore that, choose another --output_dir, or start again with --overwrite_output_dir."
            )

    def begin(self, data: Data, hub: HubOptions) -> None:
        """The first change to the folder."""
        if not self._folder:
            return
        self.record["requests_key"] = requests.save(data.requests(), hub.cache_dir)
        tokenizer = data.chat.tokenizer_to_save(with_tools=data.rows_with("tools") > 0)
        folder = self.folder()
        with files.reporting_full_disk(folder), tempfile.TemporaryDirectory(files.PARTIAL, ".", folder) as scratch:
            save_tokenizer(tokenizer, Path(scratch))
            make_visible(data.chat.visible_tokens, Path(scratch))
            make_transformers_agree(tokenizer, Repository(scratch, hub))
            self.record["tokenizer_files"] = sorted(path.name for path in Path(scratch).iterdir())
            saved = filter(Path.is_file, Path(scratch).rglob("*"))
            self._tokenizer_files = {path.relative_to(scratch): path.read_bytes() for path in saved}
        if self._overwrites:
            runs.clear(folder)
        for leftover in folder.glob(f".*{files.PARTIAL}"):
            files.remove(leftover)
        if self.resumed:
            checkpoints.leave_log_with_later(folder, self.resumed.state.step)
        self._write_beginnings(folder)
        if self.resumed:
            console.say(f"Resuming from {self.resumed.path}")

    def folder(self) -> Path:
        """Where to write. `path` is what the user calls it."""
        assert self._folder
        if self._folder.remake_if_deleted():
            self._write_beginnings(self._folder.handle)
        self.path = self._folder.locate()
        return self._folder.handle

    def log(self, line: dict[str, Any]) -> None:
        if self._folder:
            with files.reporting_full_disk(path := self.folder() / runs.METRICS), path.open("a") as file:
                file.write(json.dumps(line) + "\n")
            self.history.append(line)

    def save_checkpoint(
        self, state: TrainState, model: AdaptedModel, optimizer: dict[str, Tensor], references: Mapping[str, np.ndarray]
    ) -> None:
        if (metrics := self.folder() / runs.METRICS).exists():
            files.flush(metrics)
        checkpoints.save(self.folder(), self.record, state, model, optimizer, references, self._tokenizer_files)

    def wandb_id(self) -> str:
        """It is saved with every checkpoint, so that a resume goes on with the same run there."""
        earlier = self.resumed.record if self.resumed and runs.is_inside(self.resumed.path, self.path) else {}
        self.record["wandb_id"] = os.environ.get("WANDB_RUN_ID") or earlier.get("wandb_id") or uuid.uuid4().hex
        return self.record["wandb_id"]

    def adapter_at(self, step: int) -> dict[str, Tensor] | None:
        """From this run's checkpoint, or from the one beside what it resumed, if either is whole."""

        def read() -> dict[str, Tensor] | None:
            homes = [self.folder(), *([self.resumed.path.parent] if self.resumed else [])]
            paths = [home.resolve() / f"checkpoint-{step}" for home in homes]
            return next((checkpoints.load(path).adapter for path in paths if not checkpoints.damage(path)), None)

        return self.world.from_main(read)

    def save_adapter(self, model: AdaptedModel, probe: Probe) -> None:
        if not probe.trained.isfinite().all():
            raise Diverged(
                "the last update left the model's output not finite. Lower --learning_rate, or use a checkpoint."
            )
        if self._folder:
            adapter_files.save(model, self.folder())
            probe.save(self.folder() / runs.PROBE)

    def finish(self, results: dict[str, Any]) -> None:
        if self._folder:
            finished = self.record | {"status": "finished", "results": results}
            if not model_cards.write_for_run(self.folder(), self.path.resolve().name, finished):
                console.notice(f"{self.path / model_cards.NAME} is not ours as it stands, so it gets no model card.")
            files.write_json(self.folder() / runs.RUN, finished)
            if not self._wants_checkpoints:
                checkpoints.discard(self.folder(), results["steps"])  # It insured the run until now.

    def finish_untrained(self, scores: dict[str, Any]) -> None:
        if self._folder:
            runs.clear(self.folder())
            self.log({"step": 0} | scores)
            results = {"steps": 0} | scores
            files.write_json(self.folder() / runs.RUN, self.record | {"status": "evaluated", "results": results})

    def _write_beginnings(self, folder: Path) -> None:
        files.write_json(folder / runs.RUN, self.record)
        for name, content in self._tokenizer_files.items():
            with files.staged(folder / name) as staging:
                staging.write_bytes(content)
        files.write_text(folder / runs.METRICS, "".join(json.dumps(line) + "\n" for line in self.history))

    def _claim(self, options: OutputOptions) -> tuple[Checkpoint | None, bool, int]:
        """The checkpoint to resume, whether to clear the folder, and the steps of a finished adapter in it."""
        if not self._folder:
            return None, False, 0
        runs.check_usable(self.path, options, self.record["options"]["lora_weights"])
        before = runs.read_record(self.path) or {}
        is_restart = self._is_restart(before)
        overwrites = options.overwrite_output_dir and not is_restart
        resumed = None if overwrites else checkpoints.load_newest(self.path)
        # A checkpoint from elsewhere only starts a folder. Once that has its own, those are further on.
        named = None if is_restart else options.resume_from_checkpoint
        if named and resumed and before["status"] == "unfinished" and runs.goes_on_from(resumed.path, named):
            named = None  # This very command has got further since.
        if named and (resumed is None or runs.is_inside(Path(named), self.path)):
            resumed = checkpoints.load_named(Path(named).expanduser())
        if overwrites:
            return resumed, True, 0
        has_adapter = (self.path / runs.ADAPTER_WEIGHTS).exists()
        if has_adapter and not (resumed and runs.is_inside(resumed.path, self.path)):
            raise UsageError(
                f"{self.path} holds a finished adapter, and no whole checkpoint to go on from. Train it further with "
                f"--lora_weights {self.path} and another --output_dir, or replace it with --overwrite_output_dir."
            )
        if "damage" in before:
            console.notice(f"{before['damage']} It is written anew.")
        # The record has no results while the run is trained further, nor if it is a checkpoint's copy.
        recorded = before.get("results", {}).get("steps") or before.get("finished_steps")
        return resumed, False, (recorded or max(runs.checkpoints(self.path))) if has_adapter else 0

    def _is_restart(self, before: dict[str, Any]) -> bool:
        """A launcher that repeats the command means to go on, whatever the command said about starting."""
        is_unfinished = before.get("status") == "unfinished" and not runs.differences(before, self.record)
        return is_unfinished and bool(runs.checkpoints(self.path)) and runs.is_relaunch()
