"""--report_to: each line of metrics.jsonl, sent to TensorBoard or to Weights & Biases."""

import os
from collections.abc import Callable
from contextlib import ExitStack

from nibbletune import runs
from nibbletune.io import console
from nibbletune.io.errors import UsageError, brief
from nibbletune.runs.state import LogLine
from nibbletune.train.job import Job
from nibbletune.train.loop import Callback
from nibbletune.train.run_dir import RunDir

Tracker = Callable[[dict[str, float], int], object]  # Takes a line's numbers, and its step.


class Trackers(ExitStack, Callback):
    """The first rank's trackers, which are closed as the `with` block ends. One that fails later is dropped."""

    def __init__(self, job: Job, run: RunDir) -> None:
        super().__init__()
        self.trackers: dict[str, Tracker] = {}
        starters = {"tensorboard": self._start_tensorboard, "wandb": self._start_wandb}
        for name in job.config.output.report_to if job.world.is_main else ():
            try:
                self.trackers[name] = starters[name](run)
            except Exception as error:  # Each service has errors of its own.
                raise UsageError(
                    f"--report_to {name} cannot start: {brief(error)} Set it up, or leave it out."
                ) from None

    def on_log(self, line: LogLine) -> None:
        numbers = {name: value for name, value in line.items() if isinstance(value, float)}
        for name, track in list(self.trackers.items()):
            try:
                track(numbers, line["step"])
            except Exception as error:  # No tracker is worth the run.
                console.notice(f"--report_to {name} has failed, and gets no more: {brief(error)}")
                del self.trackers[name]

    def _start_tensorboard(self, run: RunDir) -> Tracker:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(run.folder() / runs.EVENTS, purge_step=run.first_step if run.first_step > 1 else 0)

        def track(numbers: dict[str, float], step: int) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        def close() -> None:
            if "tensorboard" in self.trackers:  # If it has failed, closing would fail too.
                writer.close()

        self.callback(close)
        return track

    def _start_wandb(self, run: RunDir) -> Tracker:
        import wandb

        tracked = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or "nibbletune",
            name=os.environ.get("WANDB_NAME") or run.path.name,
            id=run.record.wandb_id,
            resume="allow",
            config=run.record.options,
            allow_val_change=True,
        )
        self.callback(tracked.finish)
        return tracked.log
