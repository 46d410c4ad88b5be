"""Where each line of metrics goes while training: the terminal, and any trackers."""

import contextlib
import os
import sys
import time
import uuid
from datetime import timedelta
from typing import Any

from accelerate import PartialState, tracking
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bar

from nibbletune import console, runs
from nibbletune.errors import UsageError, brief
from nibbletune.train import memory
from nibbletune.train.folder import RunFolder

_SECONDS_BETWEEN_LINES = 10


class Progress(contextlib.ExitStack):
    def __init__(self, run: RunFolder, total: int) -> None:
        super().__init__()
        self.run, self.total = run, total
        self.trackers: list[Any] = []
        self.bar: Bar | None = None
        self._printed_at, self._seconds, self._steps = -float("inf"), 0.0, 0
        if not run.world.is_main:
            return
        for name in run.options.report_to:
            self.trackers.append(_tracker(name, run))
            self.callback(self.trackers[-1].finish)
        if sys.stderr.isatty():
            columns = MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
            self.bar = self.enter_context(Bar(*columns, console=Console(stderr=True), redirect_stdout=False))
            self.task = self.bar.add_task("", total=total, completed=run.resumed.state.step if run.resumed else 0)

    def step(self, line: dict[str, Any], seconds: float) -> None:
        self._seconds, self._steps = self._seconds + seconds, self._steps + 1
        step, options = line["step"], self.run.options
        left = timedelta(seconds=round(self._seconds / self._steps * (self.total - step)))
        text = (
            f"loss {figure(line['loss'])}  {line['tokens_per_second']:,.0f} tokens/s  "
            f"{console.size(memory.peak(self.run.world.devices))}  {left} left"
        )
        waited = time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES
        due = step % options.logging_steps == 0 if "logging_steps" in options.given else waited
        if self.bar:
            self.bar.update(self.task, completed=step, description=text)
        elif due or step == self.total:
            console.say(f"step {step}/{self.total}  {text}")
            self._printed_at = time.monotonic()

    def track(self, line: dict[str, Any]) -> None:
        numbers = {name: value for name, value in line.items() if isinstance(value, float)}
        for tracker in self.trackers:
            tracker.log(numbers, step=line["step"])


def figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:,.4f}"


def scores(line: dict[str, Any]) -> dict[str, float | None]:
    """An evaluation's figures under their names for people."""
    names = {key: key.replace("eval_loss", "held-out loss").removeprefix("eval_").replace("_", " ") for key in line}
    return {names[key]: value for key, value in line.items() if key != "step" and not isinstance(value, dict)}


def _tracker(name: str, run: RunFolder) -> Any:
    PartialState(cpu=run.world.device.type == "cpu")  # The trackers ask it which process is the first.
    try:
        if name == "tensorboard":
            first_step = run.resumed.state.step + 1 if run.resumed else 0
            tracker = tracking.TensorBoardTracker(runs.EVENTS, run.path, purge_step=first_step)
        else:
            tracker = _wandb(run)
        tracker.start()
    except Exception as error:  # Each service has errors of its own.
        raise UsageError(f"--report_to {name} cannot start: {brief(error)} Set it up, or leave it out.") from None
    return tracker


def _wandb(run: RunFolder) -> Any:
    """The id is saved with every checkpoint, so that a resume goes on with the same run there."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    earlier = run.resumed.record if run.resumed and runs.is_inside(run.resumed.path, run.path) else {}
    run.record["wandb_id"] = os.environ.get("WANDB_RUN_ID") or earlier.get("wandb_id") or uuid.uuid4().hex
    return tracking.WandBTracker(
        os.environ.get("WANDB_PROJECT") or "nibbletune",
        name=os.environ.get("WANDB_NAME") or run.path.name,
        id=run.record["wandb_id"],
        resume="allow",
        config=run.record["options"],
        allow_val_change=True,
    )
