"""The run folder: what is in it, which run is the newest, and whether a new job may use it."""

import datetime
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from nibbletune import __version__, console, data_list, files, migrations, model_cards
from nibbletune.errors import UsageError, brief
from nibbletune.migrations import FORMAT_VERSION
from nibbletune.options import OutputOptions, TrainConfig

RUN = "run.json"
METRICS = "metrics.jsonl"
REPORT = "report.html"
PROBE = "probe.safetensors"
EVENTS = "tensorboard"
EXPORT = "export.json"
CHECKSUMS = "checksums.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_OUR_NAMES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, PROBE, METRICS, REPORT, EVENTS)
_FACTS = {
    "data_fingerprint": "the tokenized data",
    "base_fingerprint": "the base model's weights",
    "base_checksum": "the base model's weights",
    "start_fingerprint": "the adapter in --lora_weights",
    "compute_dtype": "the compute type (--bf16, --fp16)",
}
# A record without these is damaged.
_RUN_KEYS = """status compute_dtype prompt_type data_fingerprint training_examples options.base_model options.bits
options.quant_type options.double_quant options.qalora options.prompt_type options.system_prompt options.data_path"""
_EXPORT_KEYS = "files prompt_type options.system_prompt"
_TYPES: dict[str, type] = {
    **dict.fromkeys(("status", "compute_dtype", "prompt_type", "template_date"), str),
    **dict.fromkeys(("results", "versions", "template_variables", "base_config", "conventions"), dict),
    "added_tokens": list,
}
_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "datasets")


@dataclass(frozen=True)
class Conventions:
    """How a run treats its data where no option says. Whatever resumes, evaluates or exports it does the same."""

    follows_tokenizer_json: bool = True  # Or the rules of transformers' tokenizer class.
    splits_by_prompt: bool = True  # Or by row.
    limits_by_sample: bool = True  # Or by taking the first rows.
    asks_about_rows: bool = True  # Or trains on what it can make of them.

    @classmethod
    def of(cls, record: dict[str, Any] | None) -> "Conventions":
        recorded = (record or {}).get("conventions", {})
        return cls(**{name: recorded[name] for name in recorded.keys() & asdict(cls())})


@dataclass(frozen=True)
class PromptFormat:
    """How a model is prompted, beside its tokenizer. Runs and exports record it."""

    prompt_type: str = "auto"
    system_prompt: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # For the template.
    day: datetime.date = field(default_factory=datetime.date.today)  # For a template that writes the date.
    stop_ids: tuple[int, ...] = ()  # Those that the run was trained with.
    added_tokens: tuple[str, ...] = ()  # The user's own, which are tokens wherever a text has them.

    @classmethod
    def of(cls, record: dict[str, Any] | None) -> "PromptFormat":
        if not record:
            return cls()
        return cls(
            record["prompt_type"],
            record["options"]["system_prompt"],
            record["template_variables"],
            datetime.date.fromisoformat(record["template_date"]),
            tuple(record.get("stop_token_ids", ())),
            tuple(record["added_tokens"]),
        )

    def for_record(self) -> dict[str, Any]:
        """But for the system prompt, which is among a record's options."""
        return {
            "prompt_type": self.prompt_type,
            "template_variables": self.variables,
            "template_date": str(self.day),
            "added_tokens": list(self.added_tokens),
        }


def versions() -> dict[str, str]:
    return {"nibbletune": __version__} | {name: metadata.version(name) for name in _LIBRARIES}


def default_folder(config: TrainConfig) -> Path:
    model = Path(os.path.abspath(config.model.base_model)).name
    data = (
        Path(os.path.abspath(data_list.parse(config.data.data_path or "example")[0].path))
        .name.lstrip(".")
        .partition(".")[0]
    )
    objective = "" if config.objective.objective == "sft" else f".{config.objective.objective}"
    return Path("runs", re.sub(r"[^\w.+-]", "_", f"{model}.{data}{objective}.{config.output.run_id}"))


