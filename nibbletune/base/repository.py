"""A model's files: a local folder, or one commit of a hub repository."""

import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from transformers.utils import cached_file

from nibbletune.config.options import HubOptions
from nibbletune.io import console
from nibbletune.io.errors import UsageError, brief
from nibbletune.runs.record import PinnedBase

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class Repository:
    """Where a model's files are. Those on the hub are downloaded as they are asked for."""

    def __init__(
        self, name: str, hub: HubOptions, revision: str | None = None, first_file: str = "config.json"
    ) -> None:
        """A branch is resolved once, by fetching `first_file`, so that all files come from one commit."""
        self.hub = hub
        local = Path(name).expanduser()
        if local.is_dir():
            self.name = os.path.abspath(local)
            self.folder = Path(self.name)
            self.commit: str | None = None
            return
        if local.exists() or not _HUB_NAME.fullmatch(name):
            raise UsageError(f"there is no model folder at {name}. Give a folder or a hub name.")
        path = fetch(name, first_file, hub, revision)
        if not path:
            cause = f"found no {first_file} at revision {revision or 'main'}"
            if "gguf" in name.lower():
                raise UsageError(f"{name} is no model by itself ({cause}). Name one of its files: {name}/FILE.gguf.")
            raise _unavailable(name, cause)
        self.name = name
        self.folder = path.parent
        self.commit = self.folder.name

    @property
    def location(self) -> str:
        """The first argument for transformers' `from_pretrained`."""
        return self.name

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for transformers' `from_pretrained`."""
        return self.hub.arguments() | {"revision": self.commit, "trust_remote_code": self.hub.trust_remote_code}

    def file(self, name: str) -> Path | None:
        """A file's path, downloaded if need be. None if there is no such file."""
        return fetch(self.name, name, self.hub, self.commit)

    def commits_with_weights(self) -> list[str]:
        """The other commits that have weights in the cache."""
        if not self.commit:
            return []
        commits = {path.parent.name for path in self.folder.parent.glob("*/*.safetensors")}
        return sorted(commits - {self.folder.name})


def choose_revision(name: str, asked: str | None, *pins: PinnedBase | None) -> str | None:
    """The first commit that is pinned for this base, unless --revision has changed since. Else what that asks for."""
    if asked and Path(name).expanduser().exists():
        console.notice(f"--revision has no effect on {name}, which is not on the hub.")
    for pin in pins:
        if pin and pin.commit and pin.name == name and asked in (None, pin.revision):
            return pin.commit
    return asked


def fetch(repository: str, name: str, hub: HubOptions, revision: str | None) -> Path | None:
    try:
        path = cached_file(
            repository, name, revision=revision, _raise_exceptions_for_missing_entries=False, **hub.arguments()
        )
    except OSError as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise UsageError(
                f"{repository} is a gated model. Accept its terms on its hub page, then run `hf auth login`."
            ) from None
        if isinstance(error.__cause__, RevisionNotFoundError):
            raise UsageError(f"{repository} has no revision {revision}. Name another with --revision.") from None
        raise _unavailable(repository, brief(error).rstrip(".")) from None
    return Path(path) if path else None


def _unavailable(repository: str, cause: str) -> UsageError:
    return UsageError(
        f"{repository} is neither a folder nor a model that the hub would give us ({cause}). "
        "Check the spelling and the network; a gated or private model needs `hf auth login`."
    )
