"""Run folders: what one is called, which is the newest, and whether a new job may use it."""

import os
import re
from dataclasses import replace
from pathlib import Path

from nibbletune import runs
from nibbletune.config import data_list
from nibbletune.config.options import ObjectiveOptions, OutputOptions, TrainConfig
from nibbletune.io import files
from nibbletune.io.errors import UsageError
from nibbletune.runs import model_cards
from nibbletune.runs.record import FORMAT_VERSION
from nibbletune.runs.stored import list_checkpoints, read_record, read_run, read_status

_WRITTEN_BY_A_RUN = (*runs.FINISHED_ADAPTER, runs.METRICS, runs.REPORT, runs.EVENTS)
_FILES_OF_A_MODEL = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def default_folder(config: TrainConfig) -> Path:
    """runs/MODEL.DATA.RUN_ID, with the objective's name before the id unless it is the default."""
    first_data_set = data_list.parse(config.data.data_path or "example")[0].path
    words = [
        Path(os.path.abspath(config.model.base_model)).name,
        Path(os.path.abspath(first_data_set)).name.lstrip(".").partition(".")[0],
    ]
    if config.objective.objective != ObjectiveOptions.objective:
        words.append(config.objective.objective)
    words.append(config.output.run_id)
    return Path("runs", re.sub(r"[^\w.+-]", "_", ".".join(words)))


def home_of(name: str) -> str | None:
    """The run folder that this is, or whose newest checkpoint it is. An earlier one starts a run of its own."""
    path = Path(name).expanduser()
    if path.is_symlink():
        path = path.resolve()
    if _holds_training(path):
        return str(path)
    is_newest = path in list(list_checkpoints(path.parent).values())[-1:]
    if (is_newest or was_resumed_from(path.parent, name)) and _holds_training(path.parent):
        return str(path.parent)
    return None


def _holds_training(folder: Path) -> bool:
    return read_status(folder) in ("finished", "unfinished")


def was_resumed_from(folder: Path, name: str) -> bool:
    """Whether a job with this --resume_from_checkpoint wrote the run or the checkpoint."""
    record = read_record(folder)
    return record is not None and record.config.output.resume_from_checkpoint == name


def newest_finished() -> Path:
    def is_finished(folder: Path) -> bool:
        try:
            return read_status(folder) == "finished"
        except UsageError:
            return False

    records = [path for path in Path("runs").glob(f"*/{runs.RUN}") if is_finished(path.parent)]
    if not records:
        raise UsageError("there is no finished run under runs/. Train one, or name an adapter with --lora_weights.")
    return max(records, key=lambda path: path.stat().st_mtime_ns).parent


def is_relaunch() -> bool:
    """Whether the launcher is repeating a command that has been run before."""
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def is_inside(path: Path, folder: Path) -> bool:
    return path.expanduser().resolve().is_relative_to(folder.resolve())


def holds_other_work(folder: Path, heading: str) -> bool:
    """Whether a run is there, or a report that lacks this heading, as a sweep's or a comparison's has it."""
    report = folder / runs.REPORT
    return bool(read_status(folder)) or (report.is_file() and heading.encode() not in report.read_bytes())


def check_usable(folder: Path, options: OutputOptions, lora_weights: str | None) -> None:
    """Refuse a folder in which this job would destroy something that it was not told to."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--output_dir {folder} is a file. Name a folder.")
    status = read_status(folder)
    resume_from = options.resume_from_checkpoint
    if status is None:
        _refuse_foreign_files(folder)
    elif options.overwrite_output_dir:
        for needed in (lora_weights, resume_from):
            if needed and is_inside(Path(needed), folder):
                raise UsageError(f"--overwrite_output_dir would delete {needed}. Choose another --output_dir.")
    elif status == "finished" and not (resume_from and is_inside(Path(resume_from), folder)):
        raise UsageError(
            f"{folder} holds a finished run. Choose another --run_id or --output_dir, replace it with "
            f"--overwrite_output_dir, or train it further with more steps and --resume_from_checkpoint {folder}."
        )


def _refuse_foreign_files(folder: Path) -> None:
    paths = [folder / name for name in (*_WRITTEN_BY_A_RUN, runs.RUN, *_FILES_OF_A_MODEL)]
    for path in (*paths, *list_checkpoints(folder).values()):
        if path.exists():
            raise UsageError(f"{folder} holds {path.name}, which no run of ours wrote. Choose another --output_dir.")


def clear(folder: Path) -> None:
    """Delete what a run wrote, and nothing else. run.json stays, so a kill here leaves a folder that is still ours."""
    run = read_run(folder)
    if run is None:
        return
    names = list(_WRITTEN_BY_A_RUN)
    if run.record:
        files.write_json(folder / runs.RUN, replace(run.record, status="unfinished", results={}).as_json())
        names += [Path(name).name for name in run.record.tokenizer_files]
    else:
        files.write_json(folder / runs.RUN, {"format_version": FORMAT_VERSION})
    if model_cards.is_untouched(folder / model_cards.NAME):
        names.append(model_cards.NAME)
    for checkpoint in list_checkpoints(folder).values():
        files.remove(checkpoint)
    for name in names:
        if name.strip("."):  # A record must not name the folder itself, or the one above it.
            files.remove(folder / name)