def read_record(folder: Path) -> dict[str, Any] | None:
    """A run's or a checkpoint's run.json; None if nibbletune did not make the folder.

    In place of a damaged one comes a checkpoint's copy, or else a record with no options. `damage` then says why.
    """
    try:
        if record := _read(folder / RUN, _RUN_KEYS, migrations.run_record):
            return record
        damage = f"{folder / RUN} is missing or empty."
    except _Damaged as error:
        damage = str(error)
    is_finished = (folder / ADAPTER_WEIGHTS).exists() and (folder / PROBE).exists()
    state = {"status": "finished" if is_finished else "unfinished", "damage": damage}
    for checkpoint in reversed(checkpoints(folder).values()):
        with suppress(_Damaged):
            if copy := _read(checkpoint / RUN, _RUN_KEYS, migrations.run_record):
                return copy | state
    if (folder / RUN).is_file() and (is_finished or _begins_as_ours(folder / RUN)):
        return {"format_version": FORMAT_VERSION, "options": {}} | state
    return None


def read_export_record(folder: Path) -> dict[str, Any] | None:
    try:
        return _read(folder / EXPORT, _EXPORT_KEYS, migrations.export_record)
    except _Damaged as error:
        raise UsageError(f"{error} Delete the folder, and export again.") from None


class _Damaged(Exception):
    pass


def _read(path: Path, keys: str, migrate: Callable[[dict[str, Any], Path], dict[str, Any]]) -> dict[str, Any] | None:
    try:
        record = json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError as error:
        raise _Damaged(f"{path} is damaged: {brief(error)}.") from None
    if not isinstance(record, dict) or not isinstance(version := record.get("format_version"), int):
        return None
    if version > FORMAT_VERSION:
        raise UsageError(f"{path.parent} has format version {version}. Upgrade nibbletune to open it.")
    for key in keys.split():
        section, _, name = key.rpartition(".")
        if not isinstance(holder := record.get(section) if section else record, dict) or name not in holder:
            raise _Damaged(f"{path} is damaged: it lacks {key}.")
    for key, kind in _TYPES.items():
        if key in record and not isinstance(record[key], kind):
            raise _Damaged(f"{path} is damaged: its {key} is {record[key]!r:.40}.")
    record = migrate(record, path.parent)
    if lacking := [key for key in PromptFormat().for_record() if key not in record]:
        raise _Damaged(f"{path} is damaged: it lacks {lacking[0]}.")
    return record


def _begins_as_ours(path: Path) -> bool:
    text = path.read_bytes().rstrip(b"\0")
    return b'"format_version"' in text or b'{\n  "format_version"'.startswith(text)


def home_of(name: str) -> str | None:
    """The run folder that this is, or whose newest checkpoint it is. An earlier one starts a run of its own."""
    path = Path(name).expanduser()
    path = path.resolve() if path.is_symlink() else path
    is_newest = path in [*checkpoints(path.parent).values()][-1:]
    for folder in (path, path.parent):
        is_own = folder == path or is_newest or goes_on_from(folder, name)
        if is_own and (read_record(folder) or {}).get("status") in ("finished", "unfinished"):
            return str(folder)
    return None


def goes_on_from(folder: Path, name: str) -> bool:
    """Whether a job with this --resume_from_checkpoint wrote the run or the checkpoint."""
    return (read_record(folder) or {}).get("options", {}).get("resume_from_checkpoint") == name


