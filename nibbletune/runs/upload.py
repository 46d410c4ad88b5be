"""--push_to_hub: a finished run's or an export's own files, in one commit, with no path of this machine."""

import fnmatch
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalTokenNotFoundError
from huggingface_hub.utils import validate_repo_id

from nibbletune import runs
from nibbletune.config.options import TrainConfig, UploadOptions
from nibbletune.io import console, files
from nibbletune.io.errors import Failure, UsageError, brief
from nibbletune.runs import checksums, model_cards
from nibbletune.runs.record import RunRecord
from nibbletune.runs.stored import read_export_record, read_run

_PATH_KEYS = ("base_model_name_or_path", "_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file")
_PATH_OPTIONS = ("base_model", "tokenizer", "data_path")
# An earlier model's files. They would be loaded in place of the new one's, or taken for them.
_SUPERSEDED = ("model.safetensors*", "model-*-of-*.safetensors", "*.gguf", "Modelfile*", runs.CHECKSUMS)


class Content(Enum):
    """What a repository holds, by the file that tells. Each has a card and a template of its own."""

    MODEL = "config.json"
    ADAPTER = runs.ADAPTER_CONFIG
    GGUF_ADAPTER = "*.lora.gguf"

    @classmethod
    def among(cls, names: list[str]) -> "Content | None":
        """What files of these names hold, if any of them tells."""
        for content in cls:
            if fnmatch.filter(names, content.value):
                return content
        return None

    @classmethod
    def of(cls, folder: Path) -> "Content":
        """What a local folder holds. It refuses one that is neither an export nor a finished run."""
        export = read_export_record(folder)
        content = cls.among(list(export.files)) if export else None
        if content:
            return content
        _finished_run(folder)
        return cls.ADAPTER


class _OnTheHub(NamedTuple):
    is_private: bool
    file_names: list[str]


class Upload:
    """The repository of --push_to_hub, to claim before the work and push to after it. Creating one checks the login."""

    def __init__(self, options: UploadOptions) -> None:
        self.is_private = options.hub_private_repo
        name = str(options.push_to_hub)
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise UsageError(f"--push_to_hub takes a repository, as in USER/NAME, not {name!r}.") from None
        with _checking("log in to the hub"):
            user = HfApi().whoami()["name"]
        self.repository = name if "/" in name else f"{user}/{name}"

    def claim(self, content: Content) -> None:
        """Make the repository, and refuse one that this content should not go to.

        Making it is the one sure test of the right to.
        """
        with _checking(f"write to {self.repository}"):
            HfApi().create_repo(self.repository, private=self.is_private, exist_ok=True)
            HfApi().auth_check(self.repository, write=True)
            on_the_hub = self._look_up()
        if self.is_private and not on_the_hub.is_private:
            raise UsageError(f"{self.repository} is public. Pass --hub_private_repo False to publish, or name another.")
        if on_the_hub.is_private and not self.is_private:
            console.notice(f"{self.repository} exists and is private. It stays so until you change that on the hub.")
        earlier = Content.among(on_the_hub.file_names)
        if earlier and earlier != content:
            raise UsageError(
                f"{self.repository} holds another kind of model, with {earlier.value}, and the two would be mixed up. "
                "Name another repository."
            )

    def push(self, folder: Path, export_command: str) -> None:
        """Upload a run or an export. If that fails, the error offers `export_command` to try again with."""
        contents = _model_files(folder)
        console.say(f"Uploading {console.counted(len(contents), 'file')} to {self.repository}")
        try:
            earlier = [name for name in self._look_up().file_names if name not in contents]
            stale = [name for pattern in _SUPERSEDED for name in fnmatch.filter(earlier, pattern)]
            operations = [CommitOperationAdd(name, content) for name, content in contents.items()]
            operations += [CommitOperationDelete(name) for name in stale]
            HfApi().create_commit(self.repository, operations, commit_message="Upload with nibbletune")
        except Exception as error:  # Network errors have no common type.
            flags = ["--push_only", str(folder), "--push_to_hub", self.repository]
            if not self.is_private:
                flags += ["--hub_private_repo", "False"]
            raise Failure(
                f"the upload failed: {brief(error).rstrip('.')}. {folder} is whole. To upload it again:\n"
                f"  {export_command} {shlex.join(flags)}"
            ) from None
        if stale:
            console.notice(f"an earlier upload's {', '.join(stale)} are now only in the repository's history.")
        console.summary(console.table({"uploaded": f"{HfApi().endpoint}/{self.repository}"}))

    def _look_up(self) -> _OnTheHub:
        info = HfApi().model_info(self.repository)
        return _OnTheHub(bool(info.private), [sibling.rfilename for sibling in info.siblings or ()])


