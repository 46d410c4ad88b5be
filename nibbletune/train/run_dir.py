"""Writing the run folder: the record, the log, checkpoints and the adapter. On other ranks, these calls do nothing."""

import json
import os
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nibbletune import runs
from nibbletune.base.repository import Repository
from nibbletune.base.tokenizer import make_transformers_agree, make_visible, save_tokenizer
from nibbletune.data import requests
from nibbletune.data.notes import Note
from nibbletune.devices import allocator
from nibbletune.engine.engine import Engine
from nibbletune.engine.probe import Probe
from nibbletune.evaluate.row_scores import RowScore
from nibbletune.io import bars, console, files
from nibbletune.io.errors import Diverged
from nibbletune.model import adapter_files
from nibbletune.runs import checkpoints, checksums, folders, model_cards
from nibbletune.runs.state import LogLine, TrainState
from nibbletune.train.claim import Claim, require_resumable
from nibbletune.train.job import Job


class FinishedRun(NamedTuple):
    """What came of a run."""

    folder: Path
    results: dict[str, Any]  # As run.json has them.
    scores_before: LogLine
    scores_after: LogLine
    row_scores: list[RowScore]


class RunDir:
    """The folder of a run that has begun. Making one is the job's first change to that folder."""

    def __init__(self, claim: Claim, job: Job, engine: Engine) -> None:
        self.path = claim.path  # As the user calls it. `folder` says where to write.
        self.resumed = claim.resumed
        self.first_step = claim.resumed.state.step + 1 if claim.resumed else 1
        self.history = claim.resumed.history if claim.resumed else []  # The lines of metrics.jsonl.
        self.record = replace(
            job.record_with_base(every_byte=True),
            fast_path=tuple(sorted(engine.policy.fast_path.enabled)),
            plan=asdict(engine.plan),
            estimated_memory_bytes=_estimated_memory(engine),
            finished_steps=claim.finished_steps,
        )
        self._job = job
        self._engine = engine
        self._held = claim.folder
        if claim.resumed:
            require_resumable(claim.resumed, self.record)  # Now that every byte of the base has been read.
        if claim.folder:
            self._tokenizer_files = _tokenizer_files(job, scratch_in=claim.folder.handle_remade_if_deleted())
            self._begin(claim.overwrites)

    def folder(self) -> Path:
        """Where to write. That still works if the folder has been renamed or deleted since."""
        assert self._held, "only the first rank writes"
        if self._held.remake_if_deleted():
            self._write_first_files(self._held.handle)
        self.path = self._held.locate()
        return self._held.handle

    def log(self, line: LogLine) -> None:
        if self._held:
            path = self.folder() / runs.METRICS
            with files.reporting_full_disk(path), path.open("a") as file:
                file.write(json.dumps(line) + "\n")
            self.history.append(line)

    def save_checkpoint(
        self, state: TrainState, optimizer: dict[str, Tensor], references: Mapping[str, np.ndarray]
    ) -> None:
        def write_adapter(folder: Path) -> None:
            adapter_files.save(self._job.model, folder)
            for name, content in self._tokenizer_files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)

        folder = self.folder()
        if (folder / runs.METRICS).exists():
            files.flush(folder / runs.METRICS)
        checkpoints.save(folder, self.record, state, asdict(self._engine.plan), optimizer, references, write_adapter)

    def adapter_at(self, step: int) -> dict[str, Tensor] | None:
        """From this run's checkpoint, or from the one beside what it resumed, if either is whole."""

        def read() -> dict[str, Tensor] | None:
            homes = [self.folder(), self.resumed.path.parent] if self.resumed else [self.folder()]
            paths = [home.resolve() / f"checkpoint-{step}" for home in homes]
            return next((checkpoints.load(path).adapter for path in paths if not checkpoints.damage(path)), None)

        return self._job.world.from_main(read)

    @bars.phase("Saving the adapter")
    def save_adapter(self) -> None:
        """Save it with a probe of the model's outputs, which the export is measured against."""
        job = self._job
        with self._engine.policy.inference_mode():
            probe = Probe.take(job.model, job.data.chat, job.world.device, self._engine.policy.sight)
        if not probe.trained.isfinite().all():
            raise Diverged(
                "the last update left the model's output not finite. Lower --learning_rate, or use a checkpoint."
            )
        if self._held:
            adapter_files.save(job.model, self.folder())
            checksums.write(self.folder(), [runs.ADAPTER_WEIGHTS])
            probe.save(self.folder() / runs.PROBE)

    def finish(self, state: TrainState, scores: LogLine, row_scores: list[RowScore]) -> FinishedRun:
        """Write the results and the model card. `scores` are those of the saved adapter."""
        world = self._job.world
        peak_memory = max(world.all_gather(allocator.peak(world.devices)))
        results = _results(state, scores, peak_memory, self._job.objective.judged_by)
        if self._held:
            record = replace(self.record, status="finished", results=results)
            if not model_cards.write_for_run(self.folder(), self.path.resolve().name, record):
                console.notice(f"{self.path / model_cards.NAME} is not ours as it stands, so it gets no model card.")
            files.write_json(self.folder() / runs.RUN, record.as_json())
            output = self._job.config.output
            if output.save_steps == 0 and not output.save_epochs:
                checkpoints.discard(self.folder(), state.step)  # It was not asked for, and insured the run until now.
        return FinishedRun(self.path, results, state.before, scores, row_scores)

    def _begin(self, overwrites: bool) -> None:
        config = self._job.config
        self.record = replace(
            self.record,
            requests_key=requests.save(self._job.data.requests(), config.hub.cache_dir),
            tokenizer_files=tuple(sorted({path.parts[0] for path in self._tokenizer_files})),
            wandb_id=self._wandb_id() if "wandb" in config.output.report_to else None,
        )
        folder = self.folder()
        if overwrites:
            folders.clear(folder)
        for leftover in folder.glob(f".*{files.PARTIAL}"):
            files.remove(leftover)
        if self.resumed:
            checkpoints.copy_log_to_later(folder, self.resumed.state.step)
        self._write_first_files(folder)
        if self.resumed:
            console.say(f"Resuming from {self.resumed.path}")

    def _wandb_id(self) -> str:
        """A run that resumes in its own folder goes on with the same run there."""
        own = self.resumed.record.wandb_id if self.resumed and folders.is_inside(self.resumed.path, self.path) else None
        return os.environ.get("WANDB_RUN_ID") or own or uuid.uuid4().hex

    def _write_first_files(self, folder: Path) -> None:
        files.write_json(folder / runs.RUN, self.record.as_json())
        for name, content in self._tokenizer_files.items():
            with files.staged(folder / name) as staging:
                staging.write_bytes(content)
        files.write_text(folder / runs.METRICS, "".join(json.dumps(line) + "\n" for line in self.history))


