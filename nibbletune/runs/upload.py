"""--push_to_hub: a finished run's or an export's own files, in one commit, with no path of this machine."""

import fnmatch
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalTokenNotFoundError
from huggingface_hub.utils import validate_repo_id

from nibbletune import runs
from nibbletune.config.options import TrainConfig, UploadOptions
from nibbletune.io import console, files
from nibbletune.io.errors import Failure, UsageError, brief
from nibbletune.runs import model_cards
from nibbletune.runs.record import RunRecord
from nibbletune.runs.stored import read_export_record, read_run

_PATH_KEYS = ("base_model_name_or_path", "_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file")
_NAMES_IN_A_RUN = ("base_model", "tokenizer", "data_path")
# Of an earlier model. They would be loaded in place of the new one's, or taken for them.
_SUPERSEDED = ("model.safetensors*", "model-*-of-*.safetensors", "*.gguf", "Modelfile")


class Content(Enum):
    """What a repository holds, by the file that tells. Each has a card and a template of its own."""

    MODEL, ADAPTER, GGUF_ADAPTER = "config.json", runs.ADAPTER_CONFIG, "*.lora.gguf"

    @classmethod
    def among(cls, names: list[str]) -> "Content | None":
        return next((content for content in cls if fnmatch.filter(names, content.value)), None)

    @classmethod
    def of(cls, folder: Path) -> "Content":
        export = read_export_record(folder)
        content = cls.among(list(export.files)) if export else None
        if content:
            return content
        _finished_run(folder)
        return cls.ADAPTER


class Upload:
    """Creating one checks the login."""

    def __init__(self, options: UploadOptions) -> None:
        self.is_private, name = options.hub_private_repo, str(options.push_to_hub)
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise UsageError(f"--push_to_hub takes a repository, as in USER/NAME, not {name!r}.") from None
        with _checking("log in to the hub"):
            user = HfApi().whoami()["name"]
        self.repository = name if "/" in name else f"{user}/{name}"

    def claim(self, content: Content) -> None:
        """Making the repository is the one sure test of the right to."""
        with _checking(f"write to {self.repository}"):
            HfApi().create_repo(self.repository, private=self.is_private, exist_ok=True)
            HfApi().auth_check(self.repository, write=True)
            is_private, names = self._state()
        if self.is_private and not is_private:
            raise UsageError(f"{self.repository} is public. Pass --hub_private_repo False to publish, or name another.")
        if is_private and not self.is_private:
            console.notice(f"{self.repository} exists and is private. It stays so until you change that on the hub.")
        if (earlier := Content.among(names)) and earlier != content:
            raise UsageError(
                f"{self.repository} holds another kind of model, with {earlier.value}, and the two would be mixed up. "
                "Name another repository."
            )

    def push(self, folder: Path, export_command: str) -> None:
        contents = _model_files(folder)
        console.say(f"Uploading {console.counted(len(contents), 'file')} to {self.repository}")
        try:
            earlier = [name for name in self._state()[1] if name not in contents]
            stale = [name for pattern in _SUPERSEDED for name in fnmatch.filter(earlier, pattern)]
            operations = [CommitOperationAdd(name, content) for name, content in contents.items()]
            operations += [CommitOperationDelete(name) for name in stale]
            HfApi().create_commit(self.repository, operations, commit_message="Upload with nibbletune")
        except Exception as error:  # Network errors have no common type.
            flags = ["--push_only", str(folder), "--push_to_hub", self.repository]
            flags += [] if self.is_private else ["--hub_private_repo", "False"]
            raise Failure(
                f"the upload failed: {brief(error).rstrip('.')}. {folder} is whole. To upload it again:\n"
                f"  {export_command} {shlex.join(flags)}"
            ) from None
        if stale:
            console.notice(f"an earlier upload's {', '.join(stale)} are now only in the repository's history.")
        console.summary(console.table({"uploaded": f"{HfApi().endpoint}/{self.repository}"}))

    def _state(self) -> tuple[bool, list[str]]:
        info = HfApi().model_info(self.repository)
        return bool(info.private), [sibling.rfilename for sibling in info.siblings or ()]


@contextmanager
def _checking(action: str) -> Iterator[None]:
    try:
        yield
    except LocalTokenNotFoundError:
        raise UsageError("--push_to_hub needs a login. Run `hf auth login`, or set HF_TOKEN.") from None
    except Exception as error:
        is_refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        remedy = (
            "Check the name, and `hf auth login` with a token that may write." if is_refused else "Check the network."
        )
        raise UsageError(f"--push_to_hub cannot {action}: {brief(error).rstrip('.')}. {remedy}") from None


def _finished_run(folder: Path) -> RunRecord:
    run = read_run(folder)
    if not run or not run.record or run.status != "finished" or run.damage:
        raise UsageError(f"{folder} is neither a whole, finished run nor an export. Give --push_only one of those.")
    return run.record


def _model_files(folder: Path) -> dict[str, Path | bytes]:
    """By their names in the repository."""
    export = read_export_record(folder)
    if export:
        names = [*export.files, runs.EXPORT]
        rewritten = {}
    else:
        run = _finished_run(folder)
        names = [runs.ADAPTER_CONFIG, runs.ADAPTER_WEIGHTS, runs.PROBE, *run.tokenizer_files]
        card = model_cards.for_run(folder.resolve().name, run)  # The folder's README.md may be the user's own notes.
        rewritten = {runs.RUN: _as_json(_shareable_run(run).as_json()), model_cards.NAME: card.encode()}
    tops = [folder / Path(name).name for name in names]
    paths = [path for top in tops for path in (top, *top.glob("*")) if path.is_file()]
    return {path.relative_to(folder).as_posix(): _without_paths(path) for path in paths} | rewritten


def _without_paths(path: Path) -> Path | bytes:
    content = files.read_json(path) if path.name.endswith("config.json") else {}
    names = {key: model_cards.shareable(content[key]) for key in _PATH_KEYS if isinstance(content.get(key), str)}
    return path if names.items() <= content.items() else _as_json(content | names)


def _shareable_run(run: RunRecord) -> RunRecord:
    """With only the options that define the model, which its export and generate.py read."""
    kept = {name: run.options[name] for name in TrainConfig.defining_options() if name in run.options}
    kept["revision"] = run.config.hub.revision
    for name in _NAMES_IN_A_RUN:
        path = run.options.get(name)
        kept[name] = path and model_cards.shareable(path)
    return replace(run, options=kept)


def _as_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