@contextmanager
def _checking(action: str) -> Iterator[None]:
    """Turn any error into a `UsageError` that says what could not be done."""
    try:
        yield
    except LocalTokenNotFoundError:
        raise UsageError("--push_to_hub needs a login. Run `hf auth login`, or set HF_TOKEN.") from None
    except Exception as error:
        is_refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        if is_refused:
            remedy = "Check the name, and `hf auth login` with a token that may write."
        else:
            remedy = "Check the network."
        raise UsageError(f"--push_to_hub cannot {action}: {brief(error).rstrip('.')}. {remedy}") from None


def _finished_run(folder: Path) -> RunRecord:
    run = read_run(folder)
    if not run or not run.record or run.status != "finished" or run.damage:
        raise UsageError(f"{folder} is neither a whole, finished run nor an export. Give --push_only one of those.")
    for name in (runs.ADAPTER_CONFIG, runs.ADAPTER_WEIGHTS):
        if not (folder / name).is_file():
            raise UsageError(f"{folder} has no {name}. Copy it again from where it was trained.")
    checksums.refuse_if_changed(folder / runs.ADAPTER_WEIGHTS)
    return run.record


def _model_files(folder: Path) -> dict[str, Path | bytes]:
    """The files to upload, by their names in the repository. One that is rewritten on the way comes as bytes."""
    export = read_export_record(folder)
    if export:
        names = [*export.files, runs.EXPORT]
        rewritten = {}
    else:
        run = _finished_run(folder)
        names = [*runs.FINISHED_ADAPTER, *run.tokenizer_files]
        card = model_cards.for_run(folder.resolve().name, run)  # The folder's README.md may be the user's own notes.
        rewritten = {runs.RUN: _as_json(_shareable_run(run).as_json()), model_cards.NAME: card.encode()}
    entries = [folder / Path(name).name for name in names]  # Each is a file, or a folder of files.
    missing = [entry.name for entry in entries if not entry.exists() and entry.name != runs.CHECKSUMS]
    if missing:  # The user may have deleted a large one on purpose.
        console.notice(f"{folder} no longer has {', '.join(missing)}, so it goes up without.")
    paths = [path for entry in entries for path in (entry, *entry.glob("*")) if path.is_file()]
    return {path.relative_to(folder).as_posix(): _without_paths(path) for path in paths} | rewritten


def _without_paths(path: Path) -> Path | bytes:
    """The file itself, or a copy of a config or a Modelfile that names no folder of this machine."""
    if path.name.startswith("Modelfile"):
        return re.sub(rb"\AFROM /.*/", b"FROM ./", path.read_bytes())
    if not path.name.endswith("config.json"):
        return path
    config = files.read_json(path)
    shareable = {key: model_cards.shareable(config[key]) for key in _PATH_KEYS if isinstance(config.get(key), str)}
    is_unchanged = all(config[key] == name for key, name in shareable.items())
    return path if is_unchanged else _as_json(config | shareable)


def _shareable_run(run: RunRecord) -> RunRecord:
    """The record with only the options that define the model, which its export and generate.py read."""
    kept = {name: run.options[name] for name in TrainConfig.defining_options() if name in run.options}
    kept["revision"] = run.config.hub.revision
    for name in _PATH_OPTIONS:
        path = run.options.get(name)
        kept[name] = model_cards.shareable(path) if path else path
    return replace(run, options=kept)


def _as_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