def checkpoints(folder: Path) -> dict[int, Path]:
    """The checkpoint folders by step, oldest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def newest_finished() -> Path:
    def finished(folder: Path) -> bool:
        try:
            return (read_record(folder) or {}).get("status") == "finished"
        except UsageError:
            return False

    found = [path for path in Path("runs").glob(f"*/{RUN}") if finished(path.parent)]
    if not found:
        raise UsageError("there is no finished run under runs/. Train one, or name an adapter with --lora_weights.")
    return max(found, key=lambda path: path.stat().st_mtime_ns).parent


def is_relaunch() -> bool:
    """Whether the launcher is repeating a command that has been run before."""
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def is_inside(path: Path, folder: Path) -> bool:
    return path.expanduser().resolve().is_relative_to(folder.resolve())


def check_usable(folder: Path, options: OutputOptions, lora_weights: str | None) -> None:
    """Refuse a folder in which this job would destroy something that it was not told to."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--output_dir {folder} is a file. Name a folder.")
    record, resume_from = read_record(folder), options.resume_from_checkpoint
    if record is None:
        taken = (*_OUR_NAMES, RUN, "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
        for path in (*(folder / name for name in taken), *checkpoints(folder).values()):
            if path.exists():
                raise UsageError(
                    f"{folder} holds {path.name}, which no run of ours wrote. Choose another --output_dir."
                )
    elif options.overwrite_output_dir:
        for needed in filter(None, (lora_weights, resume_from)):
            if is_inside(Path(needed), folder):
                raise UsageError(f"--overwrite_output_dir would delete {needed}. Choose another --output_dir.")
    elif record["status"] == "finished" and not is_inside(Path(resume_from or "/"), folder):
        raise UsageError(
            f"{folder} holds a finished run. Choose another --run_id or --output_dir, replace it with "
            f"--overwrite_output_dir, or train it further with more steps and --resume_from_checkpoint {folder}."
        )


def clear(folder: Path) -> None:
    """Delete what a run wrote, and nothing else. run.json stays, so a kill here leaves a folder that is still ours."""
    if record := read_record(folder):
        record.pop("damage", None)
        files.write_json(folder / RUN, record | {"status": "unfinished", "results": {}})
        names = [*_OUR_NAMES, *(Path(name).name for name in record.get("tokenizer_files", []))]
        names += [model_cards.NAME] * model_cards.is_untouched(folder / model_cards.NAME)
        for path in [*checkpoints(folder).values(), *(folder / name for name in names if name.strip("."))]:
            files.remove(path)


def differences(before: dict[str, Any], now: dict[str, Any], names: list[str] | None = None) -> list[str]:
    """How two run records differ in their data, their base, and the named options (default: the defining ones)."""
    declared, found = TrainConfig.declared(), []
    for name in names or [name for name, item in declared.items() if "defining" in item.metadata]:
        old, new = (record["options"].get(name, declared[name].default) for record in (before, now))
        if files.digest(old) != files.digest(new):
            found.append(f"--{name} ({str(old)[:60]} against {str(new)[:60]})")
    return found + differing_facts(before, now)


def differing_facts(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Of what both record. Versions of transformers differ in a config's keys."""
    found = [what for key, what in _FACTS.items() if key in before and key in now and before[key] != now[key]]
    old, new = (record.get("base_config", {}) for record in (before, now))
    is_same_library = before.get("versions", {}).get("transformers") == metadata.version("transformers")
    keys = old.keys() | new.keys() if is_same_library and old and new else old.keys() & new.keys()
    changed = [key for key in sorted(keys) if files.digest(old.get(key)) != files.digest(new.get(key))]
    for key in changed[:3]:
        found.append(f"the base model's config ({key}: {old.get(key)!s:.60} against {new.get(key)!s:.60})")
    return list(dict.fromkeys(found))


def revision(base: str, asked: str | None, *records: dict[str, Any]) -> str | None:
    """The commit that a run recorded for this base, unless --revision has changed since."""
    if asked and Path(base).expanduser().exists():
        console.notice(f"--revision has no effect on {base}, which is a folder.")
    for record in filter(None, records):
        is_same = record["options"].get("base_model") == base and asked in (None, record["options"].get("revision"))
        if is_same and record.get("base_revision"):
            return record["base_revision"]
    return asked
