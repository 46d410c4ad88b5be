"""Progress on the terminal: a bar, or a line now and then where there is no terminal."""

import math
import time
from contextlib import ExitStack
from datetime import timedelta

from nibbletune.devices import allocator
from nibbletune.io import bars, console
from nibbletune.report.figures import figure, named_scores
from nibbletune.runs.state import LogLine
from nibbletune.train.job import Job
from nibbletune.train.loop import Callback
from nibbletune.train.run_dir import RunDir


class Progress(ExitStack, Callback):
    """Shows each step's loss and speed, and each evaluation's scores. Its bar lasts until its `with` block ends."""

    def __init__(self, job: Job, run: RunDir) -> None:
        super().__init__()
        self.objective = job.objective
        self.devices = job.world.devices
        self.total = job.steps.total
        self.print_every = job.config.output.logging_steps if "logging_steps" in job.config.given else None
        self._printed_at = -math.inf
        self._seconds = 0.0
        self._steps = 0
        self._update_bar = self.enter_context(bars.phase("Training", self.total, run.first_step - 1))

    def on_step(self, step: int, line: LogLine, seconds: float) -> None:
        self._seconds += seconds
        self._steps += 1
        if bars.are_shown():
            self._update_bar(completed=step, detail=self._describe(step, line))
        elif self._is_line_due(step):
            console.say(f"step {step}/{self.total}  {self._describe(step, line)}")
            self._printed_at = time.monotonic()

    def on_log(self, line: LogLine) -> None:
        if "loss" not in line:  # An evaluation.
            scores = "  ".join(f"{name} {value}" for name, value in named_scores(line).items())
            console.say(f"step {line['step']}/{self.total}  {scores}")

    def _is_line_due(self, step: int) -> bool:
        if step == self.total:
            return True
        if self.print_every:
            return step % self.print_every == 0
        return time.monotonic() - self._printed_at > bars.SECONDS_BETWEEN_LINES

    def _describe(self, step: int, line: LogLine) -> str:
        parts = [
            f"loss {figure(line['loss'])}",
            self.objective.progress_text(line),
            f"{line['tokens_per_second']:,.0f} tokens/s",
            console.size(allocator.peak(self.devices)),
        ]
        if step < self.total:
            left = timedelta(seconds=round(self._seconds / self._steps * (self.total - step)))
            parts.append(f"{left} left")
        return "  ".join(filter(None, parts))