def save_evaluation(claim: Claim, job: Job, scores: LogLine) -> None:
    """All that a job which trains nothing writes, if it has a folder."""
    if not claim.folder:
        return
    folder = claim.folder.handle_remade_if_deleted()
    record = job.record_with_base(every_byte=True)
    folders.clear(folder)
    files.write_text(folder / runs.METRICS, json.dumps({"step": 0} | scores) + "\n")
    files.write_json(folder / runs.RUN, replace(record, status="evaluated", results={"steps": 0} | scores).as_json())


def _estimated_memory(engine: Engine) -> dict[str, int]:
    estimate = engine.planner.estimate_for_run(engine.plan)
    copies = engine.planner.dequantized_copies(engine.plan)
    return estimate | {"dequantized weights": copies.bytes} if copies.layers else estimate


def _tokenizer_files(job: Job, scratch_in: Path) -> dict[Path, bytes]:
    """The trained tokenizer's files, which the run folder and every checkpoint get."""
    chat = job.data.chat
    tokenizer = chat.tokenizer_to_save(with_tools=job.data.rows_with(Note.TOOLS) > 0)
    with files.reporting_full_disk(scratch_in), tempfile.TemporaryDirectory(files.PARTIAL, ".", scratch_in) as name:
        scratch = Path(name)
        save_tokenizer(tokenizer, scratch)
        make_visible(chat.visible_tokens, scratch)
        make_transformers_agree(tokenizer, Repository(name, job.config.hub))
        return {path.relative_to(scratch): path.read_bytes() for path in scratch.rglob("*") if path.is_file()}


def _results(state: TrainState, scores: LogLine, peak_memory: int, judged_by: str) -> dict[str, Any]:
    seconds = state.timed_seconds
    sampled_tokens = state.timed_sampled_tokens
    return {
        "steps": state.step,
        "tokens_per_second": state.timed_tokens / seconds if seconds else None,
        "examples_per_second": state.timed_examples / seconds if seconds else None,
        **({"sampled_tokens_per_second": sampled_tokens / seconds} if sampled_tokens else {}),
        "peak_memory_bytes": peak_memory,
        f"eval_{judged_by}_before": None,
        f"eval_{judged_by}": None,
        **{f"{name}_before": value for name, value in state.before.items() if name != "step"},
        **{name: value for name, value in scores.items() if name != "step"},
    }
