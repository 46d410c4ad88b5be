"""Checkpoints: atomic, checksummed, safetensors and JSON only, and the same for every number of ranks."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors.torch import load_file, save_file
from torch import Tensor

from nibbletune import console, files, migrations, runs
from nibbletune.errors import UsageError
from nibbletune.model import adapter_files
from nibbletune.model.loader import AdaptedModel
from nibbletune.model.memory import MemoryPlan

STATE = "state.json"
OPTIMIZER = "optimizer.safetensors"
REFERENCES = "references.safetensors"  # Computed again in other packs, they would differ in their last bits.


@dataclass
class TrainState:
    """All that a run knows beside its tensors. Data order and dropout follow from the seed and the step."""

    plan: MemoryPlan
    warmup_steps: int
    step: int = 0
    updates: int = 0
    skipped_in_a_row: int = 0
    timed_tokens: int = 0
    timed_examples: int = 0
    timed_seconds: float = 0.0
    scaler: dict[str, Any] = field(default_factory=dict)
    scores: list[dict[str, Any]] = field(default_factory=list)  # The lines of metrics.jsonl that are no step's.

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return [line for line in self.scores if "eval_loss" in line]

    @property
    def before(self) -> dict[str, Any]:
        """The scores from before the first step."""
        return self.scores[0] if self.scores and self.scores[0]["step"] == 0 else {}

    def best(self) -> dict[str, Any] | None:
        """The evaluation with the lowest loss since training began."""
        scored = [line for line in self.evaluations if line["step"] and line["eval_loss"] is not None]
        return min(scored, key=lambda line: line["eval_loss"], default=None)


@dataclass
class Checkpoint:
    path: Path
    record: dict[str, Any]
    state: TrainState
    adapter: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    references: dict[str, np.ndarray]
    history: list[dict[str, Any]]  # metrics.jsonl up to its step.

    def release_tensors(self) -> None:
        self.adapter, self.optimizer, self.references = {}, {}, {}


def save(
    folder: Path,
    record: dict[str, Any],
    state: TrainState,
    model: AdaptedModel,
    optimizer: dict[str, Tensor],
    references: Mapping[str, np.ndarray],
    tokenizer_files: dict[Path, bytes],
) -> None:
    saved = asdict(state)
    saved["history"] = saved.pop("scores")  # The steps' own lines stay in metrics.jsonl, as they grow with the run.
    with files.staged(folder / f"checkpoint-{state.step}") as staging:
        staging.mkdir()
        adapter_files.save(model, staging)
        save_file(optimizer, staging / OPTIMIZER)
        if references:
            safetensors.numpy.save_file(dict(references), staging / REFERENCES)
        (staging / STATE).write_text(json.dumps(saved))
        (staging / runs.RUN).write_text(json.dumps(record | {"status": "checkpoint"}, indent=2))
        for name, content in tokenizer_files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(content)
        sums = {path.name: files.checksum(path) for path in sorted(staging.iterdir()) if path.is_file()}
        (staging / runs.CHECKSUMS).write_text(json.dumps(sums, indent=2))


def prune(folder: Path, newest: int, keep: int, best: int | None) -> None:
    steps = [step for step in runs.checkpoints(folder) if step <= newest]
    others = [step for step in steps if step not in (newest, best)]
    for step in others[: max(0, len(steps) - keep)]:
        discard(folder, step)


def leave_log_with_later(folder: Path, step: int) -> None:
    """A run that goes back to `step` cuts its log there. Each later checkpoint gets a copy of the whole."""
    log = folder / runs.METRICS
    for own, path in runs.checkpoints(folder).items():
        if own > step and log.exists() and not (path / log.name).exists():
            with files.staged(path / log.name) as staging:
                staging.write_bytes(log.read_bytes())


def discard(folder: Path, step: int) -> None:
    """Renamed first, so that a kill leaves no half of a checkpoint under its name."""
    if (path := folder / f"checkpoint-{step}").exists():
        files.remove(path.rename(folder / f".discarded-{step}{files.PARTIAL}"))


def damage(path: Path) -> str | None:
    try:
        sums = json.loads((path / runs.CHECKSUMS).read_bytes())
        needed = {STATE, OPTIMIZER, runs.RUN, runs.ADAPTER_WEIGHTS, *sums}
        return next(
            (f"{name} has changed" for name in sorted(needed) if files.checksum(path / name) != sums[name]), None
        )
    except OSError as error:
        return f"{Path(error.filename).name} cannot be read"
    except (ValueError, KeyError, TypeError):
        return f"{runs.CHECKSUMS} is broken"


def load(path: Path) -> Checkpoint:
    if fault := damage(path):
        raise UsageError(f"{path} is no whole checkpoint: {fault}. Name another, or start from it with --lora_weights.")
    record = runs.read_record(path) or {}
    saved = migrations.checkpoint_state(files.read_json(path / STATE), record)
    scores, plan, steps = saved.pop("history"), MemoryPlan(**saved.pop("plan")), saved.pop("logged_steps")
    state = TrainState(plan, **saved, scores=scores)
    steps = steps or _logged_steps(path, state.step)
    history = sorted(steps + state.scores, key=lambda line: line["step"])
    adapter, optimizer = load_file(path / runs.ADAPTER_WEIGHTS), load_file(path / OPTIMIZER)
    references = safetensors.numpy.load_file(path / REFERENCES) if (path / REFERENCES).exists() else {}
    return Checkpoint(path, record, state, adapter, optimizer, references, history)


def _logged_steps(checkpoint: Path, last: int) -> list[dict[str, Any]]:
    logs = (folder / runs.METRICS for folder in (checkpoint, checkpoint.parent))
    if not (path := next(filter(Path.is_file, logs), None)):
        console.notice(f"there is no {runs.METRICS} beside {checkpoint}, so the run's curves begin at its step.")
        return []
    lines = []
    for text in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError, KeyError):  # A kill may have torn it.
            if "loss" in (line := json.loads(text)) and line["step"] <= last:
                lines.append(line)
    return lines


def load_newest(folder: Path) -> Checkpoint | None:
    for path in reversed(runs.checkpoints(folder).values()):
        if not (fault := damage(path)):
            return load(path)
        console.notice(f"skipping the damaged {path}: {fault}.")
    return None


def load_named(path: Path) -> Checkpoint:
    """A checkpoint, or a run folder's newest."""
    if not runs.checkpoints(path):
        return load(path)
    if not (newest := load_newest(path)):
        raise UsageError(
            f"{path} has no whole checkpoint to resume. Start from its adapter with --lora_weights and another "
            "--output_dir, or leave out --resume_from_checkpoint."
        )
    return newest
