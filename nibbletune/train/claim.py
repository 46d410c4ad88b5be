"""Claiming the run folder: it is locked, and the checkpoint to resume is found. Nothing in it changes yet.

Only the first rank touches the folder, and it shares what it reads. A job resumes from the first of these that applies:

1. A launcher is repeating this very job: the folder's newest checkpoint, whatever the flags say.
2. --overwrite_output_dir: nothing of the folder's own, but what --resume_from_checkpoint names elsewhere.
3. --resume_from_checkpoint names something in the folder, or the folder has no checkpoint: the one that is named.
4. Otherwise: the folder's newest checkpoint, if it has one.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from nibbletune import runs
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.memory.plan import MemoryPlan
from nibbletune.runs import checkpoints, comparison, folders
from nibbletune.runs.checkpoints import Checkpoint
from nibbletune.runs.held_folder import HeldFolder
from nibbletune.runs.record import RunRecord
from nibbletune.runs.stored import StoredRun, list_checkpoints, read_run
from nibbletune.train import misread_rows
from nibbletune.train.job import Job


@dataclass(frozen=True)
class Claim:
    """A job's right to its run folder, and what it found there."""

    path: Path
    folder: HeldFolder | None  # None on the other ranks, and for an evaluation with no --output_dir.
    resumed: Checkpoint | None
    overwrites: bool  # Whether an earlier run is to be cleared away.
    finished_steps: int  # Of a finished adapter in the folder, which is trained further.

    @property
    def saved_plan(self) -> MemoryPlan | None:
        return MemoryPlan(**self.resumed.plan) if self.resumed else None


class _Contents(NamedTuple):
    resumed: Checkpoint | None = None
    overwrites: bool = False
    finished_steps: int = 0


@contextmanager
def claim_run_folder(job: Job) -> Iterator[Claim]:
    """Refuses a job that would destroy a run, or that differs from the one that it resumes."""
    config = job.config
    path = Path(str(config.output.output_dir)).expanduser()
    writes = job.world.is_main and (config.training.do_train or "output_dir" in config.given)
    with HeldFolder(path) if writes else nullcontext() as folder:
        resumed, overwrites, finished_steps = job.world.from_main(
            lambda: _inspect(path, job) if writes else _Contents()
        )
        if resumed:
            require_resumable(resumed, job.record)
        if finished_steps > job.steps.total:
            raise UsageError(
                f"{path} holds the finished adapter of step {finished_steps}, which this shorter run would replace. "
                "Raise --max_steps or --num_epochs, or choose another --output_dir."
            )
        if resumed and resumed.state.step > job.steps.total:
            raise UsageError(
                f"{resumed.path} is past --max_steps and --num_epochs, which end the run at step {job.steps.total}. "
                "Raise them, or export that checkpoint."
            )
        if resumed:  # Last, since it may download the base.
            require_resumable(resumed, job.record_with_base())
        yield Claim(path, folder, resumed, overwrites, finished_steps)


def require_resumable(checkpoint: Checkpoint, record: RunRecord) -> None:
    found = comparison.differences(checkpoint.record, record)
    if found:
        raise UsageError(
            f"{checkpoint.path} cannot be resumed, since this job differs from it in {', '.join(found)}. "
            "Restore that, choose another --output_dir, or start again with --overwrite_output_dir."
        )


def _inspect(path: Path, job: Job) -> _Contents:
    output = job.config.output
    folders.check_usable(path, output, job.config.adapter.lora_weights)
    before = read_run(path)
    is_restart = _is_restart(path, before, job.record)
    overwrites = output.overwrite_output_dir and not is_restart
    own = None if overwrites else checkpoints.load_newest(path)
    resumed = own if is_restart else _own_or_named(own, output.resume_from_checkpoint, path, before)
    if resumed:
        resumed = _on_corrected_tokens(resumed, job)
    if overwrites:
        return _Contents(resumed, overwrites=True)

    has_adapter = (path / runs.ADAPTER_WEIGHTS).exists()
    if has_adapter and not (resumed and folders.is_inside(resumed.path, path)):
        raise UsageError(
            f"{path} holds a finished adapter, and no whole checkpoint to go on from. Train it further with "
            f"--lora_weights {path} and another --output_dir, or replace it with --overwrite_output_dir."
        )
    if before and before.damage:
        console.notice(f"{before.damage} It is written anew.")
    return _Contents(resumed, finished_steps=_finished_steps(path, before) if has_adapter else 0)


def _is_restart(path: Path, before: StoredRun | None, record: RunRecord) -> bool:
    """Whether a launcher is repeating this very job. It then means to go on, whatever the command says of starting."""
    if not folders.is_relaunch() or not before or not before.record or not list_checkpoints(path):
        return False
    return before.status == "unfinished" and not comparison.differences(before.record, record)


def _own_or_named(own: Checkpoint | None, name: str | None, path: Path, before: StoredRun | None) -> Checkpoint | None:
    """The folder's newest checkpoint, or the one that --resume_from_checkpoint names."""
    if not name:
        return own
    if own and not folders.is_inside(Path(name), path):
        return own  # A checkpoint from elsewhere only starts a folder. Once that has its own, those are further on.
    if own and before and before.status == "unfinished" and folders.was_resumed_from(own.path, name):
        return own  # This very command has got further since.
    return checkpoints.load_named(Path(name).expanduser())


def _on_corrected_tokens(resumed: Checkpoint, job: Job) -> Checkpoint:
    """The checkpoint as if it had the job's tokens, where its run had misread the same rows."""
    fingerprint = job.record.data_fingerprint
    if resumed.record.data_fingerprint == fingerprint:
        return resumed
    if not misread_rows.explain_other_tokens(resumed, job.config, job.data):
        return resumed
    console.notice(
        "this run misread some of its rows when it began. It goes on with the corrected ones, so its loss may jump. "
        "It recorded too little to tell if rows were edited too."
    )
    # The references are scores of the other tokens.
    return replace(resumed, record=replace(resumed.record, data_fingerprint=fingerprint), references={})


def _finished_steps(path: Path, before: StoredRun | None) -> int:
    # The record has no results while the run is trained further, nor if it is a checkpoint's copy.
    record = before.record if before else None
    recorded = (record.results.get("steps") or record.finished_steps) if record else 0
    return recorded or max(list_checkpoints(path))
