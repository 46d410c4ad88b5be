"""--dump_rollouts: every sampled completion, as a line of JSON."""

import json
from collections.abc import Sequence
from pathlib import Path

from nibbletune.io import files
from nibbletune.objectives.rollouts import Sample
from nibbletune.train.job import Job
from nibbletune.train.loop import Callback
from nibbletune.train.run_dir import RunDir


class RolloutDump(Callback):
    """Making one drops the file's lines from the run's first step on, since those steps are about to be taken."""

    def __init__(self, job: Job, run: RunDir) -> None:
        name = job.config.output.dump_rollouts
        self.path = Path(name).expanduser() if name and job.world.is_main else None
        if self.path and not files.is_stream(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            _keep_steps_before(run.first_step, self.path)

    def on_samples(self, step: int, samples: Sequence[Sample]) -> None:
        if not self.path:
            return
        with files.reporting_full_disk(self.path), self.path.open("a") as file:
            for prompt_ids, answer, reward, details in samples:
                origin = answer.case.origin
                line = {
                    "step": step,
                    "row": origin.row,
                    "prompt": origin.content.prompt,
                    "completion": answer.text,
                    "finished": not answer.is_cut,
                    "reward": reward,
                    **details,
                    "prompt_ids": prompt_ids,
                    "completion_ids": answer.ids,
                }
                print(json.dumps(line, default=str), file=file)


def _keep_steps_before(step: int, path: Path) -> None:
    with path.open("a+b") as file:
        file.seek(0)
        kept_bytes = 0
        for line in file:
            is_whole = line.endswith(b"\n")  # A kill may have torn the last.
            if step == 1 or not is_whole or json.loads(line)["step"] >= step:
                break
            kept_bytes += len(line)
        file.truncate(kept_bytes)
