"""Progress on the terminal: a bar, or a line now and then where there is no terminal."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta

from nibbletune.devices import allocator
from nibbletune.io import bars, console
from nibbletune.objectives.rollouts import Sample
from nibbletune.report import examples
from nibbletune.report.figures import figure, named_scores, speed
from nibbletune.runs.state import LogLine
from nibbletune.train.job import Job
from nibbletune.train.loop import Callback
from nibbletune.train.run_dir import RunDir

_QUOTES_IN_A_RUN = 4
_QUOTED_CHARACTERS = 200


class Progress(ExitStack, Callback):
    """Shows each step's loss and speed, and each evaluation's scores. Its bar lasts until its `with` block ends."""

    def __init__(self, job: Job, run: RunDir) -> None:
        super().__init__()
        self.objective = job.objective
        self.devices = job.world.devices
        self.total = job.steps.total
        self.print_every = job.config.output.logging_steps if "logging_steps" in job.config.given else None
        self._printed_at = -math.inf
        self._next_quoted_step = 0
        self._seconds = 0.0
        self._steps = 0
        self._update_bar = self.enter_context(bars.phase("Training", self.total, run.first_step - 1))

    def on_samples(self, step: int, samples: Sequence[Sample]) -> None:
        """Now and then, show what the rewards prefer. That is how a reward which can be gamed is found."""
        pairs = examples.extremes(samples)
        if not pairs or step < self._next_quoted_step:
            return
        self._next_quoted_step = step + math.ceil(self.total / _QUOTES_IN_A_RUN)
        best, worst = pairs[0]
        rows = {
            f"step {step}": examples.shortened(best.answer.case.origin.question, _QUOTED_CHARACTERS),
            "  best": examples.with_reward(best, _QUOTED_CHARACTERS),
            "  worst": examples.with_reward(worst, _QUOTED_CHARACTERS),
        }
        console.say(console.table({name: " ".join(text.split()) for name, text in rows.items()}))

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
            f"loss {figure(line['loss'])}" if self.objective.judged_by == "loss" else "",
            self.objective.progress_text(line),
            speed(line),
            console.size(allocator.peak(self.devices)),
        ]
        if step < self.total:
            left = timedelta(seconds=round(self._seconds / self._steps * (self.total - step)))
            parts.append(f"{left} left")
        return "  ".join(filter(None, parts))
