"""Checkpoints: atomic, checksummed, safetensors and JSON only, and the same for every number of ranks."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors.torch import load_file, save_file
from torch import Tensor

from nibbletune import runs
from nibbletune.io import console, files
from nibbletune.io.errors import UsageError
from nibbletune.runs import checksums, migrations
from nibbletune.runs.record import RunRecord
from nibbletune.runs.state import LogLine, TrainState
from nibbletune.runs.stored import list_checkpoints, read_record

STATE = "state.json"
OPTIMIZER = "optimizer.safetensors"
REFERENCES = "references.safetensors"
_EVAL_HISTORY = (
    "history"  # Its key in state.json. The steps' own lines stay in metrics.jsonl, as they grow with the run.
)


@dataclass
class Checkpoint:
    """A checkpoint that has been read."""

    path: Path
    record: RunRecord
    state: TrainState
    plan: dict[str, Any]  # The memory plan that was in force.
    adapter: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    references: dict[str, np.ndarray]  # The objective's arrays, such as the reference model's log-probabilities.
    history: list[LogLine]  # metrics.jsonl up to its step.

    def release_tensors(self) -> None:
        self.adapter.clear()
        self.optimizer.clear()
        self.references.clear()


def save(
    folder: Path,
    record: RunRecord,
    state: TrainState,
    plan: dict[str, Any],
    optimizer: dict[str, Tensor],
    references: Mapping[str, np.ndarray],
    write_adapter: Callable[[Path], None],
) -> None:
    """`write_adapter` puts the adapter and its tokenizer into the folder that it is given."""
    saved_state = {"plan": plan} | asdict(state)
    saved_state[_EVAL_HISTORY] = saved_state.pop("eval_history")
    with files.staged(folder / f"checkpoint-{state.step}") as staging:
        staging.mkdir()
        write_adapter(staging)
        save_file(optimizer, staging / OPTIMIZER)
        if references:  # Computed again in other packs, they would differ in their last bits.
            # safetensors writes an array's memory as it lies, whatever its strides.
            contiguous = {name: np.ascontiguousarray(array) for name, array in references.items()}
            safetensors.numpy.save_file(contiguous, staging / REFERENCES)
        (staging / STATE).write_text(json.dumps(saved_state))
        (staging / runs.RUN).write_text(json.dumps(replace(record, status="checkpoint").as_json(), indent=2))
        checksums.write(staging, [path.name for path in staging.iterdir() if path.is_file()])


def prune(folder: Path, newest: int, keep: int, best: int | None) -> None:
    """Discard the oldest until `keep` are left, but never those of the steps `newest` and `best`."""
    steps = [step for step in list_checkpoints(folder) if step <= newest]
    dispensable = [step for step in steps if step not in (newest, best)]
    excess = max(0, len(steps) - keep)
    for step in dispensable[:excess]:
        discard(folder, step)


def copy_log_to_later(folder: Path, step: int) -> None:
    """Give each checkpoint after `step` a copy of metrics.jsonl, which a run that goes back to that step will cut."""
    log = folder / runs.METRICS
    for later_step, path in list_checkpoints(folder).items():
        if later_step > step and log.exists() and not (path / log.name).exists():
            with files.staged(path / log.name) as staging:
                staging.write_bytes(log.read_bytes())


def discard(folder: Path, step: int) -> None:
    path = folder / f"checkpoint-{step}"
    if path.exists():  # Renamed first, so that a kill leaves no half of a checkpoint under its name.
        files.remove(path.rename(folder / f".discarded-{step}{files.PARTIAL}"))


def damage(path: Path) -> str | None:
    """What is wrong with a checkpoint, or None if it is whole."""
    try:
        saved = json.loads((path / runs.CHECKSUMS).read_bytes())
        for name in sorted({STATE, OPTIMIZER, runs.RUN, runs.ADAPTER_WEIGHTS, *saved}):
            if files.checksum(path / name) != saved[name]:
                return f"{name} has changed"
    except OSError as error:
        return f"{Path(error.filename).name} cannot be read"
    except (ValueError, KeyError, TypeError):
        return f"{runs.CHECKSUMS} is broken"
    return None if read_record(path) else f"{runs.RUN} is no record of a run"


def load(path: Path) -> Checkpoint:
    fault = damage(path)
    record = None if fault else read_record(path)
    if record is None:
        raise UsageError(f"{path} is no whole checkpoint: {fault}. Name another, or start from it with --lora_weights.")
    saved = migrations.checkpoint_state(files.read_json(path / STATE), record.config.training.batch_size)
    plan = saved.pop("plan")
    eval_history = saved.pop(_EVAL_HISTORY)
    step_lines = saved.pop("logged_steps") or _logged_steps(path, saved["step"])
    return Checkpoint(
        path=path,
        record=record,
        state=TrainState(**saved, eval_history=eval_history),
        plan=plan,
        adapter=load_file(path / runs.ADAPTER_WEIGHTS),
        optimizer=load_file(path / OPTIMIZER),
        references=safetensors.numpy.load_file(path / REFERENCES) if (path / REFERENCES).exists() else {},
        history=sorted(step_lines + eval_history, key=lambda line: line["step"]),
    )


def _logged_steps(checkpoint: Path, last_step: int) -> list[LogLine]:
    logs = [folder / runs.METRICS for folder in (checkpoint, checkpoint.parent)]
    log = next((path for path in logs if path.is_file()), None)
    if log is None:
        console.notice(f"there is no {runs.METRICS} beside {checkpoint}, so the run's curves begin at its step.")
        return []
    lines = []
    for text in log.read_bytes().splitlines():
        with suppress(ValueError, TypeError, KeyError):  # A kill may have torn it.
            line = json.loads(text)
            if "loss" in line and line["step"] <= last_step:
                lines.append(line)
    return lines


def load_newest(folder: Path) -> Checkpoint | None:
    """The newest that is whole."""
    for path in reversed(list_checkpoints(folder).values()):
        fault = damage(path)
        if not fault:
            return load(path)
        console.notice(f"skipping the damaged {path}: {fault}.")
    return None


def load_named(path: Path) -> Checkpoint:
    """A checkpoint, or a run folder's newest."""
    if not list_checkpoints(path):
        return load(path)
    newest = load_newest(path)
    if newest is None:
        raise UsageError(
            f"{path} has no whole checkpoint to resume. Start from its adapter with --lora_weights and another "
            "--output_dir, or leave out --resume_from_checkpoint."
        )
    return newest
